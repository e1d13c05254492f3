"""The rivals through llama-server: all loaded at once, and timed in turn on each piece of work."""

import contextlib
import itertools
import re
import shlex
import sys
import time
from dataclasses import dataclass, replace

from benchmarks.deep_cache import deepen
from eke.engine import Engine, Server, snapshots
from eke.engine.find import programs_in
from eke.engine.probe import SERVER, Support
from eke.engine.process import run
from eke.engine.server import TIME_LIMIT
from eke.errors import EngineError
from eke.measure.requests import extend, filler
from eke.settings import Settings

BATCH = 4
WORK = ("prefill", "decode", "batch")


@dataclass(frozen=True)
class Peer:
    name: str
    engine: Engine
    args: tuple[str, ...]

    @classmethod
    def open(cls, name, folder, args):
        """eke's own probe reads only llama.cpp's help; a fork's just has to name the flags."""
        folder = programs_in(folder)
        text = run([str(folder / SERVER), "--help"], {}, "printing its help").log()
        support = Support(
            flags=frozenset(re.findall(r"(?<![\w-])--?\w[\w-]*", text)),
            cache_types=(),
            flash_attn_takes_value=bool(re.search(r"--flash-attn \S*on\|", text)),
            log_args=(),
            features=frozenset(),
            default_threads=None,
            needs_library_path=False,
        )
        return cls(name, Engine(folder, "peer", support), tuple(shlex.split(args)))


@dataclass(frozen=True)
class Rival:
    name: str
    cache: str
    engine: Engine
    settings: Settings


@dataclass(frozen=True)
class Case:
    depth: int
    prefilled: int  # tokens really computed; the rest of the depth repeats them
    prompt: int
    steps: int  # of decode; there are a quarter as many batches
    rounds: int


def rivals(engine, peer, threads):
    found = []
    for cache in ("f16", "q8_0"):
        on = Settings(threads=threads, flash_attn="on", cache_k=cache, cache_v=cache)
        ours = replace(on, attention="eke", fa_head_split=True)
        found += [Rival("eke", cache, engine, ours), Rival("stock", cache, engine, on)]
        if cache == "f16":
            found.append(Rival("stock, -fa off", cache, engine, replace(on, flash_attn="off")))
        if peer:
            found.append(Rival(peer.name, cache, peer.engine, replace(on, extra=peer.args)))
        if cache == "f16":
            without = replace(ours, fa_head_split=False)
            found.append(Rival("eke, no head split", cache, engine, without))
    return found


def measure(model, case, contenders):
    """Tokens a second in each round, as {cache: {rival: {work: [speeds]}}}."""
    total = case.depth + case.prompt + case.steps + BATCH
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(snapshots.snapshot_folder())
        ready, tokens = [], None
        for rival in contenders:
            _say(f"{model.path.name} at depth {case.depth}: loading {rival.name}, {rival.cache}")
            settings = replace(rival.settings, context=-(-total // 256) * 256)
            server = stack.enter_context(Server(rival.engine, model, settings, snapshots=folder))
            tokens = tokens or filler(server, total + 1)
            layout = f"{rival.engine.identity}-{rival.cache}-{settings.flash_attn}"
            _reach_depth(server, case, tokens, folder, layout)
            stopwatch = Stopwatch(server, case, tokens)
            stopwatch.branch(BATCH, 2)  # warms it up
            if bool(server.kernel_report().ran) != (settings.attention == "eke"):
                raise EngineError(f"{rival.name} ran on the wrong attention kernel")
            ready.append((rival, stopwatch))

        speeds = {}
        for number in range(case.rounds):
            _say(f"round {number + 1} of {case.rounds}")
            for work in WORK:
                for rival, stopwatch in ready[:: -1 if number % 2 else 1]:
                    own = speeds.setdefault(rival.cache, {}).setdefault(rival.name, {})
                    own.setdefault(work, []).append(getattr(stopwatch, work)())
        return speeds


def _reach_depth(server, case, tokens, folder, layout):
    """Rivals with the same layout restore what the first of them, eke, prefilled."""
    if not case.depth:
        return
    if not (folder / layout).exists():
        extend(server, tokens[: case.prefilled], 0, 0, TIME_LIMIT)
        # ik_llama.cpp may never answer a slot action that comes just after a completion. That also
        # rules out snapshots.restore, which starts with one.
        time.sleep(1)
        snapshots.save(server, "shallow", TIME_LIMIT)
        deepen(folder / "shallow", folder / layout, case.prefilled, tokens[: case.depth])
    server.post("/slots/0?action=restore", {"filename": layout})


class Stopwatch:
    """Times each piece of work on a server at depth, in tokens a second."""

    def __init__(self, server, case, tokens):
        self.server, self.case, self.tokens = server, case, tokens
        self.first_tokens = itertools.cycle(sorted(set(tokens))[:2])

    def branch(self, count, steps):
        """Computes `count` tokens after the depth. The first differs from the last request's, so
        the engine drops that request and keeps the depth."""
        depth, tokens = self.case.depth, self.tokens
        prompt = [*tokens[:depth], next(self.first_tokens), *tokens[depth + 1 : depth + count]]
        return extend(self.server, prompt, depth, steps, TIME_LIMIT)

    def prefill(self):
        return self.case.prompt / self.branch(self.case.prompt, 0).prompt_seconds

    def decode(self):
        return self.case.steps / self.branch(1, self.case.steps).generate_seconds

    def batch(self):
        replies = [self.branch(BATCH, 0) for _ in range(self.case.steps // BATCH)]
        return BATCH * len(replies) / sum(reply.prompt_seconds for reply in replies)


def _say(text):
    print(text, file=sys.stderr, flush=True)
