"""What to serve with: the tuned profile, else the plan, under the user's own flags."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from eke.engine import Engine, list_engines, open_engine
from eke.engine.choice import choose_attention
from eke.engine.flags import check_supported
from eke.engine.passed import absorb
from eke.errors import BadInput, EkeError
from eke.findings import Finding
from eke.hardware import Machine, detect_machine
from eke.model import Model
from eke.plan import plan, survey
from eke.progress import QUIET, Progress
from eke.settings import Settings
from eke.store import History, Profile

PLACEMENT = ("gpu_layers", "n_cpu_moe", "moe_cache_mib", "tensor_split")
_FREE_OF_MEMORY = {"threads", "threads_batch", "attention", "fa_head_split", "hexagon_head_split"}


@dataclass(frozen=True)
class Choice:
    engine: Engine
    model: Model
    settings: Settings
    asked: Settings  # by the user
    source: str
    findings: tuple[Finding, ...] = ()


def choose(
    model: Model,
    settings: Settings | None = None,
    engine: Engine | Path | None = None,
    *,
    tuned: bool = True,
    progress: Progress = QUIET,
) -> Choice:
    """Without `engine`, it is the profile's own, else the default one."""
    asked, machine, findings = absorb(settings or Settings()), detect_machine(), list[Finding]()
    if "--api-key-file" in asked.extra or any(word.startswith("--ssl-") for word in asked.extra):
        raise BadInput(
            "Clients talk to eke, not to the engine. Use --api-key, and a proxy for TLS."
        )
    opened = open_engine(engine, machine, progress) if isinstance(engine, Path) else engine
    profile = _profile(model, machine, opened, findings) if tuned else None
    opened = opened or open_engine(profile.engine_path if profile else None, machine, progress)
    check_supported(opened, asked)
    given = {f.name for f in fields(asked) if getattr(asked, f.name) != getattr(Settings(), f.name)}

    chosen, source = asked, "eke plan's settings"
    if profile:
        changes = {name: getattr(asked, name) for name in given}
        try:
            changes["extra"] = (*profile.settings.extra, *asked.extra)
            chosen, source = (
                replace(profile.settings, **changes),
                f"the profile of run {profile.run}",
            )
        except BadInput:
            evidence = f"Your flags contradict the profile of run {profile.run}, so it is not used."
            findings.append(Finding("profile-unused", "info", evidence, ""))
            profile = None
    if not profile or given - _FREE_OF_MEMORY:
        if profile and "slots" in given and "context" not in given:
            chosen = replace(chosen, context=(chosen.context or 0) * chosen.streams or None)
        # The profile's placement was for its own use of memory.
        chosen = replace(chosen, **{name: getattr(asked, name) for name in PLACEMENT})
        made = plan(model, chosen, survey(opened, chosen, machine=machine))
        chosen = made.settings
        findings += [finding for finding in made.findings if finding.severity != "info"]
        if not made.fits:
            evidence = "By eke's estimate this does not fit with a margin."
            findings.append(Finding("no-margin", "warning", evidence, "eke plan shows ways out."))
    if chosen.attention != "stock":
        chosen, about = choose_attention(opened, model, chosen, progress)
        findings += about
    weak, default = opened.findings(machine), next(iter(list_engines()), opened.path)
    if profile and engine is None and default != opened.path:
        advice = f"It is the profile's. To move to {default}, run eke tune again."
        weak = [replace(finding, advice=advice) for finding in weak]
    return Choice(opened, model, chosen, asked, source, (*findings, *weak))


def _profile(
    model: Model, machine: Machine, engine: Engine | None, findings: list[Finding]
) -> Profile | None:
    try:
        with History() as history:
            profile = history.profile(model, machine, engine)
            if profile and _left_kernel_open(history.run(profile.run).result or {}, profile):
                profile = replace(profile, settings=replace(profile.settings, attention=None))
    except EkeError as error:
        findings.append(Finding("profile-unused", "warning", str(error), ""))
        return None
    if profile and profile.stale:
        evidence = (
            f"The profile of run {profile.run} is not used: the {' and '.join(profile.stale)} "
            "changed."
        )
        findings.append(Finding("stale-profile", "warning", evidence, "Tune again."))
        return None
    return profile


def _left_kernel_open(result: Mapping[str, Any], profile: Profile) -> bool:
    """A run that had no time to judge eke's kernel is no reason to serve without it."""
    late = (step for step in result.get("rejected", ()) if step["verdict"] == "out of time")
    stock = profile.settings.attention == "stock" and profile.settings.flash_attn != "off"
    return stock and any(step.get("settings", {}).get("attention") == "eke" for step in late)
