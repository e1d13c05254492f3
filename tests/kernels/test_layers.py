"""The recurrent and elementwise ops, against their formulas in float64."""

import numpy as np
import pytest

from eke.kernels import Call, Tensor
from tests.kernels.weights import activations, blank, distance


def unit_rows(random, *shape):
    x = random.standard_normal(shape, np.float32)
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def delta_net(q, k, v, gate, beta, state):
    """The outputs, and the state after each token."""
    state, outs, states = state.astype(np.float64), [], []
    q, k = (np.tile(x, (1, 1, v.shape[2] // x.shape[2], 1))[..., None] for x in (q, k))
    for t in range(v.shape[1]):
        state = state * np.exp(gate[:, t, :, :, None].astype(np.float64))
        miss = (v[:, t, :, :, None] - state @ k[:, t]) * beta[:, t, :, :, None]
        states.append(state := state + miss * k[:, t].swapaxes(-1, -2))
        outs.append((state @ q[:, t])[..., 0] / np.sqrt(v.shape[-1]))
    return np.stack(outs, 1), np.stack(states)


@pytest.mark.parametrize(
    ("sequences", "tokens", "size", "snapshots", "fastest_decay", "threads"),
    [
        (1, 1, 128, 1, 1, 2),
        (3, 4, 32, 1, 1, 64),
        (2, 5, 32, 3, 1, 3),
        (1, 3, 64, 3, 1, 1),
        (1, 60, 32, 1, 0.01, 2),
        (1, 60, 32, 1, 12, 2),  # the factor beside the state is folded in every few tokens
        (1, 9, 32, 1, 300, 2),  # and here it is 0 in f32
    ],
)
def test_the_delta_net(run, sequences, tokens, size, snapshots, fastest_decay, threads):
    random, heads = np.random.default_rng(tokens), 4
    inputs = [
        *(unit_rows(random, sequences, tokens, 2, size) for _ in "qk"),
        activations(random, sequences, tokens, heads, size),
        -fastest_decay * random.random((sequences, tokens, heads, 1), np.float32),
        random.random((sequences, tokens, heads, 1), np.float32),
        random.standard_normal((sequences, heads, size, size), np.float32),
    ]
    out, kept = blank(sequences, tokens, heads, size), blank(snapshots, sequences, heads * size**2)
    run("delta_net", list(map(Tensor, inputs)), [out, kept], threads=threads)
    outs, states = delta_net(*inputs)
    assert distance(out.array, outs) < 2e-6
    assert distance(kept.array, states[::-1][:snapshots].reshape(kept.array.shape)) < 2e-6


@pytest.mark.parametrize(
    ("taps", "tokens", "silu", "threads"),
    [(4, 1, 1, 1), (3, 1, 0, 2), (4, 6, 0, 3), (3, 131, 1, 64)],
)
def test_the_convolution_and_its_input(run, taps, tokens, silu, threads):
    random, channels = np.random.default_rng(tokens), 192
    before = random.standard_normal((2, channels, taps - 1), np.float32)
    new = activations(random, 2, tokens, channels).swapaxes(1, 2)
    joined, out = blank(2, channels, taps - 1 + tokens), blank(2, tokens, channels)
    run("concat", [Tensor(before), Tensor(new)], [joined], threads=threads)
    assert np.array_equal(joined.array, np.concatenate([before, new], 2))

    weights = random.standard_normal((channels, taps), np.float32)
    run("convolution", [joined, Tensor(weights)], [out], [silu], threads=threads)
    windows = np.lib.stride_tricks.sliding_window_view(joined.array.astype(np.float64), taps, 2)
    sums = np.einsum("scti,ci->stc", windows, weights)
    assert distance(out.array, sums * (1 + np.tanh(sums / 2)) / 2 if silu else sums) < 2e-6


@pytest.mark.parametrize(("tokens", "threads"), [(1, 2), (70, 64)])
def test_the_sum_over_experts(run, tokens, threads):
    random = np.random.default_rng(tokens)
    experts, weights = (
        activations(random, tokens, 8, 192),
        random.random((tokens, 8, 1), np.float32),
    )
    out = blank(tokens, 192)
    run("expert_sum", [Tensor(experts), Tensor(weights)], [out], threads=threads)
    assert distance(out.array, (experts.astype(np.float64) * weights).sum(1)) < 1e-6


def test_a_shared_expert_is_weighted_in_place(run):
    random = np.random.default_rng(0)
    rows, weights = (
        random.standard_normal((70, 192), np.float32),
        random.random((70, 1), np.float32),
    )
    expected = rows * weights
    run("expert_sum", [Tensor(rows), Tensor(weights)], [Tensor(rows)], threads=3)
    assert np.array_equal(rows, expected)


@pytest.mark.parametrize(("shape", "weighted"), [((1, 2048), True), ((2, 33, 5, 96), False)])
def test_the_norm(run, shape, weighted):
    random = np.random.default_rng(0)
    x, weights, out = activations(random, *shape), activations(random, shape[-1]), blank(*shape)
    run("rms_norm", [Tensor(x), Tensor(weights) if weighted else None], [out], [0.01], threads=5)
    normed = x / np.sqrt(np.mean(x.astype(np.float64) ** 2, -1, keepdims=True) + 0.01)
    assert distance(out.array, normed * weights if weighted else normed) < 1e-6


def test_an_output_that_would_overwrite_unread_input_is_declined():
    """llama.cpp reuses a node's memory once its last reader is done, so fusing can do this."""
    memory = np.ones(1024, np.float32)
    weights, rows = Tensor(np.ones((2, 2, 1), np.float32)), memory[:256].reshape(2, 2, 64)
    for call in (
        Call("expert_sum", [Tensor(rows), weights], [Tensor(memory[192:320].reshape(2, 64))]),
        Call("rms_norm", [Tensor(rows)], [Tensor(memory[64:320].reshape(2, 2, 64))], [0.1]),
    ):
        with pytest.raises(ValueError, match="overlaps its input"):
            call.run()
