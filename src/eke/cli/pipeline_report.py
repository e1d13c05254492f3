"""Prints a pipeline's plan as text."""

from typing import TYPE_CHECKING

from eke.cli.display import aligned
from eke.hardware.sizes import GIB

if TYPE_CHECKING:
    from eke.plan.pipeline.stages import PipelinePlan


def pipeline(made: "PipelinePlan") -> str:
    def gib(size: int) -> str:
        return f"{size / GIB:.1f}"

    files = [["file", "role", "GiB", "stored as"]]
    files += [[c.name, c.role, gib(c.size), ", ".join([*c.kinds][:3])] for c in made.components]
    stages = [["stage", "needs", "on the card", "streamed", "offloaded", "RAM holds it", ""]]
    for s in made.stages:
        sizes = s.weights_bytes, s.resident_bytes, s.streamed_bytes, s.offloaded_bytes
        names = ", ".join(s.files) + f"; without {', '.join(s.offloaded)}" * bool(
            s.offloaded and made.card
        )
        stages.append([s.name, *map(gib, sizes), "yes" if s.ram_holds_rest else "no", names])
    card = (
        f"the {made.card} has {gib(made.card_bytes)} GiB free for them"
        if made.card
        else "there is no card"
    )
    verdict = "can run" if made.fits else "do not fit"
    head = f"{gib(made.weights_bytes)} GiB of weights {verdict}: {card}, "
    head += f"and RAM has {gib(made.ram_bytes)}."
    notes = "\n".join(f"{finding.severity}: {finding}" for finding in made.findings)
    tables = (
        aligned(files, left=[0, 1, 3]),
        "Estimated GiB of weights:\n" + aligned(stages, left=[0, 6]),
    )
    return "\n\n".join([head, *tables, notes])
