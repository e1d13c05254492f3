"""Times `eke doctor --log` on logs of 100 MB, and prints the table of docs/doctor.md."""

import base64
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from eke.engine import Server, open_engine
from eke.model import open_model
from eke.settings import Settings
from scripts.native_engine import native_engine

SIZE, ROUNDS = 100_000_000, 3


def units():
    with Server(open_engine(native_engine()), open_model(), Settings(context=512)) as server:
        for turn in range(40):
            server.complete(range(turn + 1, turn + 20), 2)
        real = server.process.log()
    cases = json.loads((Path(__file__).parents[1] / "tests/doctor/failures.json").read_bytes())
    yield "a real server's, repeated", real.encode()
    yield "the same in UTF-16", real.replace("\n", "\r\n").encode("utf-16-le")
    yield "nothing but failures", "".join(f"{x}\n" for case in cases for x in case["log"]).encode()
    yield "base64", base64.encodebytes(os.urandom(1 << 22))


def timed(path):
    began, peak = time.monotonic(), 0
    argv = [sys.executable, "-m", "eke", "doctor", "--log", path]
    with psutil.Popen(argv, stdout=subprocess.DEVNULL) as doctor:
        while doctor.poll() is None:
            peak = max(peak, doctor.memory_info().rss)
            time.sleep(0.05)
    return time.monotonic() - began, peak


def main():
    print("| log | seconds | peak MB |\n|---|---:|---:|")
    with tempfile.TemporaryDirectory() as folder:
        for name, unit in units():
            (path := Path(folder, "log")).write_bytes((unit * (SIZE // len(unit) + 1))[:SIZE])
            seconds, peaks = zip(*(timed(path) for _ in range(ROUNDS)), strict=True)
            print(f"| {name} | {min(seconds):.1f} to {max(seconds):.1f} | {max(peaks) / 1e6:.0f} |")


if __name__ == "__main__":
    main()
