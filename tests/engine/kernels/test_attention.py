"""What real engines give the kernel, and that it then agrees with stock."""

from dataclasses import replace

import pytest

from eke.engine import Server, open_engine
from eke.engine.kernels.selection import choose_attention
from eke.settings import Settings
from tests.engine import architectures
from tests.plan.real import rpc_servers

pytestmark = [pytest.mark.small_vocabulary, pytest.mark.threaded]

BASE = Settings(context=1024, threads=2, ubatch=128, flash_attn="on")
LETTERS = [67 + i * i % 26 for i in range(200)]  # as tokens of either vocabulary


def top_logits(reply):
    top = reply["completion_probabilities"][-1]["top_logprobs"]
    return {entry["id"]: entry["logprob"] for entry in top}


def logits(engine, model, settings, **options):
    """After a prefill, a batch and a decode."""
    with Server(engine, model, settings, **options) as server:
        replies = (
            server.complete(LETTERS[:n], 1, n_probs=40, temperature=0) for n in (190, 194, 195)
        )
        return [top_logits(reply.document) for reply in replies], server


def assert_agree(ours, stock, within):
    for mine, theirs in zip(ours, stock, strict=True):
        likeliest = sorted(theirs, key=theirs.get)[-5:]
        assert [mine[t] for t in likeliest] == pytest.approx(
            [theirs[t] for t in likeliest], abs=within
        )


def compare(engine, model, settings, within):
    ours, server = logits(engine, model, replace(settings, attention="eke"))
    assert_agree(ours, logits(engine, model, settings)[0], within)
    report = server.kernel_report()
    assert report.ran
    assert not report.declined
    return report


@pytest.mark.parametrize("preset", ["tiny-swa", "tiny-hybrid", "tiny-moe"])
def test_the_twins(engine, twin, preset):
    # The small mixture has a near tie between two experts, which rounding decides.
    model = twin(preset, small=preset != "tiny-moe")
    compare(engine, model, replace(BASE, slots=2), within=0.4)


@pytest.mark.parametrize(
    ("architecture", "used"),
    [("gemma2", {"soft-cap"}), ("gpt-oss", {"sinks"}), ("refact", {"alibi"}), ("deepseek2", set())],
)
def test_architectures_with_more_than_plain_attention(engine, tmp_path, architecture, used):
    model = architectures.write(tmp_path / "model.gguf", architecture)
    assert compare(engine, model, BASE, within=0.05).used - {"head-split"} == used


@pytest.mark.parametrize("types", [("q5_1", "q4_0"), ("bf16", "iq4_nl")], ids="-".join)
def test_mixed_cache_types(engine, tmp_path, types):
    model = architectures.write(tmp_path / "model.gguf", "qwen3")
    report = compare(engine, model, replace(BASE, cache_k=types[0], cache_v=types[1]), within=0.3)
    assert {path[:3] for path in report.ran} == {
        (r, *types) for r in ("prefill", "batch", "decode")
    }


@pytest.mark.parametrize("unified", [False, True], ids=["streams", "unified"])
def test_several_sequences_at_once(engine, tmp_path, unified):
    model, found = architectures.write(tmp_path / "model.gguf", "qwen3"), {}
    prompts = [LETTERS[:150], LETTERS[3:60], LETTERS[5:110]]
    for kernel in ("stock", "eke"):
        with Server(
            engine, model, replace(BASE, slots=3, kv_unified=unified, attention=kernel)
        ) as server:
            body = {"prompt": prompts, "n_predict": 3, "n_probs": 40, "temperature": 0}
            found[kernel] = [top_logits(reply) for reply in server.post("/completion", body)]
    assert_agree(found["eke"], found["stock"], within=0.05)
    # Only the new build has row lists. The others give a unified cache as one sequence.
    if_unified = {"row-list", "sequences"} if "native" in str(engine.path) else set()
    assert server.kernel_report().used - {"head-split"} == (
        if_unified if unified else {"sequences"}
    )


@pytest.mark.parametrize(
    ("variable", "asked", "used"), [("", None, True), ("0", None, False), ("0", True, True)]
)
def test_the_head_split_switch(packaged, tiny, monkeypatch, variable, asked, used):
    monkeypatch.setenv("EKE_FA_HEAD_SPLIT", variable)
    _, server = logits(packaged, tiny, replace(BASE, attention="eke", fa_head_split=asked))
    assert ("head-split" in server.kernel_report().used) == used


def test_what_the_kernel_declines_runs_on_stock(engine, declined):
    ours, server = logits(engine, declined, replace(BASE, attention="eke"))
    assert server.kernel_report().why_idle == "the kernel does not handle a head size over 1024"
    assert not server.kernel_report().ran
    assert ours == logits(engine, declined, BASE)[0]


def test_with_vulkan_the_kernel_gets_the_cpus_layers_and_only_those(packaged, tiny, monkeypatch):
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    engine = open_engine(packaged.path)
    assert [gpu.name for gpu in engine.gpus] == ["Vulkan0"], "mesa-vulkan-drivers is missing"
    # Three of the four layers' attention stays on the CPU. Large batches would visit the GPU.
    partial = replace(BASE, gpu_layers=2, extra=("--no-op-offload",))
    settings, _ = choose_attention(engine, tiny, partial)
    ours, server = logits(engine, tiny, settings, env={"EKE_COMPARE": "1"})
    graphs = (
        len(
            logits(engine, tiny, replace(settings, gpu_layers=0), env={"EKE_COMPARE": "1"})[1]
            .kernel_report()
            .compared
        )
        // 4
    )
    assert len(server.kernel_report().compared) == 3 * graphs > 0
    assert {path[0] for path in server.kernel_report().ran} == {"prefill", "batch", "decode"}
    assert_agree(ours, logits(engine, tiny, partial)[0], within=0.4)


@pytest.mark.native
def test_with_a_device_the_kernel_loads_only_for_layers_left_on_the_cpu(build, tiny):
    engine = build("new")
    with rpc_servers(engine, 1) as server:
        everything = Settings(context=512, rpc=server)
        settings, (finding,) = choose_attention(engine, tiny, everything)
        assert settings.attention == "stock"
        assert "all attention runs on the GPU" in finding.evidence
        settings, _ = choose_attention(engine, tiny, replace(everything, gpu_layers=2))
        assert logits(engine, tiny, settings)[1].kernel_report().ran
