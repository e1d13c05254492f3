"""A run that an earlier release left is found again by the hash that the release gave it."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from eke.measure import Trial, Workload
from eke.measure.cases import Case
from eke.settings import Settings
from eke.store import History
from eke.tune import Choices
from eke.tune.problem import Problem
from eke.tune.run import find_question
from eke.tune.space.candidate import Candidate
from eke.tune.space.resolve import Inventory

# Commits 43fd373 and d27c239 wrote these for the problem below.
RELEASED = Path(__file__).with_name("released-baselines.jsonl").read_text().splitlines()
ASKED = Settings(extra=("--temp", "0", "--device", "CUDA0"))
TOOL = {"type": "function", "function": {"name": "done"}}


def problem(asked, machine):
    return Problem(
        asked,
        Choices(checks=(Case(prompt="Go.", tools=[TOOL], tool_calls="done"),)),
        machine,
        Inventory([], [], [], {}, frozenset()),  # their paths would be part of the hash
        Candidate(replace(asked, context=4096, attention="stock", kernels="stock")),
        frozenset({"slots"}),
        Workload(),
        script=None,
        kernel_obstacle=None,
    )


@pytest.mark.parametrize("stored", [*map(json.loads, RELEASED)], ids=["43fd373", "d27c239"])
def test_only_the_same_arguments_resume_a_run_of_an_earlier_release(stored, machine):
    file = SimpleNamespace(identity="", path="", gpus=())
    with History() as history:
        run = history.start_run("tune", file, machine, file, Workload(), stored["question"])
        history.add_trial(run, Trial(ASKED, "failed"), {"candidate": stored["candidate"]})
        assert find_question(problem(ASKED, machine), history) == stored["question"]
        for other in (replace(ASKED, devices="CUDA1"), replace(ASKED, kernels="eke")):
            assert find_question(problem(other, machine), history) != stored["question"]
