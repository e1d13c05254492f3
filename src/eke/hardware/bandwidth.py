"""Measures how fast the cores together read RAM, which is what limits decode on a CPU."""

import time
from concurrent.futures import ThreadPoolExecutor

from eke.hardware.sizes import GIB, MIB

LEAST_BYTES = 256 * MIB  # fewer might stay in a cache


def read_bandwidth(threads: int, free_bytes: int, seconds: float = 1.5) -> float | None:
    """Returns the best pass in bytes a second, or None if too little memory is free to try."""
    import numpy as np

    if (size := min(GIB, free_bytes // 3)) < LEAST_BYTES:
        return None
    best, deadline = 0.0, time.monotonic() + seconds
    with ThreadPoolExecutor(threads) as pool:
        parts = list(pool.map(lambda _: np.ones(size // threads // 4, np.int32), range(threads)))
        while not best or time.monotonic() < deadline:
            began = time.perf_counter()
            list(pool.map(np.max, parts))
            best = max(best, sum(part.nbytes for part in parts) / (time.perf_counter() - began))
    return best
