"""Builds of the kernel that Python cannot load, and a way to call them through replay.c."""

import contextlib
import ctypes
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np

from eke.attention import library_path
from eke.attention.call import Call

ROOT = Path(__file__).parents[2]
SANITIZE = "-fsanitize=address,undefined -fno-sanitize-recover=all"
ARM_CC = "aarch64-linux-gnu-gcc"


def need(program):
    assert shutil.which(program), f"{program} is missing; .ci/packages lists what the tests need"
    return program


def run(*argv):
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def cmake(folder, compiler, flags="", system="Linux"):
    """The project's own build, in which a warning is an error."""
    program = Path(sys.executable).with_name("cmake")
    options = {"SYSTEM_NAME": system, "C_COMPILER": need(compiler), "C_FLAGS": f"-Werror {flags}"}
    run(program, "-S", ROOT, "-B", folder, *(f"-DCMAKE_{k}={v}" for k, v in options.items()))
    run(program, "--build", folder, "-j", str(os.cpu_count()))
    return next(folder.glob("eke_attention.*"))


def _replay(folder, compiler="cc", flags=""):
    source, program = Path(__file__).with_name("replay.c"), folder / "replay"
    run(compiler, "-O2", *flags.split(), "-I", ROOT / "csrc", source, "-o", program, "-ldl")
    return program


def old_x86(folder, cpu):
    """The installed library itself, on an emulated CPU that traps what it lacks."""
    return [need("qemu-x86_64"), "-cpu", cpu, _replay(folder), library_path()]


def arm(folder):
    library = cmake(folder, ARM_CC, "-O3")
    return [need("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu", _replay(folder, ARM_CC), library]


def sanitized(folder):
    return [_replay(folder, flags=SANITIZE), cmake(folder, "cc", f"-Og {SANITIZE}")]


def emulated_avx512(folder):
    """qemu has no AVX-512, so its intrinsics are compiled as plain C."""
    source, library = ROOT / "csrc", folder / "emulated.so"
    files = [*source.glob("*.c"), source / "isa/choose.c", source / "isa/avx512.c"]
    flags = "-Og -march=native -shared -fPIC -fno-strict-aliasing -Wno-psabi -DEKE_EMULATED_AVX512"
    run("cc", *flags.split(), "-I", Path(__file__).parent, *files, "-o", library, "-lm")
    return [_replay(folder), library]


class Replay:
    def __init__(self, process):
        self.process = process
        self.instruction_sets = process.stdout.readline().decode().split()

    def __call__(self, *arrays, isa, threads=2, **options):
        call = Call(*arrays, **options)
        message = struct.pack("ii", self.instruction_sets.index(isa), threads) + bytes(call.problem)
        for name in ("q", "k", "v", "mask", "sinks", "row_list", "out"):
            array = call.arrays.get(name)
            start, end = (0, 0) if array is None else np.lib.array_utils.byte_bounds(array)
            message += struct.pack("Q", end - start) + ctypes.string_at(start, end - start)
        self.process.stdin.write(message)
        self.process.stdin.flush()
        answer = self.process.stdout.read(call.out.nbytes)
        assert len(answer) == call.out.nbytes, "the kernel died; its report is on stderr"
        return np.frombuffer(answer, np.float32).reshape(call.out.shape)


@contextlib.contextmanager
def replaying(argv):
    # The kernel allocates nothing, and the leak checker cannot run in many containers.
    env = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as process:
        yield Replay(process)
    assert process.returncode == 0
