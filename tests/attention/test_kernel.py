import ctypes
import mmap

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants
from hypothesis import given, settings
from hypothesis import strategies as st

from eke.attention import flash_attention, instruction_sets

TYPES = ("f16", "q8_0")
every_isa = pytest.mark.parametrize("isa", instruction_sets())
both_regimes = pytest.mark.parametrize("tokens", [1, 40], ids=["decode", "prefill"])


def cache(random, shape, kind):
    """A view of a cache in llama.cpp's order (cell, then head), and its exact values."""
    *outer, heads, cells, size = shape
    values = random.standard_normal((*outer, cells, heads, size), np.float32)
    if kind == "f16":
        stored = values = values.astype(np.float16)
    else:
        stored = quants.quantize(values, GGMLQuantizationType.Q8_0)
        values = quants.dequantize(stored, GGMLQuantizationType.Q8_0)
    return stored.swapaxes(-2, -3), values.swapaxes(-2, -3).astype(np.float64)


def reference(q, k, v, mask):
    group = q.shape[-3] // k.shape[-3]
    k, v = np.repeat(k, group, -3), np.repeat(v, group, -3)
    scores = q.astype(np.float64) @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    if mask is not None:
        scores = scores + mask.astype(np.float64)[..., None, :, :]
    weights = np.exp(scores - np.maximum(scores.max(-1, keepdims=True), -1e300))
    return weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def make_mask(random, kind, shape):
    tokens, cells = shape[-2:]
    behind = np.arange(cells - tokens, cells)[:, None] - np.arange(cells)
    hidden = {
        "none": None,
        "causal": behind < 0,
        "window": (behind < 0) | (behind >= 50),
        "scattered": random.random(shape) < 0.7,
        "biased": random.random(shape) < 0.1,
    }[kind]
    if hidden is None:
        return None
    shown = random.standard_normal(shape) * 3 if kind == "biased" else 0
    return np.where(hidden, -np.inf, shown).astype(np.float16)


def assert_close(out, expected):
    """Each row's error, relative to that row."""
    error = np.linalg.norm(out - expected, axis=-1)
    assert np.all(error <= 1e-4 * np.linalg.norm(expected, axis=-1))


def test_the_vector_kernel_is_chosen_where_the_cpu_has_it(machine):
    has_avx2 = {"AVX2", "FMA", "F16C"} <= set(machine.instructions)
    assert instruction_sets() == (["avx2", "scalar"] if has_avx2 else ["scalar"])


@every_isa
@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**32),
    sequences=st.integers(1, 2),
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 4, 5, 8, 16]),
    tokens=st.sampled_from([1, 1, 2, 3, 4, 7, 13, 25, 67]),
    cells=st.integers(1, 400),
    sizes=st.tuples(*[st.sampled_from([32, 64, 96, 128, 256])] * 2),
    kinds=st.tuples(*[st.sampled_from(TYPES)] * 2),
    masked=st.sampled_from(["none", "causal", "window", "scattered", "biased"]),
    sharpness=st.sampled_from([0.01, 1, 10]),
    threads=st.sampled_from([1, 2, 3, 8]),
)
def test_agrees_with_float64(
    isa, seed, sequences, kv_heads, group, tokens, cells, sizes, kinds, masked, sharpness, threads
):
    random = np.random.default_rng(seed)
    q = random.standard_normal((sequences, kv_heads * group, tokens, sizes[0]), np.float32)
    q *= sharpness
    k, exact_k = cache(random, (sequences, kv_heads, cells, sizes[0]), kinds[0])
    v, exact_v = cache(random, (sequences, kv_heads, cells, sizes[1]), kinds[1])
    mask = make_mask(random, masked, (sequences, tokens, cells))
    out = flash_attention(q, k, v, mask, k_type=kinds[0], v_type=kinds[1], threads=threads, isa=isa)
    assert_close(out, reference(q, exact_k, exact_v, mask))


