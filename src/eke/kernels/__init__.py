"""eke's CPU kernels from Python. `eke.attention` has a friendlier way to attention."""

from eke.kernels.call import Call, Tensor, op_names

__all__ = ["Call", "Tensor", "op_names"]
