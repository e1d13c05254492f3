"""Builds of the kernels that Python cannot load, and a way to call them through replay.c."""

import contextlib
import ctypes
import functools
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from eke.attention import instruction_sets, library_path
from eke.attention.call import AttentionCall

ROOT = Path(__file__).parents[2]
SANITIZE = "-fsanitize=address,undefined -fno-sanitize-recover=all"
ARM_CC = "aarch64-linux-gnu-gcc"
ARM_CPUS = ("cortex-a53", "cortex-a76")  # without and with dot products
EMULATED = [isa for isa in ("avx512-vnni", "avx512", "avx-vnni") if isa not in instruction_sets()]
# Each path, in each way that it can run here.
PATHS = [
    *((isa, where) for where in ("here", "sanitized") for isa in instruction_sets()),
    ("neon", "cortex-a53"),
    ("neon-dot", "cortex-a76"),
    ("sse4", "Nehalem"),
    ("avx", "IvyBridge"),
    *((isa, "emulated") for isa in EMULATED),
]


def as_parameters(paths):
    """For a fixture. All but the installed library on this CPU need a compiler or an emulator."""
    return [
        pytest.param(path, id="-".join(path), marks=[pytest.mark.toolchain] * (path[1] != "here"))
        for path in paths
    ]


def need(program):
    assert shutil.which(program), f"{program} is missing; .ci/packages lists what the tests need"
    return program


def run(*argv):
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def cmake(folder, compiler, flags="", system="Linux", source=ROOT, **own):
    """The project's own build, in which a warning is an error. It leaves loops rolled up, which
    compiles five times as fast."""
    program = Path(sys.executable).with_name("cmake")
    flags = f"-Werror -DEKE_ROLLED {flags}"
    options = {"SYSTEM_NAME": system, "C_COMPILER": need(compiler), "C_FLAGS": flags}
    words = [f"-DCMAKE_{k}={v}" for k, v in options.items()] + [
        f"-D{k}={v}" for k, v in own.items()
    ]
    run(program, "-S", source, "-B", folder, *words)
    run(program, "--build", folder, "-j", str(os.cpu_count()))
    return next(folder.glob("eke_attention.*"))


def _paths(names):
    return ";".join(name.replace("-", "_") for name in names)


def _replay(folder, compiler="cc", flags=""):
    source, made = Path(__file__).with_name("replay.c"), folder / "replay.new"
    run(compiler, "-O2", *flags.split(), "-I", ROOT / "csrc", source, "-o", made, "-ldl")
    return made.replace(folder / "replay")  # at once, since another worker may be running it


def installed(folder):
    return [_replay(folder), library_path()]


def windows(folder):
    return cmake(folder, "x86_64-w64-mingw32-gcc", "-O0", system="Windows")


def arm(folder):
    return [_replay(folder, ARM_CC), cmake(folder, ARM_CC, "-O1")]


def sanitized(folder):
    library = cmake(folder, "cc", f"-Og {SANITIZE}", EKE_PATHS=_paths(instruction_sets()))
    return [_replay(folder, flags=SANITIZE), library]


def emulated(folder):
    """qemu has neither AVX-512 nor VNNI, so their intrinsics are compiled as plain C."""
    flags, header = "-O1 -march=native -fPIC -Wno-psabi", folder / "emulated.h"
    source = Path(__file__).with_name(header.name)
    if not header.exists() or header.read_bytes() != source.read_bytes():
        # Parsing SIMDe again for each file would take half of the build's time.
        run(
            "cc",
            *flags.split(),
            "-std=gnu11",
            "-fno-strict-aliasing",
            source,
            "-o",
            f"{header}.gch",
        )
        shutil.copy(source, header)
    flags += f" -include {header}"
    attention_of = {"avx512-vnni": "avx512", "avx512": "avx512", "avx-vnni": "avx2"}
    paths = _paths([*EMULATED, *map(attention_of.get, EMULATED)])
    return [_replay(folder), cmake(folder, "cc", flags, EKE_EMULATED="ON", EKE_PATHS=paths)]


@functools.cache
def built(build):
    """Workers and later runs share each build's folder, so CMake compiles only what has changed."""
    (folder := ROOT / "build" / "tests" / build.__name__).mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        return build(folder)


def _command(where):
    if where in ARM_CPUS:
        return [need("qemu-aarch64"), "-cpu", where, "-L", "/usr/aarch64-linux-gnu", *built(arm)]
    if build := {"sanitized": sanitized, "emulated": emulated}.get(where):
        return built(build)
    # The installed library itself, on an emulated CPU that traps what it lacks.
    return [need("qemu-x86_64"), "-cpu", where, *built(installed)]


class Replay:
    def __init__(self, process):
        self.process = process
        self.instruction_sets = process.stdout.readline().decode().split()

    def __call__(self, *arrays, isa, threads=2, **options):
        """Attention, with the arguments of its AttentionCall."""
        call = AttentionCall(*arrays, **options)
        names = ("q", "k", "v", "mask", "sinks", "row_list", "out")
        self._send(-1, isa, threads, call.problem, map(call.arrays.get, names))
        self._receive(call.out)
        return call.out

    def run(self, call, threads, isa):
        """As an `eke.kernels.AttentionCall` runs itself."""
        tensors = [*call.inputs, *[None] * 7][:7] + [*call.outputs, None][:2]
        self._send(call.op, isa, threads, call.struct, (t and t.array for t in tensors))
        for tensor in call.outputs:
            self._receive(tensor.array)

    def _send(self, op, isa, threads, structure, arrays):
        parts = [struct.pack("iii", op, self.instruction_sets.index(isa), threads), structure]
        for array in arrays:
            start, end = (0, 0) if array is None else np.lib.array_utils.byte_bounds(array)
            parts += [struct.pack("Q", end - start), ctypes.string_at(start, end - start)]
        self.process.stdin.write(b"".join(parts))
        self.process.stdin.flush()

    def _receive(self, array):
        start, end = np.lib.array_utils.byte_bounds(array)
        answer = self.process.stdout.read(end - start)
        assert len(answer) == end - start, "the kernel died; its report is on stderr"
        ctypes.memmove(start, answer, len(answer))


@contextlib.contextmanager
def replaying(where):
    """Starts replay.c on a build, which is made once."""
    argv = _command(where)
    # The kernel allocates nothing, and the leak checker cannot run in many containers.
    env = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as process:
        yield Replay(process)
    assert process.returncode == 0