@every_isa
@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "tokens", "cells"),
    [(9, 3, 64, 1, 8192), (9, 3, 64, 200, 700), (16, 8, 128, 1, 4096), (2, 1, 512, 130, 200)],
)
def test_real_shapes(isa, kind, heads, kv_heads, size, tokens, cells):
    random = np.random.default_rng(1)
    q = random.standard_normal((heads, tokens, size), np.float32)
    (k, exact_k), (v, exact_v) = (cache(random, (kv_heads, cells, size), kind) for _ in "kv")
    mask = make_mask(random, "causal", (tokens, cells))
    out = flash_attention(q, k, v, mask, k_type=kind, v_type=kind, isa=isa)
    assert_close(out, reference(q, exact_k, exact_v, mask))


@every_isa
@both_regimes
def test_scores_that_would_overflow_a_plain_softmax(isa, tokens):
    q = np.ones((2, tokens, 32), np.float32)
    k = np.broadcast_to(np.linspace(-900, 900, 300, dtype=np.float16)[:, None], (1, 300, 32))
    v, exact_v = cache(np.random.default_rng(2), (1, 300, 32), "f16")
    assert_close(flash_attention(q, k, v, isa=isa, threads=3), exact_v[:, -1:])


@every_isa
@both_regimes
def test_hidden_cells_are_never_read(isa, tokens):
    """They lie in pages that fault when touched."""
    page_rows = mmap.PAGESIZE // 128
    memory = mmap.mmap(-1, 6 * mmap.PAGESIZE)
    k = np.frombuffer(memory, np.float16).reshape(1, -1, 64)
    random = np.random.default_rng(3)
    k[:] = random.standard_normal(k.shape)
    exact = k.astype(np.float64)
    mask = np.zeros((tokens, k.shape[1]), np.float16)
    for page in (0, 2, 5):
        mask[:, page * page_rows : (page + 1) * page_rows] = -np.inf
        address = ctypes.c_void_p(k.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    q = random.standard_normal((2, tokens, 64), np.float32)
    assert_close(flash_attention(q, k, k, mask, isa=isa), reference(q, exact, exact, mask))


@every_isa
@both_regimes
def test_a_row_that_sees_nothing_is_zero(isa, tokens):
    k, _ = cache(np.random.default_rng(4), (1, 200, 32), "f16")
    mask = np.zeros((tokens, 200), np.float16)
    mask[0] = -np.inf
    out = flash_attention(np.ones((3, tokens, 32)), k, k, mask, isa=isa, threads=2)
    assert not out[:, 0].any()
    assert out[:, 1:].all()


@both_regimes
def test_the_result_does_not_depend_on_which_thread_takes_a_job(tokens):
    random = np.random.default_rng(5)
    q = random.standard_normal((8, tokens, 64), np.float32)
    k, _ = cache(random, (2, 2000, 64), "f16")
    assert len({flash_attention(q, k, k, threads=7).tobytes() for _ in range(20)}) == 1


@pytest.mark.parametrize(
    ("q", "k", "options", "message"),
    [
        ((4, 64), (2, 9, 64), {}, "3 axes"),
        ((4, 1, 32), (2, 9, 64), {}, "disagree"),
        ((3, 1, 64), (2, 9, 64), {}, "not a multiple of the KV heads"),
        ((4, 1, 80), (2, 9, 80), {}, "multiple of 32"),
        ((4, 1, 544), (2, 9, 544), {}, "up to 512"),
        ((4, 1, 64), (2, 0, 64), {}, "empty"),
        ((4, 1, 64), (2, 9, 64), {"k_type": "q8_0"}, "must be uint8"),
        ((4, 1, 64), (2, 9, 64), {"v_type": "q4_0"}, "v_type must be"),
        ((4, 1, 64), (2, 9, 64), {"mask": np.zeros((1, 8))}, "mask must be"),
        ((4, 1, 64), (2, 9, 64), {"mask": np.ones((1, 9), bool)}, "mask must be"),
        ((4, 1, 64), (2, 9, 64), {"threads": 0}, "threads must be"),
        ((4, 1, 64), (2, 9, 64), {"isa": "mmx"}, "isa must be"),
    ],
)
def test_declines_what_it_does_not_handle(q, k, options, message):
    keys = np.zeros(k, np.float16)
    with pytest.raises(ValueError, match=message):
        flash_attention(np.zeros(q, np.float32), keys, keys, **options)
