"""Checks one attention problem on numpy arrays once, and runs it as often as wanted."""

import ctypes
import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eke.attention import library
from eke.model.types import BY_NAME

Array = NDArray[Any]

# How each cache type is held: the array's dtype, and how many of its items hold how many values.
_STORAGE = {
    "f16": ("float16", 1, 1),
    "bf16": ("uint8", 2, 1),
    "f32": ("float32", 1, 1),
    **{
        name: ("uint8", BY_NAME[name].block_bytes, BY_NAME[name].values)
        for name in ("q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl")
    },
}


@dataclass(frozen=True)
class Job:
    """Records what one thread did in one piece of work. The heads are KV heads."""

    thread: int
    sequence: int
    heads: range
    tokens: range
    cells: range
    bytes_read: int  # of K and V; hidden cells are not read


class AttentionCall:
    """Takes the arguments of `flash_attention`, with a `split` named in `library.SPLITS`."""

    def __init__(
        self,
        q: Array,
        k: Array,
        v: Array,
        mask: Array | None = None,
        *,
        scale: float | None = None,
        k_type: str = "f16",
        v_type: str = "f16",
        soft_cap: float = 0,
        max_bias: float = 0,
        sinks: Array | None = None,
        rows: Array | None = None,
        exact: bool = True,
        split: str = "best",
    ) -> None:
        q, k, v = np.asarray(q, np.float32), np.asarray(k), np.asarray(v)
        _check_shapes(q, k, v, shared=rows is not None)
        dk, dv = _head_size("k", k, k_type), _head_size("v", v, v_type)
        if q.shape[-1] != dk:
            raise ValueError(f"the shapes of q and k disagree: heads of {q.shape[-1]} and {dk}")
        outer, (heads, tokens), (kv_heads, stored) = q.shape[:-3], q.shape[-3:-1], k.shape[-3:-1]
        scale = max(dk, 1) ** -0.5 if scale is None else scale
        for name, number in ("scale", scale), ("soft_cap", soft_cap), ("max_bias", max_bias):
            if not math.isfinite(number) or (number < 0 and name != "scale"):
                raise ValueError(f"{name} cannot be {number}")

        self.out = np.empty((*q.shape[:-1], dv), np.float32)
        # What the problem points into, by its field's name.
        self.arrays = {"q": _rows(q), "k": _rows(k), "v": _rows(v), "out": self.out}
        cells = stored
        if rows is not None:
            self.arrays["row_list"] = _row_list(np.asarray(rows), outer, stored)
            cells = self.arrays["row_list"].shape[-1]
        if mask is not None:
            self.arrays["mask"] = _mask(np.asarray(mask), outer, tokens, cells)
        if sinks is not None:
            if np.shape(sinks) != (heads,):
                raise ValueError(f"sinks must be of shape {(heads,)}, not {np.shape(sinks)}")
            self.arrays["sinks"] = np.array(sinks, np.float32)

        kinds = {"q": "f32", "k": k_type, "v": v_type, "mask": "f16", "out": "f32"}
        self.problem = library.ProblemStruct(
            *(math.prod(outer), heads, kv_heads, tokens, cells, dk, dv),
            *(_view(self.arrays.get(name), kind) for name, kind in kinds.items()),
            *(scale, soft_cap, max_bias),
            *(_address(self.arrays.get(name)) for name in ("sinks", "row_list")),
            *(stored, not exact, library.SPLITS[split]),
        )
        self._cell_bytes = int(k.shape[-1] * k.itemsize + v.shape[-1] * v.itemsize)
        self._workspace: Array = np.empty(0, np.uint8)
        if reason := library.load().eke_fa_decline_reason(ctypes.byref(self.problem)):
            raise ValueError(f"the kernel does not handle {reason.decode()}")

    def workspace_bytes(self, threads: int) -> int:
        if not 1 <= threads <= library.MAX_THREADS:
            raise ValueError(f"threads must be from 1 to {library.MAX_THREADS}, not {threads}")
        return int(library.load().eke_fa_workspace_bytes(ctypes.byref(self.problem), threads))

    def run(
        self, threads: int | None = None, isa: str | None = None, jobs: list[Job] | None = None
    ) -> NDArray[np.float32]:
        """Fills and returns `out`. Each job done is appended to `jobs`, which slows it down."""
        available = library.instruction_sets()
        if isa is not None and isa not in available:
            raise ValueError(f"isa must be one of {', '.join(available)} on this CPU, not {isa!r}")
        if threads is None:
            threads = min(os.cpu_count() or 1, library.MAX_THREADS)
        if (needed := self.workspace_bytes(threads)) > self._workspace.size:
            self._workspace = np.empty(needed, np.uint8)
        options = library.OptionsStruct(available.index(isa) if isa else 0, threads)
        options.workspace = _address(self._workspace)
        if jobs is not None:
            options.observer = library.Observer(
                lambda thread, job, cells: jobs.append(self._job(thread, job.contents, cells))
            )
        # ctypes releases the GIL for the length of the call.
        library.load().eke_fa_run(ctypes.byref(self.problem), ctypes.byref(options))
        return self.out

    def _job(self, thread: int, job: library.JobStruct, cells_read: int) -> Job:
        heads, tokens = range(job.head, job.head_end), range(job.token, job.token_end)
        read = len(heads) * cells_read * self._cell_bytes
        return Job(thread, job.seq, heads, tokens, range(job.cell, job.cell_end), read)


