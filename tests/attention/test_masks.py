import ctypes
import mmap

import numpy as np
import pytest

from eke.attention import flash_attention, instruction_sets
from eke.attention.call import AttentionCall
from tests.attention.problems import Problem, assert_close

every_isa = pytest.mark.parametrize("isa", instruction_sets())


def paged(pages, dtype):
    return np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), dtype)


def forbid(array, page):
    """Makes a page of the array fault when it is touched."""
    address = ctypes.c_void_p(array.ctypes.data + page * mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0


def jobs_of(problem, threads=2):
    jobs = []
    problem.on(AttentionCall).run(threads, jobs=jobs)
    return jobs


@every_isa
def test_hidden_cells_are_never_read(isa, tokens):
    rows = mmap.PAGESIZE // 128
    problem = Problem.make(kv_heads=1, tokens=tokens, cells=6 * rows, masked="biased")
    k = paged(6, np.float16).reshape(problem.k.shape)
    k[:] = problem.k
    problem.k = problem.v = k
    problem.exact_v = problem.exact_k
    for page in (0, 2, 5):
        problem.mask[..., page * rows : (page + 1) * rows] = -np.inf
        forbid(k, page)
    assert_close(problem.on(flash_attention, isa=isa), problem.expected())


@pytest.mark.parametrize("kind", ["f16", "f32", "q8_0", "q5_1"])
def test_garbage_that_only_other_tokens_see_does_not_reach_a_row(kernel, kind):
    """The garbage is NaN, infinity, the largest f16, and noise, as values and as scales."""
    for tokens, garbage in [(n, g) for n in (2, 5, 17) for g in (0xFFFF, 0x7C00, 0x7BFF, None)]:
        problem = Problem.make(kv_heads=1, tokens=tokens, cells=70, kinds=(kind, kind))
        for stored in problem.k, problem.v:
            last = stored[:, :, -1].view(np.uint16)
            last[...] = garbage or np.random.default_rng(tokens).integers(0, 1 << 16, last.shape)
        out = problem.on(kernel, exact=False)
        assert_close(out[:, :, :-1], problem.expected()[:, :, :-1], problem.bound(exact=False))


@pytest.mark.parametrize("kind", ["f16", "q4_1"])
def test_a_row_that_sees_nothing_is_zero(kernel, kind, tokens):
    for sinks in False, True:
        problem = Problem.make(tokens=tokens, kinds=(kind, kind), sinks=sinks)
        problem.mask[0] = -np.inf
        out = problem.on(kernel, exact=False)
        assert not out[:, :, 0].any()
        assert out[:, :, 1:].all()


@every_isa
@pytest.mark.parametrize("tokens", [1, 5, 17, 64, 70])
def test_the_masks_padding_changes_nothing_and_is_not_read(isa, tokens):
    problem = Problem.make(tokens=tokens, cells=131)
    plain = problem.mask
    expected = problem.on(flash_attention, isa=isa).tobytes()
    for padding in (1, 16, 32, 64):
        padded = np.full((-(-tokens // padding) * padding, 131), np.nan, np.float16)
        padded[:tokens] = plain
        problem.mask = padded
        assert problem.on(flash_attention, isa=isa).tobytes() == expected

    # The last real row now ends where memory does.
    memory = paged(6, np.float16)
    end = 5 * mmap.PAGESIZE // 2
    problem.mask = memory[end - plain.size : end].reshape(plain.shape)
    problem.mask[:] = plain
    forbid(memory, 5)
    assert problem.on(flash_attention, isa=isa).tobytes() == expected


@pytest.mark.parametrize("masked", ["window", "ring"])
def test_the_work_follows_the_window_and_not_the_context(masked, tokens):
    read = [
        sum(
            job.bytes_read
            for job in jobs_of(Problem.make(tokens=tokens, cells=cells, masked=masked))
        )
        for cells in (500, 8000)
    ]
    seen, cell_bytes = 50 + tokens - 1, 2 * 2 * 64 * 2
    assert read == [seen * cell_bytes] * 2


@pytest.mark.parametrize(("group", "shares"), [(32, [25, 25]), (2, [50])])
def test_a_window_is_shared_among_the_threads_unless_that_is_too_little_work(group, shares):
    jobs = jobs_of(Problem.make(group=group, cells=8000, masked="window"))
    assert [len(job.cells) for job in jobs] == shares
