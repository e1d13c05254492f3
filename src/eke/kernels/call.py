"""Calls one op on numpy arrays. The structures mirror csrc/core/eke_kernels.h."""

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from eke.attention import library
from eke.model.types import BY_NAME, BY_NUMBER

_NUMBERS = {kind.name: number for number, kind in BY_NUMBER.items()}


class Tensor(NamedTuple):
    """The array's last axis is the op's first. A quantised one is of bytes, as `gguf` makes it."""

    array: NDArray[Any]
    type: str = "f32"


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int64),
        ("extent", ctypes.c_int64 * 4),
        ("stride", ctypes.c_int64 * 4),
    )


class _Call(ctypes.Structure):
    _fields_ = (
        ("inputs", _Tensor * 7),
        ("outputs", _Tensor * 2),
        ("parameters", ctypes.c_int32 * 16),
    )


def op_names() -> list[str]:
    names = map(library.load().eke_op_name, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


class Call:
    """The op's file in csrc/ gives its tensors and their shapes, which are trusted to agree as they
    do in llama.cpp's graphs. None leaves an input out."""

    def __init__(
        self,
        op: str,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor],
        parameters: Sequence[int | float] = (),
    ) -> None:
        self.op, self.inputs, self.outputs = op_names().index(op), inputs, outputs
        bits = (np.float32(p).view(np.int32) if isinstance(p, float) else p for p in parameters)
        self.struct = _Call(
            tuple(map(_describe, inputs)), tuple(map(_describe, outputs)), tuple(map(int, bits))
        )

    def run(self, threads: int = 1, isa: str | None = None) -> None:
        """Fills the outputs, or raises ValueError with what the op declines."""
        if not 1 <= threads <= library.MAX_THREADS:
            raise ValueError(f"threads must be from 1 to {library.MAX_THREADS}, not {threads}")
        kernels, call = library.load(), ctypes.byref(self.struct)
        team = library.OptionsStruct(library.instruction_sets().index(isa) if isa else 0, threads)
        if reason := kernels.eke_decline_reason(self.op, team.isa, call):
            raise ValueError(f"the op does not handle {reason.decode()}")
        scratch = np.empty(kernels.eke_scratch_bytes(self.op, call, ctypes.byref(team)), np.uint8)
        team.workspace = scratch.ctypes.data
        kernels.eke_run(self.op, call, ctypes.byref(team))


def _describe(tensor: Tensor | None) -> _Tensor:
    if tensor is None:
        return _Tensor()
    array, stored = tensor.array, BY_NAME[tensor.type]
    extents, strides = [*array.shape[::-1], 1, 1, 1][:4], [*array.strides[::-1], 0, 0, 0][:4]
    if stored.quantised:
        extents[0] = extents[0] // stored.block_bytes * stored.values
        strides[0] *= stored.block_bytes
    return _Tensor(array.ctypes.data, _NUMBERS[tensor.type], tuple(extents), tuple(strides))
