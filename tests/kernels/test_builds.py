import functools
import re
from pathlib import Path

import pytest

from eke.attention import instruction_sets
from tests.attention.problems import Problem, assert_close
from tests.kernels import targets


def test_the_best_path_that_this_cpu_has_comes_first():
    has = set(re.search(r"^flags.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[0].split())
    needs = {
        "avx512-vnni": {"avx512bw", "avx512_vnni"},
        "avx512": {"avx512bw"},
        "avx-vnni": {"avx_vnni"},
        "avx2": {"avx2", "fma"},
        "avx": {"avx", "f16c"},
        "sse4": {"sse4_1"},
    }
    assert instruction_sets() == [*(isa for isa in needs if needs[isa] <= has), "scalar"]


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("cpu", "paths"),
    [
        ("Opteron_G1", ["scalar"]),  # the first x86-64
        ("Nehalem", ["sse4", "scalar"]),
        ("IvyBridge", ["avx", "sse4", "scalar"]),
        ("cortex-a53", ["neon", "scalar"]),
        ("cortex-a76", ["neon-dot", "neon", "scalar"]),
    ],
)
def test_the_library_loads_and_chooses_on_other_cpus(cpu, paths):
    problem = Problem.make(tokens=3)
    with targets.replaying(cpu) as kernel:
        assert kernel.instruction_sets == paths
        assert_close(problem.on(functools.partial(kernel, isa=paths[0])), problem.expected())


@pytest.mark.toolchain
def test_it_cross_compiles_for_windows():
    library = targets.built(targets.windows)
    headers = targets.run("x86_64-w64-mingw32-objdump", "-p", library)
    assert library.name == "eke_attention.dll"
    assert {"ggml_backend_init", "eke_fa_run"} <= set(headers.split())
    assert set(re.findall(r"DLL Name: (\S+)", headers)) == {"KERNEL32.dll", "msvcrt.dll"}


@pytest.mark.toolchain
def test_clang_unrolls_the_products(tmp_path):
    """It warns about each loop that stays rolled, and with those it decodes slower than stock."""
    path = ["-DEKE_PATH=avx2", '-DEKE_PRIMITIVES="avx2.h"', "-mavx2", "-mfma", "-mf16c"]
    source, made = targets.ROOT / "csrc/matmul/weight_types.c", tmp_path / "products.o"
    targets.run(targets.need("clang"), "-O3", "-Wall", "-Werror", *path, "-c", source, "-o", made)
    assert "eke_weight_type_avx2" in targets.run("nm", made)
