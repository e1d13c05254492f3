"""eke's kernel against stock attention, end to end through llama-server, as a Markdown table.

Every round times one turn of each rival, in an order that reverses from round to round. Ratios are
taken within a round. Run nothing else meanwhile.
"""

import argparse
import contextlib
import math
import sys

from eke.engine import admit, open_engine
from eke.engine.snapshots import snapshot_folder
from eke.measure import Measurement, Workload
from eke.measure.stats import estimate, typical
from eke.measure.turns import TurnTimer
from eke.model import open_model
from eke.settings import Settings

# name: attention, flash attention, cache type
RIVALS = {
    "eke, f16": ("eke", "on", "f16"),
    "stock, f16": ("stock", "on", "f16"),
    "stock, f16, `-fa off`": ("stock", "off", "f16"),
    "eke, q8_0": ("eke", "on", "q8_0"),
    "stock, q8_0": ("stock", "on", "q8_0"),
}


def ratio(ours: list[Measurement], theirs: list[Measurement], time: str) -> str:
    found = estimate(getattr(b, time) / getattr(a, time) for a, b in zip(ours, theirs, strict=True))
    spread = " ({:.2f}–{:.2f})".format(*found.interval) if found.interval else ""
    return f"{found.value:.2f}×{spread}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--engine")
    parser.add_argument("--depth", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cache", nargs="+", default=["f16", "q8_0"], choices=["f16", "q8_0"])
    options = parser.parse_args()
    engine, model = open_engine(options.engine), open_model(options.model)
    if not (admission := admit(engine)).usable:
        sys.exit(admission.reason)

    workload = Workload(options.depth)
    taken = {name: [] for name, (*_, cache) in RIVALS.items() if cache in options.cache}
    with (
        snapshot_folder() as folder,
        contextlib.closing(TurnTimer(engine, model, workload, folder, math.inf)) as timer,
    ):
        for number in range(options.rounds):
            for name in reversed(taken) if number % 2 else taken:
                attention, flash, cache = RIVALS[name]
                types = {"cache_k": cache, "cache_v": cache}
                trial = timer.trial(
                    Settings(context=workload.cells, attention=attention, flash_attn=flash, **types)
                )
                if not trial.measurement:
                    sys.exit(f"{name}: {trial.detail}")
                taken[name].append(trial.measurement)
                print(f"round {number + 1}, {name}: {trial.turn_seconds:.2f} s", file=sys.stderr)

    print("| rival | prefill t/s | decode t/s | prefill gain | decode gain | turn gain |")
    print("|---|---:|---:|---:|---:|---:|")
    for name, theirs in taken.items():
        ours, mean = taken[f"eke, {RIVALS[name][2]}"], typical(theirs)
        times = ("t_pp", "t_tg", "turn_seconds")
        gains = ["" if ours is theirs else ratio(ours, theirs, time) for time in times]
        print(f"| {name} | {mean.speed_pp:.0f} | {mean.speed_tg:.1f} | {' | '.join(gains)} |")


if __name__ == "__main__":
    main()
