import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest

from eke import attention
from eke.engine import Server, admit, kernel, open_engine
from eke.engine.choice import choose_attention
from eke.engine.logs import Device
from eke.engine.probe import free_port
from eke.engine.process import Process
from eke.settings import Settings

SOURCE = Path(__file__).parents[2] / "csrc"


@pytest.fixture
def use_library(monkeypatch):
    def use(path):
        for module in (attention, kernel):
            monkeypatch.setattr(module, "library_path", lambda: path)

    return use


@pytest.mark.parametrize("isa", attention.instruction_sets())
def test_each_build_admits_each_kernel(engine, isa, monkeypatch):
    monkeypatch.setenv("EKE_FA_ISA", isa)
    admission = admit(engine)
    assert (admission.usable, admission.isa) == (True, isa), admission.reason
    assert admission.logit_error > 0  # or stock would have been compared with itself


def test_a_pass_is_remembered(packaged, home):
    first = admit(packaged)
    shutil.rmtree(home / "logs")
    assert admit(packaged) == first
    assert not (home / "logs").exists()


def test_an_unknown_interface_is_refused(build):
    admission = admit(build("ancient"))
    assert not admission.usable
    assert "API version is unknown" in admission.reason


def test_an_engine_that_ignores_the_kernel_is_not_admitted(wrapped):
    admission = admit(open_engine(wrapped("unset GGML_BACKEND_PATH")))
    assert (admission.usable, admission.reason) == (False, "the engine gave the kernel no work")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("1.02f * ", "logits differ from stock's"),
        ("(node->data ? __builtin_trap() : (void)0, 1) * ", "died of SIG"),
        ('__builtin_nanf("") * ', "its check failed"),
    ],
    ids=["slightly wrong", "crashing", "NaN"],
)
def test_a_faulty_kernel_is_not_admitted(packaged, tmp_path, use_library, fault, reason):
    assert admit(packaged).usable
    source = shutil.copytree(SOURCE, tmp_path / "csrc")
    node = source / "ggml" / "node.c"
    node.write_text(node.read_text().replace(".scale = ", f".scale = {fault}"))
    compile_ = "cc -O1 -shared -fPIC *.c ggml/*.c -o faulty.so -lm -ldl"
    subprocess.run(compile_, shell=True, cwd=source, check=True)
    use_library(source / "faulty.so")
    admission = admit(packaged)
    assert not admission.usable
    assert reason in admission.reason


def test_without_the_kernel_stock_is_used_and_the_reason_given(packaged, tiny, use_library):
    use_library(None)
    settings, (finding,) = choose_attention(packaged, tiny, Settings(attention="eke"))
    assert (settings.attention, finding.severity) == ("stock", "warning")
    assert "the kernel is absent" in finding.evidence


def test_the_scalar_kernel_runs_only_when_asked_for(packaged, tiny, monkeypatch):
    monkeypatch.setenv("EKE_FA_ISA", "scalar")
    assert choose_attention(packaged, tiny, Settings())[0].attention == "stock"
    assert choose_attention(packaged, tiny, Settings(attention="eke"))[0].attention == "eke"


@pytest.mark.parametrize(
    ("layers", "extra", "expected"),
    [(5, (), "stock"), (4, (), "eke"), (99, ("-nkvo",), "eke"), (99, ("-dev", "none"), "eke")],
)
def test_with_a_gpu_the_kernel_needs_attention_on_the_cpu(packaged, tiny, layers, extra, expected):
    with_card = replace(packaged, gpus=(Device("CUDA0", "GTX 970", 4 << 30),))
    settings, _ = choose_attention(with_card, tiny, Settings(gpu_layers=layers, extra=extra))
    assert settings.attention == expected


def first_logits(engine, model, settings):
    with Server(engine, model, settings) as server:
        reply = server.complete(range(100, 400), 1, n_probs=40, temperature=0).document
        top = reply["completion_probabilities"][0]["top_logprobs"]
        return {entry["id"]: entry["logprob"] for entry in top}, server.kernel_report()


@pytest.mark.parametrize("preset", ["tiny-swa", "tiny-hybrid", "tiny-moe"])
def test_other_architectures_agree_with_stock(engine, twin, preset):
    settings = Settings(context=1024, slots=2, ubatch=128, flash_attn="on")
    stock, _ = first_logits(engine, twin(preset), settings)
    ours, report = first_logits(engine, twin(preset), replace(settings, attention="eke"))
    assert report.ran
    assert not report.declined
    likeliest = sorted(stock, key=stock.get)[-5:]
    assert [ours[t] for t in likeliest] == pytest.approx([stock[t] for t in likeliest], abs=0.4)


def test_what_the_kernel_declines_runs_on_stock(engine, tiny):
    settings = Settings(context=512, cache_k="q4_0", flash_attn="on")
    ours, report = first_logits(engine, tiny, replace(settings, attention="eke"))
    assert report.why_idle == "the kernel does not handle a cache type other than f16 and q8_0"
    assert not report.ran
    assert ours == first_logits(engine, tiny, settings)[0]


@pytest.mark.native
def test_with_a_device_the_kernel_loads_only_for_layers_left_on_the_cpu(build, tiny):
    engine, port = build("new"), free_port()
    argv = [str(engine.path / "ggml-rpc-server"), "-H", "127.0.0.1", "-p", str(port)]
    with Process(argv, {}):
        time.sleep(1)
        everything = Settings(context=512, rpc=f"127.0.0.1:{port}")
        settings, (finding,) = choose_attention(engine, tiny, everything)
        assert settings.attention == "stock"
        assert "all attention runs on the GPU" in finding.evidence
        settings, _ = choose_attention(engine, tiny, replace(everything, gpu_layers=2))
        assert first_logits(engine, tiny, settings)[1].ran
