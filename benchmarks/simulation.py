"""Runs eke's search on a reported machine, against a simulated clock."""

import itertools
import math
import random
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.reported_machines import MACHINE, MACHINES
from benchmarks.tables import table
from eke.errors import BadInput
from eke.measure import Measurement, Trial
from eke.tune.search.loop import Search
from eke.tune.space.guide import Objection
from eke.tune.space.resolve import Resolver
from eke.tune.space.search_space import SearchSpace

NOISE = 0.05  # of each turn
DRIFT, DRIFT_SECONDS = 0.05, 600  # the machine's pace wanders by this much, over about this long
WARMING = 0.10  # and it slows by this much in its first hour or so
_UNREPORTED = ("ubatch", "threads", "threads_batch", "cache_v", "speculation", "lean")


class World:
    """One machine: its search space, and the whole grid with each point's true times."""

    def __init__(self, reported, folder):
        self.reported, self.resolver = reported, Resolver(reported.inventory(folder))
        self.baseline = reported.baseline()
        self.space = self._space(reported.fixed)
        self._offers, self._columns = {}, {}
        self.grid = [
            c for c in self._every_candidate() if not reported.dies(self.resolver.resolve(c))
        ]
        self._times = np.array([self.times(c) for c in self.grid])
        rows = [
            [self._columns.setdefault(k, len(self._columns)) for k in self._drawn(c)]
            for c in self.grid
        ]
        self._has = np.zeros((len(rows), len(self._columns)))
        for has, row in zip(self._has, rows, strict=True):
            has[row] = 1
        self._allowed = np.array([not reported.drifts(c) for c in self.grid])
        fills = {self.space.layout(c): self.fill(c) for c in self.grid}
        self.grid_seconds = self._times.sum() + len(rows) * reported.load + sum(fills.values())

    def _space(self, fixed):
        made = SearchSpace(
            self.resolver, self.baseline, frozenset(fixed), MACHINE, self.reported.workload
        )
        made.flash_by_default = dict.fromkeys(range(2), self.reported.flash_by_default)
        return made

    def _every_candidate(self):
        """All that the changes lead to, once for each distinct server."""
        space = self._space([*self.reported.fixed, "threads"])
        found, queue = {self.resolver.setup(self.baseline): self.baseline}, [self.baseline]
        while queue:
            for change in space.changes(queue.pop()):
                if (setup := self.resolver.setup(change.candidate)) not in found:
                    found[setup] = change.candidate
                    queue.append(change.candidate)
        for c in found.values():
            counts = itertools.product((None, 12, 5, 4, 3), (None, 12))
            for t, tb in [(None, None)] if self.resolver.resolve(c).whole else counts:
                yield c.but(threads=t, threads_batch=tb or (t and MACHINE.cores))

    def changes(self, candidate):
        if candidate not in self._offers:
            self._offers[candidate] = self.space.changes(candidate)
        return self._offers[candidate]

    def times(self, c):
        """Of prefill and decode, before a seed's own effects."""
        settings, workload = self.resolver.setup(c).settings, self.reported.workload
        if settings.flash_attn is None:
            settings = replace(
                settings, flash_attn="on" if self.reported.flash_by_default else "off"
            )
        prefill, decode = self.reported.speeds(c, settings, self.resolver.resolve(c))
        return workload.prompt / prefill, workload.generate / decode

    def fill(self, c):
        workload = self.reported.workload
        return 0.8 * self.times(c)[0] * workload.depth / workload.prompt

    def _drawn(self, c):
        idle = ("threads", "threads_batch") if self.resolver.resolve(c).whole else ()
        found = ((name, c.values[name]) for name in _UNREPORTED if name not in idle)
        return [
            pair
            for pair in found
            if pair[1] is not None and pair != ("threads_batch", MACHINE.cores)
        ]

    def truth(self, seed):
        """A candidate's noiseless measurement under this seed, and the least wait on the grid."""
        effects = np.random.default_rng(seed).normal(
            0, self.reported.unreported, (len(self._columns), 2)
        )
        for (name, _), column in self._columns.items():
            if name in ("ubatch", "threads_batch", "threads", "speculation"):
                effects[column, int(name in ("ubatch", "threads_batch"))] = 0

        def measure(t_pp, t_tg):
            workload = self.reported.workload
            return Measurement(workload, t_pp, t_tg, 1.5 * workload.prompt / t_pp)

        def of(c):
            mine = effects[[self._columns[key] for key in self._drawn(c)]].sum(0)
            return measure(*(self.times(c) * np.exp(mine)).tolist())

        t_pp, t_tg = (self._times * np.exp(self._has @ effects))[self._allowed].T
        return of, (t_pp * measure(1, 0).wait_seconds + t_tg).min()


