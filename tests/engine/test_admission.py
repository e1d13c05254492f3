import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from eke import attention
from eke.engine import admit, kernel, open_engine
from eke.engine.choice import choose_attention
from eke.engine.logs import Device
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
    assert int(re.search(r"(\d+) cases", admission.reason)[1]) > 9 * 9 * 3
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
    ("file", "right", "wrong", "reason"),
    [
        ("ggml/node.c", ".scale = ", ".scale = 1.02f * ", "logits differ from stock's"),
        ("ggml/node.c", ".scale = ", ".scale = (node->data ? *(volatile int *)8 : 1) * ", "of SIG"),
        ("ggml/node.c", ".scale = ", '.scale = __builtin_nanf("") * ', "its check failed"),
        ("ggml/node.c", ".soft_cap = ", ".soft_cap = 1.5f * ", "f16 V, a soft cap and 1 new"),
        ("types.c", "69,  89,", "69,  99,", "with f32 K, iq4_nl V"),
        ("types.c", '"q5_0", 22', '"q5_0", 23', "cache types are numbered or sized in an unknown"),
    ],
    ids=["slightly wrong", "crashing", "NaN", "one feature", "one type", "another layout"],
)
def test_a_faulty_kernel_is_not_admitted(
    packaged, tmp_path, use_library, file, right, wrong, reason
):
    source = shutil.copytree(SOURCE, tmp_path / "csrc")
    (source / file).write_text((source / file).read_text().replace(right, wrong))
    compile_ = "cc -O1 -shared -fPIC *.c ggml/*.c isa/choose.c -o faulty.so -lm -ldl"
    subprocess.run(compile_, shell=True, cwd=source, check=True)
    use_library(source / "faulty.so")
    admission = admit(packaged)
    assert not admission.usable
    assert reason in admission.reason


def test_a_pass_does_not_outlive_a_change_to_the_kernel_or_the_engine(
    wrapped, tmp_path, use_library
):
    engine = open_engine(wrapped(""))
    assert admit(engine).usable
    real = attention.library_path()
    (tmp_path / "other.so").write_text("not a library")
    use_library(tmp_path / "other.so")
    assert not admit(engine).usable
    use_library(real)
    assert not admit(open_engine(wrapped("unset GGML_BACKEND_PATH"))).usable


def test_an_engine_that_skips_the_comparison_of_paths_is_not_admitted(wrapped):
    admission = admit(open_engine(wrapped("unset EKE_FA_CHECK")))
    assert not admission.usable
    assert "was not compared" in admission.reason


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
