"""Quantises to Q4_K and Q6_K, which the gguf package can read but not write.

Both types store blocks of 256 values. A block is cut into groups, and each group's scale is a small
integer times the block's f16 scale. The search keeps one group in each column, so that numpy sums
whole rows at once.
"""

import numpy as np
from gguf import GGMLQuantizationType, quants
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

_BLOCK = 256
_BLOCKS_AT_ONCE = 512  # few enough for the search to stay in the CPU's cache
# A group's range is tried as this many steps. A little clipping often lowers the error.
_Q4_STEPS = (14.0, 14.4, 14.7, 15.0, 15.3, 15.6, 16.0)
_Q6_STEPS = (28, 29, 30, 30.5, 31, 31.3, 31.6, 32, 32.3, 32.7)


def quantise(values: Floats, kind: GGMLQuantizationType) -> Bytes:
    """Rows of bytes in Q4_K, Q6_K, or any type that the gguf package writes."""
    encode = {GGMLQuantizationType.Q4_K: _q4_k, GGMLQuantizationType.Q6_K: _q6_k}.get(kind)
    if encode is None:
        return quants.quantize(values, kind).view(np.uint8)
    shape = quants.quant_shape_to_byte_shape(values.shape, kind)
    blocks = values.reshape(-1, _BLOCK)
    starts = range(0, len(blocks), _BLOCKS_AT_ONCE)
    return np.concatenate([encode(blocks[i : i + _BLOCKS_AT_ONCE]) for i in starts]).reshape(shape)


def _q4_k(blocks: Floats) -> Bytes:
    """A value is scale * code - minimum, in groups of 32, with codes from 0 to 15."""
    groups = np.ascontiguousarray(blocks.reshape(-1, 32).T)
    scale, minimum = _fit_scale_and_minimum(groups)
    scale_unit, scales = _as_multiples(scale.reshape(-1, 8), 63)
    minimum_unit, minimums = _as_multiples(minimum.reshape(-1, 8), 63)
    shifted = groups + (minimum_unit * minimums).ravel()
    codes = _codes(shifted, (scale_unit * scales).ravel(), 0, 15).astype(np.uint8)

    # Groups 0 to 3 have a byte for each 6-bit number. Groups 4 to 7 put their top two bits in the
    # rest of those bytes, and their low four bits in four more.
    six = np.stack([scales, minimums], axis=1).astype(np.uint8)
    early, late = six[..., :4], six[..., 4:]
    pairs = codes.T.reshape(-1, 4, 2, 32)  # two neighbouring groups share their bytes
    return _join(
        scale_unit,
        minimum_unit,
        early | late >> 4 << 6,
        late[:, 0] & 15 | late[:, 1] << 4,
        pairs[:, :, 0] | pairs[:, :, 1] << 4,
    )


def _q6_k(blocks: Floats) -> Bytes:
    """A value is scale * code, in groups of 16, with codes from -32 to 31."""
    groups = np.ascontiguousarray(blocks.reshape(-1, 16).T)
    unit, scales = _as_multiples(_fit_scale(groups).reshape(-1, 16), 127)
    codes = (_codes(groups, (unit * scales).ravel(), -32, 31) + 32).astype(np.uint8)

    # Each half of a block is four runs of 32 codes. Runs 0 and 2 share the bytes of their low four
    # bits, as do runs 1 and 3, and all four share the bytes of their top two bits.
    runs = codes.T.reshape(-1, 2, 4, 32)
    low, top = runs & 15, runs >> 4
    return _join(
        low[:, :, :2] | low[:, :, 2:] << 4,
        top[:, :, 0] | top[:, :, 1] << 2 | top[:, :, 2] << 4 | top[:, :, 3] << 6,
        scales.astype(np.int8),
        unit,
    )


def _fit_scale_and_minimum(groups: Floats) -> tuple[Floats, Floats]:
    """For each column, the best least-squares line through several roundings of it."""
    count, total = len(groups), groups.sum(axis=0)
    low = np.minimum(groups.min(axis=0), 0)  # a stored minimum is never negative
    shifted = groups - low
    span = shifted.max(axis=0)
    best = np.zeros((3, groups.shape[1]), np.float32)
    for steps in _Q4_STEPS:
        codes = _codes(shifted, span / steps, 0, 15)
        codes_total, squares, products = codes.sum(axis=0), _dot(codes, codes), _dot(codes, groups)
        slope = _ratio(count * products - codes_total * total, count * squares - codes_total**2)
        offset = np.minimum((total - slope * codes_total) / count, 0)
        scale = _ratio(products - offset * codes_total, squares)
        # The squared error is the column's sum of squares less this.
        explained = scale * products + offset * total
        best = np.where(explained > best[0], [explained, scale, -offset], best)
    return best[1], best[2]


def _fit_scale(groups: Floats) -> Floats:
    """For each column, the best least-squares scale for several roundings of it."""
    low, high = groups.min(axis=0), groups.max(axis=0)
    peak = np.where(high > -low, high, low)
    best = np.zeros((2, groups.shape[1]), np.float32)
    for steps in _Q6_STEPS:
        codes = _codes(groups, -peak / steps, -32, 31)  # the peak gets the longer, negative side
        products = _dot(codes, groups)
        scale = _ratio(products, _dot(codes, codes))
        explained = scale * products
        best = np.where(explained > best[0], [explained, scale], best)
    return np.asarray(best[1])


def _as_multiples(scales: Floats, most: int) -> tuple[NDArray[np.float16], Floats]:
    """An f16 unit for each row, and the row as whole multiples of it, up to `most`."""
    unit = (np.abs(scales).max(axis=1, keepdims=True) / most).astype("<f2")
    return unit, _codes(scales, unit.astype(np.float32), -most, most)


def _codes(values: Floats, step: Floats, least: int, most: int) -> Floats:
    codes = values * _ratio(np.ones_like(step), step)
    np.rint(codes, out=codes)
    return codes.clip(least, most, out=codes)


def _dot(left: Floats, right: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->j", left, right))


def _ratio(top: Floats, bottom: Floats) -> Floats:
    """Zero where the divisor is zero, or so small that the result could overflow."""
    result = np.zeros_like(top)
    np.divide(top, bottom, out=result, where=np.abs(bottom) > 1e-30)
    return result


def _join(*fields: NDArray[np.generic]) -> Bytes:
    """Lays each block's fields side by side."""
    rows = [np.ascontiguousarray(field).reshape(len(field), -1) for field in fields]
    return np.hstack([row.view(np.uint8) for row in rows])
