"""Random weights of each type, and what llama.cpp's own arithmetic makes of them."""

import functools

import numpy as np
from gguf import GGMLQuantizationType, quants

from eke.kernels import Tensor
from eke.model.noise import Noise
from eke.model.types import BY_NAME


def stored_as(kind):
    return GGMLQuantizationType[kind.upper()]


@functools.cache
def _pool(kind):
    """Valid blocks, and their values by gguf's own dequantiser."""
    noise, stored = Noise(1, 1 << 16, varied_scales=True), BY_NAME[kind]
    blocks = np.concatenate(list(noise.rows(stored_as(kind), 256, 256, 0.05)))
    blocks = blocks.reshape(-1, stored.block_bytes)
    return blocks, quants.dequantize(blocks, stored_as(kind)).astype(np.float64)


def matrix(random, kind, *shape):
    """The tensor, and its values as float64."""
    blocks, values = _pool(kind)
    picks = random.integers(len(blocks), size=(*shape[:-1], shape[-1] // BY_NAME[kind].values))
    return Tensor(blocks[picks].reshape(*shape[:-1], -1), kind), values[picks].reshape(shape)


@functools.cache
def codebook(kind):
    """In the form that csrc/matmul/types/codebooks.h describes, or None."""
    reference = getattr(quants, kind.upper())
    if not getattr(reference, "grid_hex", None):
        return None
    reference.init_grid()
    grid = reference.grid.reshape(reference.grid_shape)
    ranks, places = np.searchsorted(np.unique(grid), grid), np.arange(grid.shape[1])
    return Tensor((ranks << 8 * (places % 4) + 4 * (places // 4)).sum(1).astype(np.int32), "i32")


def as_stock_rounds(x, kind):
    """llama.cpp multiplies by x as Q8_0, or for types with blocks of 256 as Q8_K."""
    if BY_NAME[kind].values == 32:
        q8_0 = GGMLQuantizationType.Q8_0
        return quants.dequantize(quants.quantize(np.ascontiguousarray(x), q8_0), q8_0)
    blocks = x.astype(np.float64).reshape(-1, 256)
    scales = np.abs(blocks).max(1, keepdims=True) / 127 + 1e-300
    return (np.rint(blocks / scales) * scales).reshape(x.shape)


def activations(random, *shape):
    """Rows of unlike sizes, with the outliers that real ones have, and with gaps between them."""
    padded = random.standard_normal((*shape[:-1], shape[-1] + 8), np.float32)
    padded *= np.exp(random.uniform(-3, 3, (*shape[:-1], 1))).astype(np.float32)
    padded[..., ::97] *= 8
    return padded[..., : shape[-1]]


def blank(*shape):
    return Tensor(np.full(shape, np.nan, np.float32))


def distance(out, expected):
    return np.linalg.norm(out - expected) / np.linalg.norm(expected)
