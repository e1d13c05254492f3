"""The changes to speculative decoding."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from eke.engine import Engine, speculation
from eke.engine.speculation import DRAFT, MTP, NGRAMS
from eke.measure import Workload
from eke.tune.candidate import Candidate
from eke.tune.fitting import Fit, Stock
from eke.tune.space import Change

_DEPTHS, _NGRAM_DEPTHS = (1, 2, 3, 4, 6, 8, 16), (16, 96)
_SHORTEST_REPLY = 16  # in which drafts can show a gain
_CACHE_FLAGS = {"-ctkd", "-ctvd"} | {
    f"--{name}".format(part)
    for part in "kv"
    for name in ("cache-type-{}-draft", "spec-draft-type-{}")
}


def drafting(best: Candidate, fit: Fit, stock: Stock, workload: Workload) -> Iterator[Change]:
    """A kind that the user's words name stays. What they leave open about it is searched."""
    engine, given = stock.engines[best.engine], speculation.kind_of(best)
    if workload.generate < _SHORTEST_REPLY:
        return
    if given is None:
        yield from _kinds(best, fit, stock, workload)
    kind = best.speculation or given or ""
    if kind in (DRAFT, MTP, *NGRAMS):
        yield from _depths(best, engine, kind)
    if speculation.types_draft_cache(engine, kind) and not _CACHE_FLAGS & set(best.extra):
        for cache in (None, "q8_0", "q4_0"):
            label, other = f"{cache or 'f16'} draft cache", replace(best, draft_cache=cache)
            near = replace(best, draft_cache="q8_0") if cache == "q4_0" else None
            yield Change(label, other, False, False, -0.04, 0.1, "decode", near)


def _kinds(best: Candidate, fit: Fit, stock: Stock, workload: Workload) -> Iterator[Change]:
    engine, job = stock.engines[best.engine], fit.job
    plain = replace(best, speculation=None, draft=None, draft_depth=None, draft_cache=None)
    yield Change("no speculation", plain)
    if (
        job.anatomy.trunk < job.layers
        and speculation.offers(engine, MTP)
        and best.speculation != MTP
    ):
        yield Change("MTP", replace(plain, speculation=MTP), False, False, 0.3, 0.3, "decode")
    for index, draft in enumerate(stock.drafts):
        if best.draft != index:
            other = replace(plain, speculation=DRAFT, draft=index)
            yield Change(f"draft model {draft.path.name}", other, False, False, 0.1, 0.35, "decode")
    gain, spread = {"edit": (0.4, 0.5), "chat": (0, 0.08)}.get(workload.kind, (0.03, 0.2))
    near = None
    for kind in NGRAMS:
        if speculation.offers(engine, kind):
            other = replace(plain, speculation=kind)
            if best.speculation != kind:
                yield Change(
                    f"{kind} speculation", other, False, False, gain, spread, "decode", near
                )
            if near is None:  # the other kinds gain or lose much as the first does
                near, gain, spread = other, -0.01, spread / 2


def _depths(best: Candidate, engine: Engine, kind: str) -> Iterator[Change]:
    flag = speculation.depth_flag(engine, kind)
    given = {flag, "--draft", "--draft-n"} & set(best.extra)
    if not flag or given:
        return
    usual = engine.support.habits.draft_depth if kind in (DRAFT, MTP) else 48

    def with_depth(depth: int) -> Candidate:
        return replace(best, draft_depth=None if depth == usual else depth)

    depths = sorted({usual, *(_DEPTHS if kind in (DRAFT, MTP) else _NGRAM_DEPTHS)})
    middle = depths.index(usual)
    yield Change(f"draft depth {usual}", with_depth(usual))
    for side in (depths[middle:], depths[middle::-1]):
        for near, depth in itertools.pairwise(side):
            gain = 0.04 if abs(depth - 4) < abs(near - 4) and kind not in NGRAMS else -0.04
            other, beside = with_depth(depth), with_depth(near)
            yield Change(f"draft depth {depth}", other, False, False, gain, 0.1, "decode", beside)
