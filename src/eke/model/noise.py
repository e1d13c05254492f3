"""Makes random weights in any storage type, at the speed of a memory copy."""

import math
from collections.abc import Iterator

import numpy as np
from gguf import GGMLQuantizationType, quants
from numpy.typing import NDArray

from eke.model.header import TensorInfo
from eke.model.k_quants import Bytes
from eke.model.types import BY_NUMBER

_POOL_VALUES = 1 << 20
_CHUNK_BYTES = 1 << 23
_FLOATS = ("f32", "f16", "bf16")
_QUANTISABLE = (*_FLOATS, "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "tq1_0", "tq2_0", "mxfp4")
# The gguf package cannot write these. Any bytes are a valid block of them, once the f16 scales at
# these offsets are sane.
_SCALES = {
    "q2_k": (80, 82),
    "q3_k": (108,),
    "q4_k": (0, 2),
    "q5_k": (0, 2),
    "q6_k": (208,),
    **dict.fromkeys(("iq1_s", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"), (0,)),
    **dict.fromkeys(("iq4_nl", "iq4_xs", "q1_0", "q2_0"), (0,)),
}
_NEAR_UNIT = ("q1_0", "q2_0")  # their codes are about ±1, and gguf cannot decode them


def can_fill(kind: int) -> bool:
    name = BY_NUMBER[kind].name if kind in BY_NUMBER else ""
    return name in (*_QUANTISABLE, *_SCALES, "iq1_m", "nvfp4", "i32")


def constant(kind: int, count: int, value: float) -> bytes:
    """Encodes `count` equal values, or zeros if the type is not a float."""
    if BY_NUMBER[kind].name not in _FLOATS:
        return bytes(BY_NUMBER[kind].size(count))
    return quants.quantize(np.full(count, value, np.float32), GGMLQuantizationType(kind)).tobytes()


class Noise:
    """Builds each tensor from a pool of valid blocks, drawn at random.

    A smaller pool is quicker to make. In the K and IQ types, a pool's f16 scales all have the same
    magnitude unless `varied_scales` is set.
    """

    def __init__(
        self, seed: int, pool_values: int = _POOL_VALUES, varied_scales: bool = False
    ) -> None:
        self._pool_values, self._varied_scales = pool_values, varied_scales
        self._random = np.random.default_rng(seed)
        self._pools: dict[tuple[int, float], Bytes] = {}

    def fill(self, tensor: TensorInfo, plain: NDArray[np.bool_] | None = None) -> Iterator[bytes]:
        """Yields a tensor's bytes in chunks. Output rows that `plain` does not mark are zero."""
        if not tensor.size:
            return
        count, name = math.prod(tensor.shape), tensor.name
        width = tensor.shape[0] if tensor.shape else 1
        if name.endswith((".bias", ".ssm_a")) or "norm" in name or count == width:
            value = 0 if name.endswith(".bias") else -1 if name.endswith(".ssm_a") else 1
            yield constant(tensor.type, count, value)
            return
        if plain is not None and (len(plain) != count // width or not plain.any()):
            plain = None
        start, spread = 0, width**-0.5 * (1 if plain is None else 3)
        for rows in self.rows(tensor.type, count // width, width, spread):
            if plain is not None:
                # Zero logits lose to the others, so no reply ends early or breaks UTF-8.
                rows[~plain[start : start + len(rows)]] = 0
            yield rows.tobytes()
            start += len(rows)

    def rows(self, kind: int, count: int, width: int, spread: float) -> Iterator[Bytes]:
        """Yields, in chunks, `count` rows of `width` values whose deviation is near `spread`."""
        if (kind, spread) not in self._pools:
            self._pools[kind, spread] = self._pool(kind, spread)
        pool, row_bytes = self._pools[kind, spread], BY_NUMBER[kind].size(width)
        step = max(1, _CHUNK_BYTES // row_bytes)
        for start in range(0, count, step):
            rows = min(step, count - start)
            picks = self._random.integers(len(pool), size=-(-rows * row_bytes // pool.shape[1]))
            yield pool[picks].ravel()[: rows * row_bytes].reshape(rows, row_bytes)

    def _pool(self, kind: int, spread: float) -> Bytes:
        stored = BY_NUMBER[kind]
        if stored.name == "i32":  # indices, of which 0 is always valid
            return np.zeros((1, 256), np.uint8)
        if stored.name in _QUANTISABLE:
            width = max(stored.values, 32)
            values = self._random.standard_normal((self._pool_values // width, width), np.float32)
            return quants.quantize(values * spread, GGMLQuantizationType(kind)).view(np.uint8)

        shape = self._pool_values // stored.values, stored.block_bytes
        blocks = self._random.integers(256, size=shape, dtype=np.uint8)
        signs = self._random.choice([-1.0, 1.0], size=(len(blocks), 1))
        unit = 1.0
        if stored.name not in _NEAR_UNIT:
            _set_scales(stored.name, blocks, signs)
            unit = float(quants.dequantize(blocks[:256], GGMLQuantizationType(kind)).std())
        _set_scales(stored.name, blocks, signs * spread / unit)
        if self._varied_scales:
            for offset in _SCALES.get(stored.name, ()):
                scales = blocks[:, offset : offset + 2].view("<f2")
                scales *= self._random.uniform(0.5, 1.5, scales.shape)
        return blocks


def _set_scales(name: str, blocks: Bytes, scales: NDArray[np.float64]) -> None:
    halves = scales.astype("<f2")
    if name == "iq1_m":  # its scale is spread over the top four bits of its last four words
        nibbles = halves.view("<u2") >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    elif name == "nvfp4":  # four unsigned 8-bit floats, with an exponent biased by 7
        size = np.abs(scales)
        codes = np.where(size < 2**-6, size * 2**9, 8 * (np.log2(size) + 7))
        blocks[:, :4] = np.clip(codes.round(), 1, 126)
    else:
        for offset in _SCALES[name]:
            blocks[:, offset : offset + 2] = halves.view(np.uint8)
