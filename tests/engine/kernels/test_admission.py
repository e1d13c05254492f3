import re
import shutil
from dataclasses import replace

import pytest

from eke import attention
from eke.engine import admit, admit_kernels, open_engine
from eke.engine.args import kernel_switch as kernel
from eke.engine.kernels.selection import choose_attention, choose_kernels
from eke.engine.logs.server_log import ListedDevice
from eke.kernels import op_names
from eke.settings import Settings
from tests.kernels.targets import ROOT, cmake

pytestmark = pytest.mark.small_vocabulary

OPS = set(op_names()) - {"interleave"}


@pytest.fixture
def use_library(monkeypatch):
    def use(path):
        for module in (attention, kernel):
            monkeypatch.setattr(module, "library_path", lambda: path)

    return use


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """Builds the scalar library with some text of one file replaced."""
    folder = tmp_path_factory.mktemp("faulty")
    shutil.copytree(ROOT / "csrc", folder / "csrc")
    shutil.copy(ROOT / "CMakeLists.txt", folder)

    def build(file, right, wrong):
        path = folder / "csrc" / file
        text = path.read_text()
        assert right in text
        path.write_text(text.replace(right, wrong))
        try:
            return cmake(folder / "build", "cc", "-O1", source=folder, EKE_PATHS="scalar")
        finally:
            path.write_text(text)

    return build


@pytest.mark.threaded
@pytest.mark.fresh_notes
@pytest.mark.parametrize("isa", attention.instruction_sets())
def test_each_build_admits_each_kernel(engine, isa, monkeypatch):
    monkeypatch.setenv("EKE_FA_ISA", isa)
    admission = admit(engine)
    assert (admission.usable, admission.isa) == (True, isa), admission.reason
    assert int(re.search(r"(\d+) cases", admission.reason)[1]) > 9 * 9 * 3
    assert admission.logit_error > 0  # or stock would have been compared with itself
    refused = {op for op, verdict in admit_kernels(engine).items() if not verdict.usable}
    assert set(admit_kernels(engine)) == OPS
    assert refused == ({"delta_net"} if engine.lacks("qwen35moe") else set())


@pytest.mark.fresh_notes
def test_a_pass_is_remembered(packaged, home):
    first = admit_kernels(packaged)
    shutil.rmtree(home / "logs")
    assert admit_kernels(packaged) == first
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
        ("attention/call.c", ".scale = ", ".scale = 1.02f * ", "logits differ from stock's"),
        (
            "attention/call.c",
            ".scale = ",
            ".scale = (q->data ? *(volatile int *)8 : 1) * ",
            "of SIG",
        ),
        ("attention/call.c", ".scale = ", '.scale = __builtin_nanf("") * ', "its check failed"),
        ("attention/call.c", ".soft_cap = ", ".soft_cap = 1.5f * ", "f16 V, a soft cap and 1 new"),
        ("core/cache_types.c", "69,  89,", "69,  99,", "with f32 K, iq4_nl V"),
        (
            "core/cache_types.c",
            '"q5_0", 6, 22',
            '"q5_0", 6, 23',
            "cache types are numbered or sized in an unknown",
        ),
    ],
    ids=["slightly wrong", "crashing", "NaN", "one feature", "one type", "another layout"],
)
def test_a_faulty_kernel_is_not_admitted(packaged, faulty, use_library, file, right, wrong, reason):
    use_library(faulty(file, right, wrong))
    admission = admit(packaged)
    assert not admission.usable
    assert reason in admission.reason


@pytest.mark.parametrize(
    ("file", "right", "wrong", "off", "reason"),
    [
        ("recurrent/delta_net.c", "decay * root", "decay * root * 1.01f", {"delta_net"}, "by 0.01"),
        ("matmul/types/small_blocks.h", "20, 24,", "20, 25,", {"matmul", "experts"}, "with mxfp4"),
        ("matmul/router.c", "(void)thread;", "*(volatile int *)8 = thread;", {"router"}, "of SIG"),
    ],
    ids=["slightly wrong", "one level of one type", "crashing"],
)
def test_only_the_op_that_disagrees_is_switched_off(
    packaged, tiny, faulty, use_library, file, right, wrong, off, reason
):
    use_library(faulty(file, right, wrong))
    verdicts = admit_kernels(packaged)
    assert {op for op in OPS if not verdicts[op].usable} == off
    assert all(reason in verdicts[op].reason for op in off)
    if "delta_net" in off:
        settings, (finding,) = choose_kernels(packaged, tiny, Settings(kernels="eke"))
        assert set(settings.kernel_ops) == OPS - off - {"attention"}
        assert "eke's delta_net op is off" in finding.evidence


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
    for asked, used in (None, "stock"), ("eke", "eke"):
        chosen, _ = choose_kernels(packaged, tiny, Settings(kernels=asked))
        assert (chosen.attention, chosen.kernels) == (used, used)
    assert choose_attention(packaged, tiny, Settings(attention="eke"))[0].attention == "eke"


@pytest.mark.parametrize(
    ("layers", "extra", "expected"),
    [(5, (), "stock"), (4, (), "eke"), (99, ("-nkvo",), "eke"), (99, ("-dev", "none"), "eke")],
)
def test_with_a_gpu_the_kernel_needs_attention_on_the_cpu(packaged, tiny, layers, extra, expected):
    with_card = replace(packaged, gpus=(ListedDevice("CUDA0", "GTX 970", 4 << 30),))
    settings, _ = choose_attention(with_card, tiny, Settings(gpu_layers=layers, extra=extra))
    assert settings.attention == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (Settings(gpu_layers=99), "stock"),
        (Settings(gpu_layers=4), "eke"),
        (Settings(gpu_layers=99, n_cpu_moe=2), "eke"),
        (Settings(gpu_layers=99, extra=("-ot", "exps=CPU")), "eke"),
    ],
)
def test_with_a_gpu_the_other_kernels_need_weights_in_ram(packaged, twin, settings, expected):
    with_card = replace(packaged, gpus=(ListedDevice("CUDA0", "GTX 1060", 6 << 30),))
    assert choose_kernels(with_card, twin("tiny-moe"), settings)[0].kernels == expected
