"""Finds the programs that a build needs."""

import os
import platform
import re
import shlex
import shutil
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from eke.hardware.commands import output

_CMAKE = (3, 21)  # what llama.cpp's HIP backend needs; the others need less
_PREFIXES = ("/usr", "/usr/local", "/opt/homebrew")
_VULKAN_HEADERS = {"libvulkan-dev": "vulkan/vulkan.h", "spirv-headers": "spirv/unified1/spirv.hpp"}


@dataclass(frozen=True)
class Need:
    name: str
    found: str | None
    fix: str = ""  # the cause and the cure, if it was not found


def program(name: str) -> str | None:
    """On PATH, or where pip puts programs beside eke."""
    return shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))


def cmake() -> Need:
    path = program("cmake")
    said = re.search(r"version (\d+)\.(\d+)", output([path, "--version"]) if path else "")
    suits = said and (int(said[1]), int(said[2])) >= _CMAKE
    fix = "CMake 3.21 or later is missing. Install it, as with pip install cmake."
    return Need("CMake", path if suits else None, fix)


def git() -> Need:
    fix = "git is missing. Install it, or give an archive with --source."
    return Need("git", shutil.which("git"), fix)


def compiler() -> Need:
    system = platform.system()
    named = shlex.split(os.environ.get("CXX", ""), posix=system != "Windows")[:1]
    paths = filter(None, map(shutil.which, named or ("c++", "g++", "clang++")))
    found = next((path for path in paths if output([path, "--version"])), None)
    if system == "Windows":
        found = _visual_studio() or found
    how = {
        "Windows": "Install Visual Studio's Build Tools, with C++.",
        "Darwin": "Run xcode-select --install.",
    }.get(system, "Install g++, as with apt install build-essential.")
    return Need("C++ compiler", found, f"There is no C++ compiler. {how}")


def _visual_studio() -> str | None:
    root = Path(os.environ.get("PROGRAMFILES(X86)", "C:/Program Files (x86)"))
    finder = root / "Microsoft Visual Studio" / "Installer" / "vswhere.exe"
    wanted = ["-products", "*", "-requires", "Microsoft.VisualStudio.Component.VC.Tools.x86.x64"]
    return output([finder, "-latest", *wanted, "-property", "installationPath"]).strip() or None


def generator() -> tuple[Need, list[str]]:
    """Visual Studio brings its own, and CMake finds that."""
    if platform.system() == "Windows" and (studio := _visual_studio()):
        return Need("build tool", studio), []
    if ninja := program("ninja"):
        return Need("build tool", ninja), ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]
    fix = "Neither ninja nor make is installed. Install one, as with pip install ninja."
    return Need("build tool", shutil.which("make"), fix), []


def vulkan() -> Need:
    sdk = os.environ.get("VULKAN_SDK")
    path = shutil.which("glslc") or (shutil.which("glslc", path=Path(sdk, "bin")) if sdk else None)
    roots = [*os.environ.get("CMAKE_PREFIX_PATH", "").split(os.pathsep), *_PREFIXES]
    lacked = ["glslc"] * (not path) + [
        package
        for package, header in _VULKAN_HEADERS.items()
        if not (sdk or any(Path(root, "include", header).exists() for root in roots if root))
    ]
    fix = f"Vulkan's build tools are missing. Install its SDK, or {' and '.join(lacked)}."
    return Need("Vulkan SDK", None if lacked else path, fix)


def hip() -> tuple[Need, list[str]]:
    rocm = Path(os.environ.get("ROCM_PATH") or os.environ.get("HIP_PATH") or "/opt/rocm")

    def ask(name: str, *words: str) -> str:
        path = shutil.which(name) or shutil.which(name, path=rocm / "bin")
        return output([path, *words]).strip() if path else ""

    clang = shutil.which("clang", path=ask("hipconfig", "-l") or rocm / "bin")
    cards = sorted(
        set(re.findall(r"\bgfx(?!000)[0-9a-f]{3,4}\b(?!-)", ask("rocminfo") or ask("hipInfo")))
    )
    fix = "ROCm is missing, or sees no card. Install it, or use --backend vulkan."
    options = [f"-DCMAKE_HIP_COMPILER={clang}", f"-DGPU_TARGETS={';'.join(cards)}"]
    options.append(f"-DCMAKE_PREFIX_PATH={ask('hipconfig', '-R') or rocm}")
    return Need("ROCm", clang if cards else None, fix), options
