"""Places a pipeline's weights stage by stage. Only one stage runs at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from eke.findings import Finding
from eke.hardware.abilities import abilities
from eke.hardware.sizes import show_size
from eke.plan.devices.device import Device, Rig
from eke.plan.pipeline.components import Component

_STAGES = {
    "text encoder": "encode text",
    "image encoder": "encode image",
    "diffusion model": "denoise",
    "VAE": "decode",
    "unknown": "other",
}
_FORMATS = {
    "bf16": "ComfyUI then computes in fp16 where the model allows it, and else in fp32, which is "
    "far slower and can double these weights. eke doctor --log shows which.",
    "fp16": "Such weights are converted to fp32 for each step.",
    "fp8": "Such weights are converted for each step, so they save memory and no time.",
    "fp4": "Such weights are converted for each step, if they load at all.",
}
_MINOR = 0.05  # of a component


@dataclass(frozen=True)
class Stage:
    name: str
    files: tuple[str, ...]
    weights_bytes: int  # that it works with
    resident_bytes: int  # of those, on the card
    streamed_bytes: int  # the rest of them, copied from RAM for each step
    offloaded: tuple[str, ...]  # the other stages' files that cannot stay whole beside it
    offloaded_bytes: int
    ram_holds_rest: bool


@dataclass(frozen=True)
class PipelinePlan:
    fits: bool  # whether the card and RAM together hold every weight
    card: str | None
    card_bytes: int  # for weights, after the driver, other programs and the margin
    ram_bytes: int
    weights_bytes: int
    components: tuple[Component, ...]
    stages: tuple[Stage, ...]
    lacks: tuple[str, ...]  # number formats of these weights
    findings: tuple[Finding, ...]

    def document(self) -> dict[str, Any]:
        return {"version": 1, "activations_counted": False, **asdict(self)}


def plan_pipeline(components: Sequence[Component], rig: Rig) -> PipelinePlan:
    """Plans for the card with the most room, since ComfyUI uses only one."""
    card = max(rig.gpus, key=_room, default=None)
    room, ram, total = _room(card) if card else 0, _room(rig.ram), sum(c.size for c in components)
    room = 0 if card and card.shares_ram else room
    stages = tuple(_stage(name, own, components, room, ram) for name, own in _order(components))
    lacks = _lacked(components, card)
    findings = [*rig.findings, *_about(stages, components, total - room - ram, room)]
    for kind, names in lacks.items():
        evidence = f"The card has no fast {kind}, the format of {', '.join(names)}."
        severity: Any = "warning" if kind == "bf16" else "info"
        findings.append(Finding("dtype-lacking", severity, evidence, _FORMATS[kind]))
    if card and not card.compute:
        evidence = "eke does not know which number formats this card computes in."
        findings.append(Finding("dtype-lacking-unchecked", "info", evidence, ""))
    evidence = "Activations are not counted. They grow with resolution and frames, and in video "
    evidence += "can take more than the weights."
    findings.append(Finding("activations-not-counted", "info", evidence, "--margin leaves room."))
    name = card.description or card.name if card else None
    sizes = room, ram, total
    return PipelinePlan(
        total <= room + ram, name, *sizes, (*components,), stages, (*lacks,), (*findings,)
    )


def _room(device: Device) -> int:
    return max(0, device.total - device.driver - device.others - device.margin)


def _order(components: Sequence[Component]) -> Iterator[tuple[str, list[Component]]]:
    adapters = [c for c in components if c.role == "adapter"]
    for role, name in _STAGES.items():
        own = [c for c in components if c.role == role]
        for number, component in enumerate(own, 1):
            beside = adapters if role == "diffusion model" else []
            yield name + f" {number}" * (len(own) > 1), [component, *beside]
        if role == "diffusion model" and adapters and not own:
            yield name, adapters


def _stage(
    name: str, own: list[Component], components: Sequence[Component], room: int, ram: int
) -> Stage:
    need = sum(component.size for component in own)
    spare, gone = max(0, room - need), []
    for other in sorted(components, key=lambda component: -component.size):
        if any(other is mine for mine in own):
            continue
        if other.size <= spare:
            spare -= other.size
        else:
            gone.append(other)
    streamed, away = max(0, need - room), sum(component.size for component in gone)
    files, offloaded = (tuple(_label(c, components) for c in each) for each in (own, gone))
    return Stage(
        name, files, need, need - streamed, streamed, offloaded, away, streamed + away <= ram
    )


def _label(component: Component, components: Sequence[Component]) -> str:
    shared = sum(other.name == component.name for other in components) > 1
    return component.name + f" ({component.role})" * shared


def _lacked(components: Sequence[Component], card: Device | None) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    if card and card.compute:
        can = abilities(card.description or card.name, card.compute)
        for component in components:
            for kind, size in component.kinds.items():
                if kind in _FORMATS and size >= _MINOR * component.size and not can.has(kind):
                    found.setdefault(kind, []).append(_label(component, components))
    return found


def _about(
    stages: Sequence[Stage], components: Sequence[Component], short: int, room: int
) -> Iterator[Finding]:
    if short > 0:
        evidence = f"The card and RAM together are {show_size(short)} short of these weights."
        advice = "Use fp8 or GGUF versions, or add RAM; otherwise each run swaps, or is killed."
        yield Finding("pipeline-too-large", "error", evidence, advice)
    elif tight := [stage.name for stage in stages if not stage.ram_holds_rest]:
        evidence = f"RAM cannot hold all that leaves the card whole for: {', '.join(tight)}."
        yield Finding("ram-tight", "warning", evidence, "Some may be read from disk in each run.")
    for stage in stages if room else ():
        if stage.streamed_bytes:
            evidence = f"For {stage.name}, {show_size(stage.streamed_bytes)} do not fit the card."
            advice = "They are copied from RAM each time they are used."
            yield Finding("partial-load", "warning", evidence, advice)
    if unknown := [component.name for component in components if component.role == "unknown"]:
        evidence = f"eke cannot tell what {', '.join(unknown)} is for."
        yield Finding("unknown-role", "info", evidence, "It is counted as a stage of its own.")
