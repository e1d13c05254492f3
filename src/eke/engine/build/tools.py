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
_PREFIXES = ("/usr/local", "/opt/homebrew", "/usr")
_VULKAN_HEADERS = ("vulkan/vulkan_core.h", "spirv/unified1/spirv.hpp")
_VULKAN_RELEASE = 272  # brought VK_EXT_layer_settings; Debian 12 and Ubuntu 22.04 are older


@dataclass(frozen=True)
class Prerequisite:
    name: str
    found: str | None
    fix: str = ""  # the cause and the cure, if it was not found


def program(name: str) -> str | None:
    """Looks on PATH, and then where pip puts programs beside eke."""
    return shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))


def cmake() -> Prerequisite:
    path = program("cmake")
    said = re.search(r"version (\d+)\.(\d+)", output([path, "--version"]) if path else "")
    suits = said and (int(said[1]), int(said[2])) >= _CMAKE
    fix = "CMake 3.21 or later is missing. Install it, as with pip install cmake."
    return Prerequisite("CMake", path if suits else None, fix)


def git() -> Prerequisite:
    fix = "git is missing. Install it, or give an archive with --source."
    return Prerequisite("git", shutil.which("git"), fix)


def compiler() -> Prerequisite:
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
    return Prerequisite("C++ compiler", found, f"There is no C++ compiler. {how}")


def _visual_studio() -> str | None:
    root = Path(os.environ.get("PROGRAMFILES(X86)", "C:/Program Files (x86)"))
    finder = root / "Microsoft Visual Studio" / "Installer" / "vswhere.exe"
    wanted = ["-products", "*", "-requires", "Microsoft.VisualStudio.Component.VC.Tools.x86.x64"]
    return output([finder, "-latest", *wanted, "-property", "installationPath"]).strip() or None


def generator() -> tuple[Prerequisite, list[str]]:
    """Chooses CMake's generator. Visual Studio brings its own, and CMake finds that."""
    if platform.system() == "Windows" and (studio := _visual_studio()):
        return Prerequisite("build tool", studio), []
    if ninja := program("ninja"):
        return Prerequisite("build tool", ninja), ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]
    fix = "Neither ninja nor make is installed. Install one, as with pip install ninja."
    return Prerequisite("build tool", shutil.which("make"), fix), []


def vulkan() -> tuple[Prerequisite, list[str]]:
    """The options name what was found, so that a build begun with an older SDK is not resumed."""
    named = [
        os.environ.get("VULKAN_SDK"),
        *os.environ.get("CMAKE_PREFIX_PATH", "").split(os.pathsep),
    ]
    own = [Path(root) for root in named if root]
    compilers = [*(shutil.which("glslc", path=root / "bin") for root in own), shutil.which("glslc")]
    folders = [root / "include" for root in (*own, *map(Path, _PREFIXES))]
    glslc = next(filter(None, compilers), None)
    headers, spirv = (
        next((f for f in folders if (f / h).is_file()), None) for h in _VULKAN_HEADERS
    )
    found = {"glslc": glslc, "libvulkan-dev": headers, "spirv-headers": spirv}
    if lacked := " and ".join(package for package, path in found.items() if not path):
        fix = f"Vulkan's build tools are missing. Install its SDK, or {lacked}."
        return Prerequisite("Vulkan SDK", None, fix), []
    assert headers
    said = re.search(rb"VK_HEADER_VERSION (\d+)", (headers / _VULKAN_HEADERS[0]).read_bytes())
    if said and int(said[1]) < _VULKAN_RELEASE:
        fix = f"Vulkan's headers in {headers} are older than 1.3.{_VULKAN_RELEASE}."
        return Prerequisite(
            "Vulkan SDK", None, f"{fix} Install LunarG's SDK, and set VULKAN_SDK."
        ), []
    options = [f"-DVulkan_INCLUDE_DIR={headers}", f"-DVulkan_GLSLC_EXECUTABLE={glslc}"]
    return Prerequisite("Vulkan SDK", glslc), options


def hip() -> tuple[Prerequisite, list[str]]:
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
    return Prerequisite("ROCm", clang if cards else None, fix), options
