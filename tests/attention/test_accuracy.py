import functools
import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from eke.attention import flash_attention, instruction_sets
from tests.attention.problems import (
    FLOATS,
    MASKS,
    QUANTISED,
    TYPES,
    Problem,
    assert_close,
    cache,
    errors,
    store,
)

WHOLE_BLOCKS = [32, 64, 64, 96, 128, 256]


@functools.cache
def solved(**shape):
    """A problem and its answer, which every path shares and so none may change."""
    problem = Problem.make(**shape)
    return problem, problem.expected()


@functools.cache
def stocks_error(**shape):
    """Stock rounds Q to q8_0 for a quantised K, and to f16 for an f16 one."""
    problem, expected = solved(**shape)
    rounded = store(problem.q, "f16" if problem.kinds[0] == "f16" else "q8_0")[1]
    return errors(problem.expected(rounded), expected).max()


@st.composite
def shapes(draw):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    kinds = pick(*TYPES), pick(*TYPES)
    ragged = {kind: [9, 40, 72, 80, 112] if kind in FLOATS else [] for kind in kinds}
    return {
        "seed": draw(st.integers(0, 2**32)),
        "sequences": pick(1, 1, 2),
        "kv_heads": pick(1, 2, 3),
        "group": pick(1, 2, 3, 4, 5, 8),
        "tokens": pick(1, 1, 2, 3, 4, 7, 16, 17, 25),
        "cells": draw(st.integers(1, 200)),
        "kinds": kinds,
        "sizes": tuple(pick(*WHOLE_BLOCKS, *ragged[kind]) for kind in kinds),
        "masked": pick(*MASKS),
        "sharpness": pick(0.01, 1, 1, 10),
        "ragged_scales": pick(False, False, True),
        "soft_cap": pick(0, 0, 0, 1.5, 50, 1e4),
        "max_bias": pick(0, 0, 0, 8),
        "sinks": pick(False, False, True),
        "rows": pick(False, False, True),
    }


@settings(
    max_examples=80,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    shape=shapes(),
    exact=st.booleans(),
    threads=st.sampled_from([1, 2, 3, 8]),
    split=st.sampled_from(["best", "head", "query", "cell"]),
)
def test_agrees_with_float64(kernel, shape, exact, threads, split):
    problem = Problem.make(**shape)
    out = problem.on(kernel, exact=exact, threads=threads, split=split)
    assert_close(out, problem.expected(), problem.bound(exact))


def test_every_mix_of_types(kernel):
    for kinds, tokens in itertools.product(itertools.product(TYPES, TYPES), (1, 16)):
        problem, expected = solved(kv_heads=1, tokens=tokens, cells=70, sizes=(64, 32), kinds=kinds)
        for exact in {True, set(kinds) <= set(FLOATS)}:
            assert_close(problem.on(kernel, exact=exact), expected, problem.bound(exact))


@pytest.mark.parametrize("kind", ["f16", "q4_1"])
def test_the_largest_heads(kernel, kind):
    for sizes, tokens in itertools.product([(576, 512), (1024, 1024)], (1, 16)):
        problem, expected = solved(
            kv_heads=1, tokens=tokens, cells=70, sizes=sizes, kinds=(kind, kind)
        )
        for exact in True, False:
            assert_close(problem.on(kernel, exact=exact), expected, problem.bound(exact))


def test_long_cache_rows_which_take_shorter_tiles(kernel):
    for tokens, masked in (1, "causal"), (2, "scattered"):
        shape = {"kv_heads": 8, "group": 2, "tokens": tokens, "sizes": (64, 128)}
        problem, expected = solved(**shape, masked=masked, kinds=("q4_1", "f16"))
        assert_close(problem.on(kernel, exact=False), expected, problem.bound(False))


@pytest.mark.parametrize("isa", instruction_sets()[:-1])
@pytest.mark.parametrize("kind", ["f16", "q8_0"])
def test_real_shapes(isa, kind):
    for kv_heads, group, sizes, tokens, cells in [
        (3, 3, (64, 64), 1, 8192),
        (3, 3, (64, 64), 300, 700),
        (8, 2, (128, 128), 4, 2048),
        (1, 128, (576, 512), 1, 100),
    ]:
        shape = {"kv_heads": kv_heads, "group": group, "tokens": tokens, "cells": cells}
        problem, expected = solved(**shape, sizes=sizes, kinds=(kind, kind))
        out = problem.on(flash_attention, isa=isa, exact=False)
        assert_close(out, expected, problem.bound(exact=False))


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("k_type", ["f16", *QUANTISED])
def test_integers_err_less_than_stocks_rounding_of_q_alone(isa, k_type, tokens):
    for sharpness, ragged in itertools.product((0.3, 1, 10), (False, True)):
        shape = {"tokens": tokens, "group": 8, "kinds": (k_type, "q4_0")}
        shape |= {"sharpness": sharpness, "ragged_scales": ragged}
        problem, expected = solved(**shape)
        ours = problem.on(flash_attention, isa=isa, exact=False)
        lead = 1 if k_type == "f16" else 20
        assert lead * errors(ours, expected).max() < stocks_error(**shape)


@pytest.mark.parametrize("kind", ["f16", "q8_0"])
def test_scores_that_would_overflow_a_plain_softmax(kernel, kind, tokens):
    keys = np.linspace(-900, 900, 300, dtype=np.float32)[None, :, None].repeat(32, -1)
    k, _ = store(keys, kind)
    v, exact_v = cache(np.random.default_rng(2), (1, 300, 32), kind)
    for size, winner in (1, -1), (-1e12, 0):
        q = np.full((2, tokens, 32), size, np.float32)
        out = kernel(q, k, v, k_type=kind, v_type=kind, exact=False, threads=3)
        assert_close(out, exact_v[:, [winner]])


def test_every_finite_f16_is_read_exactly(kernel):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    v = values[np.isfinite(values)].reshape(62, 1, 1024)
    out = kernel(np.zeros((62, 1, 32)), np.zeros((62, 1, 32), np.float16), v)
    assert np.array_equal(out, v)


@pytest.mark.parametrize("kind", ["f16", "q8_0"])
@pytest.mark.parametrize("where", ["q", "k", "v"])
def test_a_nan_that_is_visible_is_not_hidden(kernel, kind, where, tokens):
    problem = Problem.make(kv_heads=1, tokens=tokens, cells=70, kinds=(kind, kind), soft_cap=30)
    getattr(problem, where)[:, :, 0].view(np.uint8)[...] = 0xFF
    assert np.isnan(problem.on(kernel, exact=False)[:, :, 0]).all()
