"""Checks the CPU's power settings and temperature, and the engines' thread counts."""

from collections.abc import Iterator, Sequence

from eke.doctor.common import unchecked
from eke.engine.process.running import Running
from eke.findings import Finding
from eke.hardware import Machine
from eke.hardware.telemetry import State

_HOT = 95


def check_power(limits: Sequence[tuple[str, str]] | None, on_battery: bool) -> Iterator[Finding]:
    cost = "Prefill on the CPU follows its clock."
    if limits is None:
        yield unchecked("power-saving", "the system shows no governor or power plan")
    elif limits:
        causes, fixes = zip(*limits, strict=True)
        evidence = f"The CPU is held back: {', and '.join(causes)}."
        advice = f"Try {', and '.join(dict.fromkeys(fixes))}."
        yield Finding("power-saving", "warning", evidence, advice, cost)
    if on_battery:
        evidence = "The machine is on its battery, where most laptops lower their clocks."
        yield Finding("on-battery", "warning", evidence, "Plug it in.", cost)


def check_heat(state: State, during: str) -> Iterator[Finding]:
    """`during` says what the machine was doing."""
    heat = state.cpu_celsius
    if state.cpu_throttled or (heat or 0) >= _HOT:
        said = "throttled itself" if state.cpu_throttled else "was at its limit"
        evidence = f"The CPU {said} {during}" + (f", at {heat:.0f} °C." if heat else ".")
        advice = "Clean its fan, give it air, or lower its power limit."
        cost = "One laptop at 95 °C fell from 5 to 2 t/s."
        yield Finding("cpu-throttled", "warning", evidence, advice, cost)
    elif heat is None:
        yield unchecked("cpu-throttled", "the CPU's temperature cannot be read")


def check_threads(
    machine: Machine, running: Sequence[Running], default: int | None
) -> Iterator[Finding]:
    """`default` is the number of threads that the engine uses without -t."""
    have = f"{machine.cores} physical cores are usable here"
    cost = "Threads wait for each other at each step; beyond a container's quota, for very long."
    advice = f"Use -t {machine.cores}, or let eke tune measure it."
    if over := [engine for engine in running if (engine.threads or 0) > machine.cores]:
        evidence = f"{over[0].name} (process {over[0].pid}) has -t {over[0].threads}, but {have}."
        yield Finding("too-many-threads", "warning", evidence, advice, cost)
    elif default and default > machine.threads:
        evidence = f"This llama.cpp starts {default} threads by default, but only {have}."
        yield Finding("too-many-threads", "warning", evidence, advice, cost)
