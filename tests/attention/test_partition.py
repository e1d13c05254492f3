import math
from collections import defaultdict

import numpy as np
import pytest

from eke.attention import flash_attention
from eke.attention.call import AttentionCall
from tests.attention.problems import Problem, assert_close


def run(problem, threads, split="best"):
    jobs = []
    return problem.on(AttentionCall, split=split).run(threads, jobs=jobs), jobs


@pytest.mark.parametrize("split", ["best", "not by head", "head", "query", "cell"])
@pytest.mark.parametrize(("kv_heads", "tokens"), [(8, 1), (3, 4), (8, 70), (6, 17), (1, 200)])
def test_1_to_64_threads_do_each_piece_once(split, kv_heads, tokens):
    shape = {"sequences": 2, "kv_heads": kv_heads, "group": 2, "tokens": tokens, "cells": 300}
    problem = Problem.make(**shape, sizes=(32, 32), masked="none")
    expected = problem.expected()
    for threads in range(1, 65):
        out, jobs = run(problem, threads, split)
        done = np.zeros((2, kv_heads, tokens, 300), np.int8)
        for job in jobs:
            done[
                (
                    job.sequence,
                    *(slice(r.start, r.stop) for r in (job.heads, job.tokens, job.cells)),
                )
            ] += 1
        assert (done == 1).all()
        assert max(job.thread for job in jobs) < threads
        assert_close(out, expected)


@pytest.mark.parametrize(("kv_heads", "threads"), [(8, 2), (8, 4), (8, 8), (8, 6), (4, 16), (6, 4)])
def test_in_prefill_each_team_keeps_to_its_own_heads(kv_heads, threads):
    teams = math.gcd(kv_heads, threads)
    _, jobs = run(Problem.make(kv_heads=kv_heads, tokens=200, cells=256), threads)
    for job in jobs:
        assert {head * teams // kv_heads for head in job.heads} == {job.thread * teams // threads}


def test_on_two_threads_the_head_split_halves_what_each_touches():
    problem = Problem.make(kv_heads=8, group=2, tokens=512, cells=2048, sizes=(128, 128))

    def shares(split):
        heads = defaultdict(set)
        for job in run(problem, 2, split)[1]:
            heads[job.thread].update(job.heads)
        return [len(own) / 8 for own in heads.values()]

    assert shares("best") == [0.5, 0.5]
    assert sum(shares("not by head")) > 1


@pytest.mark.parametrize("tokens", [1, 16])
def test_decode_and_batches_go_by_cell_and_read_the_cache_once(tokens):
    problem = Problem.make(kv_heads=4, tokens=tokens, cells=1024, masked="none")
    _, jobs = run(problem, 4)
    assert [job.bytes_read for job in jobs] == [(problem.k.nbytes + problem.v.nbytes) // 4] * 4
    assert {len(job.heads) for job in jobs} == {4}


def test_the_result_does_not_depend_on_which_thread_takes_a_job(tokens):
    problem = Problem.make(tokens=tokens, cells=2000)
    assert len({problem.on(flash_attention, threads=7).tobytes() for _ in range(20)}) == 1


@pytest.mark.parametrize("threads", [1, 2, 64])
def test_scratch_memory_does_not_grow_with_the_context(threads, tokens):
    def workspace(cells):
        k = np.broadcast_to(np.zeros(128, np.float16), (8, cells, 128))
        return AttentionCall(np.zeros((16, tokens, 128)), k, k).workspace_bytes(threads)

    assert workspace(4096) == workspace(1 << 24) < threads * (2 << 20)
