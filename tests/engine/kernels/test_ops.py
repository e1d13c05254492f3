"""eke's ops inside real engines: what they get, and that they agree with the engine's own."""

import re
from dataclasses import replace

import psutil
import pytest

from eke.engine import Server, open_engine
from eke.model import read_model
from eke.model.delta_net import DeltaNetPreset
from eke.model.presets import Preset
from eke.model.probes import write_probe
from eke.model.twin import write_random
from eke.model.types import KERNEL_TYPES
from eke.model.vocabulary import byte_vocabulary
from eke.plan import plan, survey
from tests.engine import architectures
from tests.engine.kernels.test_attention import BASE, LETTERS, assert_agree, logits

pytestmark = [pytest.mark.small_vocabulary, pytest.mark.threaded]

OURS = replace(BASE, kernels="eke")
COMPARE = {"EKE_COMPARE": "1"}


@pytest.fixture
def probe(tmp_path):
    def write(engine):
        write_probe(
            path := tmp_path / "p.gguf", "lfm2moe" if engine.lacks("qwen35") else "qwen35moe"
        )
        return read_model(path)

    return write


def assert_all_agreed(report, *ops):
    assert [call for call in report.compared if not call.agreed] == []
    assert {call.op for call in report.compared} >= set(ops)


@pytest.mark.parametrize(("threads", "copies"), [(1, 0), (5, 64)])
def test_every_type_agrees_with_stock_for_several_sequences(engine, probe, threads, copies):
    settings = replace(OURS, slots=3, threads=threads, weight_copy_mib=copies)
    with Server(engine, probe(engine), settings, env=COMPARE) as server:
        server.post("/completion", {"prompt": [LETTERS[:20], LETTERS[3:9], [70]], "n_predict": 3})
    report = server.kernel_report()
    assert_all_agreed(report, "convolution", "expert_sum", "router")
    for op in ("matmul", "experts"):
        assert {kind for ran, kind, _ in report.ops if ran == op} == set(KERNEL_TYPES)
    assert "REPACK model buffer" not in server.process.log()
    manners = {(op, manner) for op, _, manner in report.ops}
    assert {("experts", "fused"), ("expert_sum", "fused")} <= manners
    copied = {kind for _, kind, manner in report.ops if "copied" in manner}
    assert copied == {kind for kind in KERNEL_TYPES if copies and kind[:3] not in ("iq2", "iq3")}


def test_the_ops_alone_give_stocks_logits(engine, tmp_path):
    """Here their results go on, in memory that the engine has planned for its own nodes. The model
    is F32, because quantised layers round small differences up into large ones."""
    sizes = {"layers": 4, "width": 256, "experts": 4, "quantised": False}
    hybrid = DeltaNetPreset("qwen35moe", **sizes, state_size=32, key_heads=2, value_heads=4)
    if engine.lacks("qwen35"):
        hybrid = Preset("lfm2moe", **sizes, tied=True, convolution_layers=(0, 2))
    write_random(tmp_path / "m.gguf", "hybrid", hybrid, byte_vocabulary())
    model = read_model(tmp_path / "m.gguf")
    ours, server = logits(engine, model, replace(OURS, attention="stock"))
    assert_agree(ours, logits(engine, model, BASE)[0], within=0.02)
    in_place = ("delta_net", "f32", "fused,in-place") in server.kernel_report().ops
    assert in_place == (model.architecture == "qwen35moe")


def test_a_quantised_mixture_gives_stocks_logits(engine, twin):
    ours, server = logits(engine, twin("tiny-moe", small=False), OURS)
    assert_agree(ours, logits(engine, twin("tiny-moe", small=False), BASE)[0], within=0.4)
    assert ("experts", "q8_0", "fused") in server.kernel_report().ops


@pytest.mark.parametrize("architecture", ["gemma2", "gpt-oss", "deepseek2"])
def test_other_architectures(engine, tmp_path, architecture):
    model = architectures.write(tmp_path / "model.gguf", architecture)
    ours, server = logits(engine, model, OURS)
    assert_agree(ours, logits(engine, model, BASE)[0], within=0.05)
    assert {op for op, *_ in server.kernel_report().ops} >= {"router", "rms_norm"}


@pytest.mark.parametrize(
    "engine", ["packaged", pytest.param("new", marks=pytest.mark.native)], indirect=True
)
def test_a_draft_context_runs_beside_its_target(engine, shape):
    """MTP also makes the delta net keep a state for each token that may be rolled back."""
    drafting = replace(OURS, extra=("--spec-type", "draft-mtp", "--spec-draft-n-max", "3"))
    with Server(engine, shape("small-qwen-mtp"), drafting, env=COMPARE) as server:
        reply = server.complete(LETTERS[:30], 12, temperature=0)
    assert reply.document["timings"]["draft_n"] > 0
    assert_all_agreed(
        server.kernel_report(), "matmul", *["delta_net"] * engine.support.capabilities.lean
    )
    assert server.process.log().count("eke-kernels: ran rms_norm f32 fused") == 2


def test_plan_counts_the_copies_that_are_made(packaged, tmp_path):
    mixture = Preset("qwen3moe", layers=8, width=1024, heads=16, kv_heads=16, experts=4)
    write_random(tmp_path / "m.gguf", "mixture", mixture, byte_vocabulary())
    model, resident = read_model(tmp_path / "m.gguf"), {}
    asked = replace(OURS, attention="eke")
    made = plan(model, asked, survey(packaged, asked))
    for limit in 0, made.settings.weight_copy_mib:
        with Server(packaged, model, replace(made.settings, weight_copy_mib=limit)) as server:
            server.complete(LETTERS[:8], 2)
            memory = psutil.Process(server.process.pid).memory_info()
            resident[bool(limit)] = memory.rss - memory.shared
    assert made.usages[-1].copies > 32 << 20
    assert resident[True] - resident[False] == pytest.approx(made.usages[-1].copies, rel=0.1)
    assert not plan(model, BASE, survey(packaged, BASE)).usages[-1].copies


@pytest.mark.slow  # software Vulkan takes minutes over the experts' shaders
def test_with_vulkan_the_gpu_keeps_all_that_stock_gives_it(packaged, twin, monkeypatch):
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    engine, model = open_engine(packaged.path), twin("tiny-moe", small=False)
    assert [gpu.name for gpu in engine.gpus] == ["Vulkan0"], "mesa-vulkan-drivers is missing"
    verbose = replace(engine, support=replace(engine.support, log_args=("-v",)))
    found = {}
    for kernels in ("eke", "stock"):
        settings = replace(BASE, gpu_layers=99, n_cpu_moe=4, kernels=kernels, attention="stock")
        scores, server = logits(verbose, model, settings, env={"GGML_SCHED_DEBUG": "2"})
        placed = re.findall(
            r"node #\s*\d+ \( *(\w+)\): +(\S+) \(([^)]*)\) \[ *(\w+)", server.process.log()
        )
        found[kernels] = scores, placed, server.kernel_report()
    (ours, placed, report), (stocks, stock_placed, _) = found.values()
    assert placed == stock_placed
    # Large batches of experts go to the GPU, and small ones stay with eke's kernel.
    assert {device for node, *_, device in placed if node == "MUL_MAT_ID"} == {"Vulka", "CPU"}
    assert {op for op, *_ in report.ops} & {"matmul", "experts", "router"} == {"experts"}
    assert_agree(ours, stocks, within=0.4)