class Bench:
    """One server at a time, a load for each change and a prefill for each cache layout."""

    def __init__(self, world, truth, budget, seed):
        self.world, self.truth, self.budget = world, truth, budget
        self.draw, self.clock, self.trials = random.Random(seed), 0.0, 0
        self.wander, self.running, self.filled = self.draw.gauss(0, DRIFT), None, set()

    def remaining(self):
        return self.budget - self.clock

    def spend(self, seconds, reserve=0):
        """Whether the budget had them."""
        spent = max(0, min(seconds, self.remaining() - reserve))
        kept = math.exp(-spent / DRIFT_SECONDS)
        self.wander = self.wander * kept + self.draw.gauss(0, DRIFT * math.sqrt(1 - kept**2))
        self.clock += spent
        return spent == seconds

    def trial(self, c, patience, reserve, purpose):
        self.trials += 1
        world, layout = self.world, self.world.space.layout(c)
        fill = 0 if layout in self.filled else world.fill(c)
        start, self.running = (c != self.running) * world.reported.load, None
        if not self.spend(start + fill + 0.5, reserve):
            return Trial(c.settings, "out of time")
        if world.reported.dies(world.resolver.resolve(c)):
            return Trial(c.settings, "failed", detail="exited with 0xc0000409")
        self.filled.add(layout)
        pace = self.wander + WARMING * (1 - math.exp(-self.clock / 1800))
        slow, true = math.exp(pace + self.draw.gauss(0, NOISE)), self.truth(c)
        taken = replace(
            true, t_pp=true.t_pp * slow, t_tg=true.t_tg * slow, empty_pp=true.empty_pp / slow
        )
        if not self.spend(min(taken.turn_seconds, patience or math.inf), reserve):
            return Trial(c.settings, "out of time")
        if patience and taken.turn_seconds > patience:
            return Trial(c.settings, "too slow")
        self.running = c
        return Trial(c.settings, "ok", taken, fill=((taken.workload.depth, fill),) if fill else ())

    def validate(self, c, final):
        if not final and (c.settings.cache_k or c.weights):
            self.spend(self.truth(c).t_tg * 64 / self.world.reported.workload.generate)
        return Objection("drifts too far", "", "answers") if self.world.reported.drifts(c) else None


@dataclass(frozen=True)
class Run:
    regret: float  # the winner's true wait over the best one's
    reached: float  # the baseline's true wait over the winner's
    seconds: float
    trials: int
    false_gain: bool  # a step was called a gain, and truly is none
    covered: bool | None  # whether the final interval holds the true gain
    winner: object


def run(world, seed, budget):
    truth, best = world.truth(seed)
    bench = Bench(world, truth, budget, seed)
    search = Search(
        bench, world.baseline, world.changes, guide=world.space, validate=bench.validate
    )
    outcome = search.run()
    path = [outcome.start, *(s.change.candidate for s in outcome.steps if s.accepted)]
    waits = [truth(candidate).wait_seconds for candidate in path]
    reached, interval = waits[0] / waits[-1], outcome.gain and outcome.gain.interval
    return Run(
        waits[-1] / best,
        reached,
        bench.clock,
        bench.trials,
        any(after >= before * (1 - 1e-9) for before, after in itertools.pairwise(waits)),
        interval and interval[0] <= reached <= interval[1],
        outcome.candidate,
    )


def row(name, seeds, unreported, budget):
    spread = MACHINES[name].unreported and unreported  # the machine of equals stays so
    with tempfile.TemporaryDirectory() as folder:
        world = World(replace(MACHINES[name], unreported=spread), Path(folder))
        runs = [run(world, seed, budget or world.grid_seconds / 5) for seed in seeds]
    seconds = [found.seconds for found in runs]

    def share(truths):
        return f"{statistics.fmean(truths):.1%}" if truths else ""

    return [
        name,
        len(world.grid),
        share([found.regret <= 1.03 for found in runs]),
        f"{statistics.median(found.regret for found in runs) - 1:.1%}",
        f"{statistics.median(found.reached for found in runs):.2f}×",
        share([found.false_gain for found in runs]),
        share([found.covered for found in runs if found.covered is not None]),
        f"{statistics.median(seconds) / 60:.0f}",
        f"{max(seconds) / world.grid_seconds:.2g}",
    ]


def report(names, seeds, unreported, budget):
    if unknown := set(names or ()) - set(MACHINES):
        raise BadInput(f"There is no machine {min(unknown)}. Choose from: {', '.join(MACHINES)}.")
    with ProcessPoolExecutor() as pool:
        each = partial(row, seeds=seeds, unreported=unreported, budget=budget)
        rows = list(pool.map(each, names or MACHINES))
    heading = ["machine", "grid", "within 3%", "median miss", "median gain", "false gain"]
    heading += ["interval holds", "median minutes", "most of the grid's time"]
    return table(f"Simulated machines, {len(seeds)} seeds", heading, rows)
