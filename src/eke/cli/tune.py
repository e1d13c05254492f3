from typing import TYPE_CHECKING, Annotated

import typer

from eke.cli.display import LiveProgress, aligned, print_json, span
from eke.cli.options import EngineOption, JsonOption, ModelArgument, with_settings
from eke.settings import Settings

if TYPE_CHECKING:
    from eke.measure import Measurement
    from eke.measure.stats import Estimate
    from eke.tune import Tuning
    from eke.tune.search import Step


@with_settings
def tune(
    settings: Settings,
    model: ModelArgument = None,
    depth: Annotated[int, typer.Option(help="Tokens already in the cache.")] = 4096,
    prompt: Annotated[int, typer.Option("-p", "--n-prompt", help="New tokens in a turn.")] = 512,
    generate: Annotated[
        int, typer.Option("-n", "--n-predict", help="Tokens generated in a turn.")
    ] = 128,
    budget: Annotated[float, typer.Option(help="Seconds to search for, at most.")] = 900,
    engine: EngineOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find the settings with the fastest turn, and print the llama-server command.

    Settings that you give stay fixed. Words after -- go to the engine.
    """
    from eke.engine import open_engine
    from eke.hardware import detect_machine
    from eke.measure import Workload
    from eke.model import open_model
    from eke.tune import tune as search

    workload = Workload(depth, prompt, generate)
    with LiveProgress() as progress:
        opened, machine = open_model(model, progress), detect_machine()
        found = open_engine(engine, machine, progress)
        result = search(
            found, opened, settings, workload, budget=budget, machine=machine, progress=progress
        )
    if as_json:
        print_json(result.document())
        return
    print(f"\n{opened.path.name}: {prompt} new tokens and {generate} generated at depth {depth}")
    print(f"Measured here in {result.seconds:.0f} s. A gain is against the row above, in pairs.\n")
    _print_ladder(result)
    for finding in result.findings:
        print(f"{finding.severity}: {finding}")
    print(f"\nSaved as this model's profile. To serve it:\n\n{result.command.shell()}")


def _print_ladder(result: "Tuning") -> None:
    outcome = result.outcome
    rows = [
        ["change", "prefill t/s", "decode t/s", "turn s", "gain", "95% interval"],
        _row("baseline", outcome.baseline, None),
        *(_row(s.change.label, s.measurement, s.gain) for s in outcome.steps if s.accepted),
    ]
    if outcome.gain:
        rows.append(_row("winner against baseline", outcome.best, outcome.gain))
    print(aligned(rows, left=[0]), end="\n\n")
    if len(rows) == 2:
        print("No change was shown to beat the baseline.\n")
    if rejected := [[f"  {s.change.label}", _why(s)] for s in outcome.steps if not s.accepted]:
        print("Not taken:", aligned(rejected, left=[0, 1]), sep="\n", end="\n\n")


def _row(label: str, taken: "Measurement | None", gain: "Estimate | None") -> list[str]:
    assert taken
    figures = [f"{taken.speed_pp:.1f}", f"{taken.speed_tg:.1f}", f"{taken.turn_seconds:.2f}"]
    return [label, *figures, *(_gain(gain) if gain else ["", ""])]


def _gain(gain: "Estimate") -> list[str]:
    return [f"{gain.value:.2f}×", span(gain.interval) or "one pair"]


def _why(step: "Step") -> str:
    gain = "{} ({})".format(*_gain(step.gain)) if step.gain else ""
    return ": ".join(filter(None, [step.verdict, step.detail or gain]))
