"""Finds and loads the compiled kernel. The structures mirror csrc/attention/eke_attention.h."""

import ctypes
import functools
import itertools
import sys
from pathlib import Path

from eke.errors import EkeError, first_line

INTERFACE = 3
MAX_THREADS = 512
TYPES = {
    name: number
    for number, name in enumerate(
        ("f32", "f16", "q8_0", "bf16", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl")
    )
}
SPLITS = {"best": 0, "not by head": 1, "head": 2, "query": 3, "cell": 4}
ABSENT = (
    "the kernel is absent, because it could not be compiled when eke was installed "
    "(install a C compiler, then reinstall eke with pip's --no-cache-dir)"
)


class TensorStruct(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("type", "row_stride", "head_stride", "seq_stride")),
    )


class ProblemStruct(ctypes.Structure):
    _fields_ = (
        *(
            (name, ctypes.c_int64)
            for name in ("n_seq", "n_head", "n_head_kv", "n_token", "n_cell", "dk", "dv")
        ),
        *((name, TensorStruct) for name in ("q", "k", "v", "mask", "out")),
        *((name, ctypes.c_float) for name in ("scale", "soft_cap", "max_bias")),
        *((name, ctypes.c_void_p) for name in ("sinks", "row_list")),
        ("n_row", ctypes.c_int64),
        *((name, ctypes.c_int32) for name in ("integers", "split")),
    )


class JobStruct(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("seq", "head", "head_end", "token", "token_end"),
            *("cell", "cell_end", "clear", "clear_end"),
        )
    )


Observer = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(JobStruct), ctypes.c_int64)


class OptionsStruct(ctypes.Structure):
    """It starts with the fields of an `eke_team`, and so serves as one."""

    _fields_ = (
        ("isa", ctypes.c_int),
        ("threads", ctypes.c_int),
        *((name, ctypes.c_void_p) for name in ("workspace", "runner", "runner_context")),
        ("observer", Observer),
    )


def library_path() -> Path | None:
    """Returns the compiled kernels, or None if eke was installed without them."""
    name = "eke_attention.dll" if sys.platform == "win32" else "eke_attention.so"
    # An editable install keeps the library in a second folder of the package.
    places = (Path(folder, name) for folder in sys.modules["eke.attention"].__path__)
    return next((path for path in places if path.is_file()), None)


@functools.cache
def load() -> ctypes.CDLL:
    path = library_path()
    if path is None:
        raise EkeError(ABSENT)
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise EkeError(f"the kernel does not load ({first_line(error)}); reinstall eke") from error
    if library.eke_fa_interface() != INTERFACE:
        raise EkeError(f"the kernel in {path} is from another release; reinstall eke")
    library.eke_fa_isa_name.restype = ctypes.c_char_p
    library.eke_fa_decline_reason.restype = ctypes.c_char_p
    library.eke_fa_workspace_bytes.restype = ctypes.c_size_t
    library.eke_fa_run.restype = library.eke_run.restype = None
    library.eke_op_name.restype = library.eke_decline_reason.restype = ctypes.c_char_p
    library.eke_scratch_bytes.restype = ctypes.c_size_t
    return library


def instruction_sets() -> list[str]:
    """Lists the kernel's versions that this CPU can run, fastest first and "scalar" last."""
    names = map(load().eke_fa_isa_name, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]
