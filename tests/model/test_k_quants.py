"""eke's Q4_K and Q6_K, decoded by the gguf package."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

from eke.model.k_quants import quantise

pytestmark = pytest.mark.filterwarnings("error")

# llama.cpp's own RMS errors on normal values are 0.0712 and 0.0177.
LIMITS = {GGMLQuantizationType.Q4_K: 0.073, GGMLQuantizationType.Q6_K: 0.018}


@pytest.fixture(params=LIMITS, ids=lambda kind: kind.name)
def kind(request):
    return request.param


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def error(values, kind):
    decoded = quants.dequantize(quantise(values, kind), kind)
    assert decoded.shape == values.shape
    return np.linalg.norm(decoded - values) / np.linalg.norm(values)


@pytest.mark.parametrize("spread", [0.005, 1, 300])
def test_the_error_is_close_to_llama_cpps(kind, spread):
    assert error(spread * normal(3, 101, 512), kind) < LIMITS[kind]


ROWS = {
    "constant": np.full(256, 0.37),
    "negative constant": np.full(256, -0.37),
    "positive": np.linspace(1, 2, 256),
    "negative": np.linspace(-2, -1, 256),
    "one value": np.eye(256)[77],
    "an empty group": normal(256) * (np.arange(256) >= 32),
    "groups of many sizes": normal(256) * np.repeat([1, 30, 4, 9, 20, 2, 15, 6], 32),
}


@pytest.mark.parametrize("row", ROWS)
def test_unusual_rows_keep_their_values(kind, row):
    assert error(ROWS[row].astype(np.float32), kind) < 1.3 * LIMITS[kind]


@pytest.mark.parametrize("spread", [0, 1e-12, 1e-38])
def test_values_too_small_for_an_f16_scale_become_zero(kind, spread):
    assert not quants.dequantize(quantise(spread * normal(2, 256), kind), kind).any()


def test_rows_must_hold_whole_blocks(kind):
    with pytest.raises(ValueError, match="block size"):
        quantise(normal(2, 128), kind)
