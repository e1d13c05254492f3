import threading

import numpy as np
import pytest

from eke.attention import arrays, flash_attention, library
from eke.attention.call import AttentionCall
from eke.errors import BadInput
from tests.attention.problems import Problem, assert_close


def test_by_default_a_quantised_cache_is_exact():
    problem = Problem.make(tokens=20, kinds=("q8_0", "q8_0"), sharpness=10)
    assert_close(problem.on(flash_attention), problem.expected())


def test_every_feature_at_once():
    features = {"soft_cap": 2, "max_bias": 8, "sinks": True, "rows": True}
    problem = Problem.make(sequences=2, tokens=5, masked="biased", **features)
    assert_close(problem.on(flash_attention), problem.expected())


def test_arrays_in_any_layout():
    problem = Problem.make(tokens=5)
    expected = problem.expected()
    problem.q = np.asfortranarray(problem.q, np.float64)
    problem.k, problem.v = problem.k[:, :, ::-1], np.asfortranarray(problem.v[:, :, ::-1])
    problem.mask = problem.mask[:, ::-1].astype(np.float32)
    assert_close(problem.on(flash_attention), expected)


def test_python_runs_while_the_kernel_does():
    call = Problem.make(kv_heads=8, tokens=256, cells=2048).on(AttentionCall)
    half_done = False
    for _ in range(20):  # in case this thread is not scheduled in time
        call.out[:] = np.nan
        worker = threading.Thread(target=call.run, args=(1,))
        worker.start()
        while worker.is_alive() and not half_done:
            first, last = call.out[0, 0, -1, 0], call.out[0, -1, 0, 0]
            half_done = not np.isnan(first) and np.isnan(last)
        worker.join()
        if half_done:
            break
    assert half_done


@pytest.mark.parametrize(
    ("variable", "asked", "split"),
    [
        ("", None, "best"),
        ("0", None, "not by head"),
        ("off", True, "best"),
        ("1", False, "not by head"),
    ],
)
def test_the_head_split_switch(monkeypatch, variable, asked, split):
    monkeypatch.setenv("EKE_FA_HEAD_SPLIT", variable)
    monkeypatch.setattr(arrays.AttentionCall, "run", lambda call, *_: call.problem.split)
    assert Problem.make().on(flash_attention, head_split=asked) == library.SPLITS[split]


def test_a_bad_head_split_switch(monkeypatch):
    monkeypatch.setenv("EKE_FA_HEAD_SPLIT", "maybe")
    with pytest.raises(BadInput, match="Set it to 1, on, 0 or off"):
        Problem.make().on(flash_attention)


@pytest.mark.parametrize(
    ("q", "k", "options", "message"),
    [
        ((4, 64), (2, 9, 64), {}, "3 axes"),
        ((4, 1, 32), (2, 9, 64), {}, "disagree"),
        ((2, 4, 1, 64), (3, 2, 9, 64), {}, "disagree"),
        ((3, 1, 64), (2, 9, 64), {}, "not a multiple of the KV heads"),
        ((4, 1, 1056), (2, 9, 1056), {}, "over 1024"),
        ((4, 1, 64), (2, 0, 64), {}, "empty"),
        ((4, 1, 0), (2, 9, 0), {}, "empty"),
        ((4, 1, 64), (2, 9, 64), {"k_type": "q8_0"}, "must be uint8"),
        ((4, 1, 64), (2, 9, 64), {"v_type": "q6_k"}, "v_type must be"),
        ((4, 1, 64), (2, 9, 64), {"mask": np.zeros((1, 8))}, "mask must be"),
        ((4, 2, 64), (2, 9, 64), {"mask": np.zeros((1, 9))}, "mask must be"),
        ((4, 1, 64), (2, 9, 64), {"mask": np.ones((1, 9), bool)}, "mask must be"),
        ((4, 1, 64), (2, 9, 64), {"sinks": np.zeros(2)}, "sinks must be"),
        ((4, 1, 64), (2, 9, 64), {"rows": np.array([0, 9])}, "only 9"),
        ((4, 1, 64), (2, 9, 64), {"rows": np.zeros(3)}, "rows must be integers"),
        ((2, 4, 1, 64), (2, 9, 64), {"rows": np.zeros((3, 5), int)}, r"shape \(2, cells\)"),
        ((2, 4, 1, 64), (2, 2, 9, 64), {"rows": np.zeros((2, 5), int)}, "with rows"),
        ((4, 1, 64), (2, 9, 64), {"soft_cap": -1}, "soft_cap cannot be"),
        ((4, 1, 64), (2, 9, 64), {"scale": np.nan}, "scale cannot be"),
        ((4, 1, 64), (2, 9, 64), {"threads": 0}, "threads must be"),
        ((4, 1, 64), (2, 9, 64), {"isa": "mmx"}, "isa must be"),
    ],
)
def test_bad_arguments(q, k, options, message):
    keys = np.zeros(k, np.float16)
    with pytest.raises(ValueError, match=message):
        flash_attention(np.zeros(q, np.float32), keys, keys, **options)


def test_a_row_of_part_of_a_block():
    k = np.zeros((1, 9, 40), np.uint8)
    with pytest.raises(ValueError, match="multiple of 34, not 40"):
        flash_attention(np.zeros((1, 1, 32)), k, k, k_type="q8_0", v_type="q8_0")
