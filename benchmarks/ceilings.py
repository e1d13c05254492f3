"""This CPU's peak rate of multiply-adds and of reading memory, over several threads."""

import ctypes
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

_BYTES = 512 << 20
_PATTERNS = [(streams, ahead) for streams in (1, 2, 4, 8) for ahead in (0, 1024, 8192)]


class Ceilings:
    def __init__(self, threads):
        self.threads = threads
        self._memory = np.ones(_BYTES, np.uint8)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            library = Path(folder, "ceilings.so")
            flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
            source = Path(__file__).with_suffix(".c")
            subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
            self._code = ctypes.CDLL(str(library))
        self._code.multiply_add.argtypes = self._code.multiply_bytes.argtypes = [ctypes.c_int64]
        self._code.read_memory.argtypes = [ctypes.c_void_p, *[ctypes.c_int64] * 3]
        self._code.multiply_add.restype = self._code.read_memory.restype = ctypes.c_int64
        self._code.multiply_bytes.restype = ctypes.c_int64
        self._pattern = max(_PATTERNS, key=lambda p: max(self._read(p) for _ in range(5)))

    def flops(self):
        return self._rate(lambda _: self._code.multiply_add(10_000_000))

    def byte_products(self):
        """Products a second, or 0 on a CPU without AVX2."""
        return self._rate(lambda _: self._code.multiply_bytes(4_000_000))

    def bandwidth(self):
        """Bytes a second, with the streams and the prefetch that did best at the start."""
        return self._read(self._pattern)

    def _read(self, pattern):
        share, start = _BYTES // self.threads, self._memory.ctypes.data
        return self._rate(lambda i: self._code.read_memory(start + i * share, share, *pattern))

    def _rate(self, work):
        with ThreadPoolExecutor(self.threads) as pool:
            began = time.perf_counter()
            return sum(pool.map(work, range(self.threads))) / (time.perf_counter() - began)
