"""Products with quantised weights, against float64 on gguf's own dequantisers."""

import zlib

import numpy as np
import pytest
from gguf import quants

from eke.kernels import Call, Tensor
from eke.model.types import BY_NAME, BY_NUMBER, KERNEL_TYPES
from tests.kernels.weights import (
    activations,
    as_stock_rounds,
    blank,
    codebook,
    distance,
    matrix,
    stored_as,
)

each_type = pytest.mark.parametrize("kind", KERNEL_TYPES)


@pytest.fixture
def random(request):
    """Each test, on each path, has shapes and values of its own, and the same every time."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


def draw_shape(random, kind):
    block = BY_NAME[kind].values
    return int(random.integers(32, 100)), block * int(random.integers(1, 600 // block + 1))


def draw_threads(random):
    return int(random.choice([1, 2, 3, 7, 64]))


def assert_as_good_as_stock(out, product, x, kind):
    """`product` gives the float64 result for some activations."""
    expected, stocks = product(x), product(as_stock_rounds(x, kind))
    # With small blocks, stock also rounds each scale to f16, which may help it by chance.
    margin = 1.03 if BY_NAME[kind].values == 32 else 1.001
    assert distance(out, expected) <= margin * distance(stocks, expected) + 1e-6
    assert distance(out, stocks) < 1e-3


def interleaved(run, weights):
    if codebook(weights.type):
        return None
    copy = Tensor(np.zeros_like(weights.array), weights.type)
    run("interleave", [weights], [copy])
    return copy


@each_type
def test_dense_products_in_every_regime(run, random, kind):
    for tokens in (1, int(random.integers(2, 9)), int(random.integers(9, 40))):
        rows, columns = draw_shape(random, kind)
        (weights, values), x = (
            matrix(random, kind, rows, columns),
            activations(random, tokens, columns),
        )
        outs = blank(tokens, rows), blank(tokens, rows)
        for out, copy in zip(outs, (None, interleaved(run, weights)), strict=True):
            inputs = [weights, Tensor(x), None, None, codebook(kind), copy]
            run("matmul", inputs, [out], threads=draw_threads(random))
        assert_as_good_as_stock(outs[0].array, lambda x, values=values: x @ values.T, x, kind)
        assert distance(outs[1].array, outs[0].array) < 1e-6


@each_type
def test_expert_products_in_every_regime(run, random, kind):
    for tokens, shared in (1, True), (int(random.integers(2, 9)), False), (17, True):
        (rows, columns), experts, slots = draw_shape(random, kind), 5, 3
        weights, values = matrix(random, kind, experts, rows, columns)
        x = activations(random, tokens, 1 if shared else slots, columns)
        ids = random.integers(-1, experts, (tokens, experts), np.int32)[:, :slots]
        ids[0, :2] = -1, experts - 1
        out = blank(tokens, slots, rows)
        inputs = [weights, Tensor(x), Tensor(ids, "i32"), None, codebook(kind)]
        run("experts", inputs, [out], threads=draw_threads(random))
        chosen = values[ids] * (ids >= 0)[..., None, None]
        assert_as_good_as_stock(out.array, lambda x, w=chosen: (w @ x[..., None])[..., 0], x, kind)
        assert not out.array[ids < 0].any()


@each_type
def test_the_largest_levels_and_activations_do_not_overflow(run, kind):
    """Each row repeats one byte, which reaches the highest and lowest level of every type."""
    stored, fills = (
        BY_NAME[kind],
        np.tile(np.uint8([0x00, 0xFF, 0x7F, 0x80, 0x77, 0x88, 0xF0, 0x0F]), 4),
    )
    blocks = np.repeat(fills, 256 // stored.values * stored.block_bytes).reshape(
        -1, stored.block_bytes
    )
    scales = {"q2_k": (80, 82), "q3_k": (108,), "q6_k": (208,), "mxfp4": ()}
    for offset in scales.get(kind, (0, 2) if kind in ("q4_k", "q5_k", "q4_1") else (0,)):
        blocks[:, offset : offset + 2] = np.float16([0.5]).view(np.uint8)
    if kind == "mxfp4":
        blocks[:, 0] = 127
    values = quants.dequantize(blocks, stored_as(kind)).reshape(32, 256).astype(np.float64)
    x = np.float32([np.ones(256), -np.ones(256), np.sign(values[1]), np.zeros(256)])
    for rows in x[:1], x[1:2], x:
        out = blank(len(rows), 32)
        inputs = [Tensor(blocks.reshape(32, -1), kind), Tensor(rows), None, None, codebook(kind)]
        run("matmul", inputs, [out])
        assert out.array == pytest.approx(
            rows @ values.T, rel=1e-5, abs=1e-5 * np.abs(values).max()
        )


@pytest.mark.parametrize("op", ["matmul", "experts"])
@pytest.mark.parametrize("tokens", [1, 5, 259])
def test_swiglu_is_fused_with_gate_and_up(run, random, op, tokens):
    shape = (70, 256) if op == "matmul" else (1, 70, 256)
    (gate, gates), (up, ups) = (matrix(random, "q4_k", *shape) for _ in range(2))
    x, out = activations(random, tokens, 1, 256), blank(tokens, 1, 70)
    ids = Tensor(np.zeros((tokens, 1), np.int32), "i32") if op == "experts" else None
    copies = [] if ids else [None, interleaved(run, up)]
    run(op, [gate, Tensor(x), ids, up, None, *copies], [out], threads=draw_threads(random))

    def swiglu(x):
        first, second = (x @ values.reshape(70, 256).T for values in (gates, ups))
        return first * (1 + np.tanh(first / 2)) / 2 * second

    assert_as_good_as_stock(out.array, swiglu, x, "q4_k")


def test_the_router(run, random):
    for rows, tokens in (1, 1), (1, 14), (18, 1), (37, 2), (64, 29):
        weights, x = activations(random, rows, 272), activations(random, tokens, 272)
        out = blank(tokens, rows)
        run("router", [Tensor(weights), Tensor(x)], [out], threads=draw_threads(random))
        assert distance(out.array, x.astype(np.float64) @ weights.T) < 2e-6


@pytest.mark.parametrize("tokens", [1, 4, 300])
def test_the_result_is_the_same_on_1_to_64_threads(random, tokens):
    (weights, _), x = matrix(random, "q6_k", 2100, 512), Tensor(activations(random, tokens, 512))
    outs = [blank(tokens, 2100) for _ in range(64)]
    for threads, out in enumerate(outs, 1):
        Call("matmul", [weights, x], [out]).run(threads)
        assert np.array_equal(out.array, outs[0].array)


def test_the_output_may_be_where_the_activations_are(random):
    weights, values = matrix(random, "q4_k", 256, 256)
    x = np.ascontiguousarray(activations(random, 300, 256))
    both = Tensor(x.copy())
    Call("matmul", [weights, both], [both]).run(3)
    assert_as_good_as_stock(both.array, lambda x: x @ values.T, x, "q4_k")


def test_exactly_the_types_that_the_planner_counts_are_taken():
    def takes(stored):
        weights = Tensor(np.zeros((32, stored.size(256)), np.uint8), stored.name)
        book = codebook(stored.name) if stored.name.startswith(("iq2", "iq3")) else None
        try:
            Call("matmul", [weights, blank(1, 256), None, None, book], [blank(1, 32)]).run()
        except ValueError:
            return False
        return True

    assert {kind.name for kind in BY_NUMBER.values() if kind.quantised and takes(kind)} == set(
        KERNEL_TYPES
    )


@pytest.mark.parametrize(
    ("kind", "shape", "parameters", "reason"),
    [
        ("q4_k", (31, 256), (), "fewer than 32 rows"),
        ("q4_k", (2, 32, 256), (), "more than one matrix"),
        ("iq2_s", (32, 256), (), "without its codebook"),
        ("q4_k", (32, 256), (0, 1), "an unknown parameter"),
    ],
)
def test_what_is_declined(random, kind, shape, parameters, reason):
    inputs = [matrix(random, kind, *shape)[0], blank(1, 256)]
    with pytest.raises(ValueError, match=reason):
        Call("matmul", inputs, [blank(1, shape[-2])], parameters).run()
