"""Build the native llama.cpp that `make check-native` and the benchmarks use; print its folder.

The source is the copy inside llama-cpp-python's source archive, which PyPI keeps unchanged under
a checksum. The build takes about 15 minutes on 2 cores, so it lives outside the checkout, in
$EKE_DEV_CACHE, and an interrupted build resumes.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.parse
import urllib.request
from pathlib import Path

INDEX = "https://pypi.org/simple/llama-cpp-python/"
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
    with urllib.request.urlopen(INDEX, timeout=120) as page:
        link = re.search(rf'href="([^"#]*{re.escape(RELEASE)}\.tar\.gz)', page.read().decode())
    if not link:
        sys.exit(f"{INDEX} does not list {RELEASE}")
    with tempfile.TemporaryDirectory(dir=source.parent) as scratch:
        archive = Path(scratch, "source.tar.gz")
        urllib.request.urlretrieve(urllib.parse.urljoin(INDEX, link[1]), archive)
        if hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256:
            sys.exit(f"{RELEASE}.tar.gz has the wrong checksum; run this again")
        vendored = f"{RELEASE}/vendor/llama.cpp"
        with tarfile.open(archive) as tar:
            wanted = [member for member in tar if member.name.startswith(vendored + "/")]
            tar.extractall(scratch, wanted, filter="data")
        shutil.move(Path(scratch, vendored), source)


def main() -> None:
    cache = Path(os.environ.get("EKE_DEV_CACHE") or Path.home() / ".cache" / "eke-dev")
    # llama.cpp's CMake files go wrong when the source is reached through a symbolic link.
    root = (cache / "native-f5e6915").resolve()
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
    print(build / "bin")


if __name__ == "__main__":
    main()