def _check_shapes(q: Array, k: Array, v: Array, shared: bool) -> None:
    shapes = f"{q.shape}, {k.shape}, {v.shape}"
    if shared and (q.ndim not in (3, 4) or k.ndim != 3 or v.ndim != 3):
        raise ValueError(f"with rows, q needs 3 or 4 axes and k and v need 3, not {shapes}")
    if not shared and (q.ndim not in (3, 4) or k.ndim != q.ndim or v.ndim != q.ndim):
        raise ValueError(f"q, k and v need 3 axes each, or 4, not {shapes}")
    if k.shape[:-1] != v.shape[:-1] or k.shape[:-3] not in ((), q.shape[:-3]):
        raise ValueError(f"the shapes of q, k and v disagree: {shapes}")


def _head_size(name: str, cache: Array, kind: str) -> int:
    if kind not in _STORAGE:
        raise ValueError(f"{name}_type must be one of {', '.join(_STORAGE)}, not {kind!r}")
    dtype, items, values = _STORAGE[kind]
    if cache.dtype != dtype:
        raise ValueError(
            f"{name} of type {kind} must be {dtype}, not {cache.dtype}; "
            f"convert it, or give its {name}_type"
        )
    if cache.shape[-1] % items:
        raise ValueError(
            f"{name} of type {kind} needs rows of a multiple of {items}, not {cache.shape[-1]}"
        )
    return int(cache.shape[-1]) // items * values


def _mask(mask: Array, outer: tuple[int, ...], tokens: int, cells: int) -> Array:
    fits = mask.ndim >= 2 and mask.shape[:-2] in ((), outer) and mask.shape[-1] == cells
    if not fits or mask.shape[-2] < tokens or mask.dtype.kind != "f":
        raise ValueError(
            f"mask must be floats of shape {(tokens, cells)}, or with more rows, "
            f"not {mask.dtype} {mask.shape}"
        )
    return _rows(np.asarray(mask[..., :tokens, :], np.float16))[..., None, :, :]


def _row_list(rows: Array, outer: tuple[int, ...], stored: int) -> Array:
    if rows.dtype.kind not in "iu" or rows.ndim == 0 or rows.shape[:-1] != outer:
        shape = ", ".join([*map(str, outer), "cells"])
        raise ValueError(f"rows must be integers of shape ({shape}), not {rows.dtype} {rows.shape}")
    if rows.size and rows.max() >= stored:
        raise ValueError(f"rows names row {rows.max()}, but k and v have only {stored}")
    return np.ascontiguousarray(np.maximum(rows.astype(np.int64), -1), np.int32)


def _rows(array: Array) -> Array:
    """Copies the array only if its rows are not contiguous, which spares a view of a cache."""
    usable = array.strides[-1] == array.itemsize and array.flags.aligned
    return array if usable else array.copy()


def _address(array: Array | None) -> int | None:
    return None if array is None else int(array.ctypes.data)


def _view(array: Array | None, kind: str) -> library.TensorStruct:
    sequence, head, row = (0, 0, 0) if array is None else (0, *array.strides)[-4:-1]
    return library.TensorStruct(_address(array), library.TYPES[kind], row, head, sequence)
