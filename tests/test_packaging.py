"""The ways that users install eke, each tried outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def call(*argv, cwd, **env):
    done = subprocess.run(argv, cwd=cwd, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def declared_dependencies():
    """The installed distributions that pyproject.toml requires, directly or through others."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    waiting, found = list(map(Requirement, project["dependencies"])), {}
    while waiting:
        if (wanted := waiting.pop()) not in found:
            found[wanted] = metadata.distribution(wanted.name)
            extras = [{"extra": extra} for extra in ("", *wanted.extras)]
            for needed in map(Requirement, found[wanted].requires or ()):
                if not needed.marker or any(map(needed.marker.evaluate, extras)):
                    waiting.append(needed)
    return found.values()


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A git repository of the working tree, beside a virtual environment.

    That has links to the dependencies that eke declares and to no others, so pip need not unpack
    them again, and an import that is not declared still fails.
    """
    place = tmp_path_factory.mktemp("user")
    for name in ("src", "csrc"):
        shutil.copytree(ROOT / name, place / "repo" / name)
    for name in ("pyproject.toml", "CMakeLists.txt", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, place / "repo")
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        call("git", *identity, *words, cwd=place / "repo")
    call(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=place)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": place / "venv"}))
    for package in (metadata.distribution("pip"), *declared_dependencies()):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(package.locate_file(name))
    return place


def install(place, requirement, **env):
    pip = [place / "venv/bin/python", "-m", "pip"]
    call(*pip, "uninstall", "-y", "eke", cwd=place)
    # With the installed versions as constraints, pip never replaces a file behind a link.
    pins = {f"{package.name}=={package.version}" for package in declared_dependencies()}
    (place / "pins").write_text("\n".join(pins))
    call(*pip, "install", "--no-compile", "-c", "pins", requirement, cwd=place, **env)
    return lambda *words: json.loads(call(place / "venv/bin/eke", *words, "--json", cwd=place))


def test_from_a_wheel_built_from_the_source_archive(place, packaged):
    # Only two paths are compiled, unoptimised. The other tests run on a whole optimised build.
    quick = {"SKBUILD_CMAKE_BUILD_TYPE": "None", "CFLAGS": "-DEKE_ROLLED -O0"}
    quick["SKBUILD_CMAKE_DEFINE"] = "EKE_PATHS=sse4"
    call(sys.executable, "-m", "build", "--no-isolation", "-o", "dist", "repo", cwd=place, **quick)
    with tarfile.open(next(place.glob("dist/*.tar.gz"))) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    assert {path.relative_to(ROOT).as_posix() for path in ROOT.glob("csrc/**/*.[ch]")} <= packed
    (wheel,) = place.glob("dist/*-py3-none-*.whl")
    eke = install(place, wheel)
    assert "scalar" in call(place / "venv/bin/python", ROOT / "scripts/check_wheel.py", cwd=place)
    twin = eke("twin", "tiny-dense", "-o", "twin.gguf")["path"]
    options = ["--engine", packaged.path, "--depth", "64", "-p", "32", "-n", "4", "-t", "2"]
    found = eke("tune", twin, *options, "--attention", "eke", "--quick", "--budget", "15")
    assert Path(found["env"]["GGML_BACKEND_PATH"]).is_relative_to(place / "venv")
    assert "The ladder" in Path(eke("report")["path"]).read_text(encoding="utf-8")
    data = {"eke/serve/status/page.html", "eke/serve/status/page.js", "eke/renamed.toml"}
    assert data <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.slow
def test_from_a_git_url(place, packaged):
    eke = install(place, f"git+{(place / 'repo').as_uri()}", SKBUILD_CMAKE_BUILD_TYPE="Debug")
    assert eke("engine", "list", "--engine", packaged.path)["engines"][0]["attention"]["usable"]


def test_without_a_compiler(place, packaged, tiny):
    eke = install(place, place / "repo", CC="/absent/cc", CXX="/absent/c++")
    attention = eke("engine", "list", "--engine", packaged.path)["engines"][0]["attention"]
    assert not attention["usable"]
    assert "the kernel is absent" in attention["reason"]
    found = eke("sweep", tiny.path, "--engine", packaged.path, "-c", "64", "-ub", "64")
    assert (found["attention"], len(found["rows"])) == ("stock", 1)
