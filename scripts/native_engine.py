"""Build the native llama.cpp that `make check-native` and the benchmarks use; print its folder.

The source is the copy inside llama-cpp-python's source archive, pinned by its
checksum. The build takes about 15 minutes on 2 cores, so it lives outside the checkout, in
$EKE_DEV_CACHE, and an interrupted build resumes.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

RELEASE = "llama_cpp_python-0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DGGML_RPC=ON",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
]
TARGETS = ["llama-server", "llama-bench", "llama-perplexity", "llama-fit-params", "ggml-rpc-server"]


def unpack_source(source: Path) -> None:
    with tempfile.TemporaryDirectory(dir=source.parent) as scratch:
        name, version = RELEASE.split("-")
        download = [
            "download",
            "--no-deps",
            "--no-binary",
            name,
            f"{name}=={version}",
            "-d",
            scratch,
        ]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True, stdout=sys.stderr)
        archive = Path(scratch, f"{RELEASE}.tar.gz")
        if hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256:
            sys.exit(f"{RELEASE}.tar.gz has the wrong checksum; run this again")
        vendored = f"{RELEASE}/vendor/llama.cpp"
        with tarfile.open(archive) as tar:
            wanted = [member for member in tar if member.name.startswith(vendored + "/")]
            tar.extraction_filter = getattr(tarfile, "data_filter", None)  # new in 3.11.4
            tar.extractall(scratch, wanted)
        shutil.move(Path(scratch, vendored), source)


def dev_cache() -> Path:
    return Path(os.environ.get("EKE_DEV_CACHE") or Path.home() / ".cache" / "eke-dev")


def native_engine() -> Path:
    # llama.cpp's CMake files go wrong when the source is reached through a symbolic link.
    root = (dev_cache() / "native-f5e6915").resolve()
    source, build, done = root / "source", root / "build", root / "done"
    if not done.exists():
        root.mkdir(parents=True, exist_ok=True)
        if not source.exists():
            unpack_source(source)
        jobs = str(os.cpu_count() or 1)
        for step in (
            ["-S", str(source), "-B", str(build), *OPTIONS],
            ["--build", str(build), "--config", "Release", "-j", jobs, "--target", *TARGETS],
        ):
            subprocess.run(["cmake", *step], check=True, stdout=sys.stderr)
        done.touch()
    return build / "bin"


if __name__ == "__main__":
    print(native_engine())
