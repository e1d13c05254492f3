"""The wider search space on real servers. Which rival is faster is for benchmarks to show."""

from dataclasses import replace
from pathlib import Path

import pytest

from eke.engine import open_engine
from eke.errors import BadInput
from eke.measure import Workload
from eke.settings import Settings
from eke.store import History
from eke.tune import Choices, tune
from tests.plan.real import rpc_servers

pytestmark = pytest.mark.small_vocabulary

TURN = Workload(128, 32, 4)
QUICK = {"quick": True, "budget": 30}
NARROW = Settings(
    kernels="stock", flash_attn="on", threads=2, ubatch=128, cache_k="f16", context=512
)


def worked(found):
    """The logs' command lines, of the trials that gave a measurement."""
    with History() as history:
        logs = {trial.log for trial in history.trials(found.run) if trial.measurement}
    return [Path(log).read_text(errors="replace").partition("\n")[0] for log in logs]


def test_faster_weights_cannot_win_past_the_limit_on_drift(wrapped, shape, machine):
    """The first file's server is held back, so that the other leads for certain."""
    first, other = shape("small-qwen-mtp", "q8_0"), shape("small-qwen-mtp", "q4_0")
    engine = open_engine(wrapped('case "$*" in *q8_0.gguf*) set -- "$@" -ub 1;; esac'))
    choices = Choices(models=[other], max_drift=0)
    found = tune(engine, first, NARROW, Workload(128, 64, 1), **QUICK, choices=choices)
    step = next(s for s in found.document()["rejected"] if other.path.name in s["change"])
    assert (step["verdict"], step["drift"]["divergence"] > 0) == ("drifts too far", True)
    assert found.best.setup.model == first
    with History() as history:
        assert history.profile(other, machine) is None


def test_the_winning_engine_is_the_profiles(build, tiny, machine, wrapped):
    broken = open_engine(wrapped('case "$*" in *" -c 512"*) exit 3;; esac'))
    rivals = Choices(engines=[broken, build("old")])
    found = tune(build("packaged"), tiny, NARROW, TURN, **QUICK, choices=rivals)
    verdicts = {step.change.label: step.verdict for step in found.outcome.steps}
    assert verdicts[f"engine {broken.path}"] == "failed"
    assert any(str(build("old").server) in line for line in worked(found))
    with History() as history:
        profile = history.profile(tiny, machine)
    assert (str(profile.engine_path / "llama-server"), profile.stale) == (found.command.argv[0], ())


def test_another_model_is_no_quantisation(packaged, twin):
    with pytest.raises(BadInput, match="is not a quantisation of"):
        tune(packaged, twin("tiny-dense"), choices=Choices(models=[twin("tiny-moe")]))


@pytest.mark.slow  # compiling the shaders takes half a minute
def test_a_vulkan_device_meets_the_cpu(packaged, tiny, monkeypatch):
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    found = tune(
        open_engine(packaged.path), tiny, NARROW, Workload(0, 8, 2), budget=120, quick=True
    )
    assert {"-dev none" in line for line in worked(found)} == {True, False}
    assert ("Vulkan0", "reported") in [(room.name, room.buffers) for room in found.baseline.memory]


@pytest.mark.native
def test_rpc_servers_and_their_split_are_tried(build, tiny):
    with rpc_servers(build("new"), 2) as servers:
        offered = Choices(rpc_servers=servers.split(","))
        found = tune(build("new"), tiny, NARROW, TURN, budget=20, choices=offered)
        assert {line.count("127.0.0.1:") for line in worked(found)} == {0, 1, 2}
        found = tune(build("new"), tiny, replace(NARROW, rpc=servers), TURN, budget=20)
    assert any(" -ts " in line for line in worked(found))
    assert "link-unknown" in [finding.id for finding in found.findings]


@pytest.mark.native
def test_mtp_a_draft_model_and_ngrams_are_tried(build, shape):
    model, draft = shape("small-qwen-mtp", "q8_0"), shape("small-qwen-mtp", "q4_0")
    turn, choices = Workload(128, 64, 24, "edit"), Choices(drafts=[draft])
    found = tune(build("new"), model, NARROW, turn, budget=30, choices=choices)
    for kind in ("draft-mtp", "draft-simple", "ngram-simple", "ngram-mod"):
        assert any(f"--spec-type {kind}" in line for line in worked(found)), kind
