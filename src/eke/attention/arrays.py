"""The kernel on numpy arrays."""

import ctypes
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eke.attention import library

# How each cache type is held: the array's dtype, and its elements in a block of 32 values.
_STORAGE = {"f16": ("float16", 32), "q8_0": ("uint8", 34)}


def flash_attention(
    q: NDArray[Any],
    k: NDArray[Any],
    v: NDArray[Any],
    mask: NDArray[Any] | None = None,
    *,
    scale: float | None = None,
    k_type: str = "f16",
    v_type: str = "f16",
    threads: int | None = None,
    isa: str | None = None,
) -> NDArray[np.float32]:
    """softmax(scale * q @ k.T + mask) @ v, as float32 [heads, tokens, dv].

    q is [heads, tokens, dk], k is [kv_heads, cells, dk] and v is [kv_heads, cells, dv]. An "f16"
    cache is float16; a "q8_0" one is the uint8 rows that `gguf.quants.quantize` returns. mask is
    [tokens, cells], rounded to float16, and -inf in it hides a cell. All four may have one more
    leading axis, for sequences. scale defaults to 1 / sqrt(dk), and isa to the fastest of
    `instruction_sets()`. Raises ValueError for anything that the kernel does not handle.
    """
    if q.ndim not in (3, 4) or k.ndim != q.ndim or v.ndim != q.ndim:
        raise ValueError(f"q, k and v need 3 axes each, or 4, not {q.shape}, {k.shape}, {v.shape}")
    dk, dv = _head_size("k", k, k_type), _head_size("v", v, v_type)
    if q.shape[-1] != dk or k.shape[:-1] != v.shape[:-1] or q.shape[:-3] != k.shape[:-3]:
        raise ValueError(f"the shapes of q, k and v disagree: {q.shape}, {k.shape}, {v.shape}")
    heads, tokens = q.shape[-3:-1]
    kv_heads, cells = k.shape[-3:-1]
    sequences = q.shape[0] if q.ndim == 4 else 1

    out = np.empty((*q.shape[:-1], dv), np.float32)
    arrays = [_rows(np.asarray(q, np.float32)), _rows(k), _rows(v)]
    views = [_view(*pair) for pair in zip(arrays, ("f32", k_type, v_type), strict=True)]
    if mask is None:
        views.append(library.Tensor(None, library.TYPES["f16"]))
    else:
        allowed = {(tokens, cells), (*q.shape[:-3], tokens, cells)}
        if mask.shape not in allowed or mask.dtype.kind != "f":
            raise ValueError(
                f"mask must be floats of shape {(tokens, cells)}, not {mask.dtype} {mask.shape}"
            )
        arrays.append(_rows(np.asarray(mask, np.float16))[..., None, :, :])
        views.append(_view(arrays[-1], "f16"))

    shape = (sequences, heads, kv_heads, tokens, cells, dk, dv)
    scale = max(dk, 1) ** -0.5 if scale is None else scale
    _run(library.Problem(*shape, *views, _view(out, "f32"), scale), threads, isa)
    return out


def _head_size(name: str, cache: NDArray[Any], kind: str) -> int:
    if kind not in _STORAGE:
        raise ValueError(f"{name}_type must be one of {', '.join(_STORAGE)}, not {kind!r}")
    dtype, block = _STORAGE[kind]
    if cache.dtype != dtype or cache.shape[-1] % block:
        raise ValueError(
            f"{name} of type {kind} must be {dtype} in rows of a multiple of {block}, "
            f"not {cache.dtype} in rows of {cache.shape[-1]}"
        )
    return int(cache.shape[-1]) // block * 32


def _rows(array: NDArray[Any]) -> NDArray[Any]:
    """The array itself if its rows are contiguous, so that a view of a cache is not copied."""
    usable = array.strides[-1] == array.itemsize and array.flags.aligned
    return array if usable else array.copy()


def _view(array: NDArray[Any], kind: str) -> library.Tensor:
    sequence, head, row = (0, *array.strides)[-4:-1]
    return library.Tensor(array.ctypes.data, library.TYPES[kind], row, head, sequence)


def _run(problem: library.Problem, threads: int | None, isa: str | None) -> None:
    kernel, available = library.load(), library.instruction_sets()
    if isa is not None and isa not in available:
        raise ValueError(f"isa must be one of {', '.join(available)} on this CPU, not {isa!r}")
    if threads is None:
        threads = min(os.cpu_count() or 1, library.MAX_THREADS)
    if not 1 <= threads <= library.MAX_THREADS:
        raise ValueError(f"threads must be from 1 to {library.MAX_THREADS}, not {threads}")
    if reason := kernel.eke_fa_decline_reason(ctypes.byref(problem)):
        raise ValueError(f"the kernel does not handle {reason.decode()}")
    workspace = np.empty(kernel.eke_fa_workspace_bytes(ctypes.byref(problem), threads), np.uint8)
    options = library.Options(available.index(isa) if isa else 0, threads, workspace.ctypes.data)
    kernel.eke_fa_run(ctypes.byref(problem), ctypes.byref(options))
