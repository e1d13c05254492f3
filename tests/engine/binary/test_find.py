import os
import shutil

import pytest

from eke.engine import list_engines, open_engine
from eke.engine.binary.find import programs_in
from eke.errors import BadInput, EngineError


def test_support_comes_from_what_the_engine_prints(engine):
    support = engine.support
    assert {"-fa", "--flash-attn", "-ngl", "--n-gpu-layers", "--slot-save-path"} <= support.flags
    assert {"f16", "q8_0", "q5_1"} <= set(support.cache_types)
    assert support.default_threads >= 1
    assert "SSE3" in support.features


def test_a_flag_listed_as_removed_is_not_supported(build):
    assert "--draft-max" in build("old").support.flags
    assert "--draft-max" not in build("packaged").support.flags


def test_the_packaged_build_is_said_to_lack_this_cpus_instructions(packaged, machine):
    (finding,) = packaged.findings(machine)
    assert f"without {', '.join(machine.instructions)}, which this CPU has" in finding.evidence


@pytest.mark.native
def test_the_native_build_lacks_nothing(build, machine):
    assert build("new").findings(machine) == []


@pytest.mark.fresh_notes
def test_a_probe_is_remembered_until_the_engine_changes(wrapped, tmp_path, home):
    calls = tmp_path / "calls"
    folder = wrapped(f"echo \"$1\" >> '{calls}'")

    def probes():
        open_engine(folder)
        return calls.read_text().count("--help")

    assert [probes(), probes()] == [1, 1]
    (folder / "libggml-cuda.so").write_text("new")
    assert probes() == 2
    for note in (home / "cache" / "engines").iterdir():
        note.write_text("{")
    assert probes() == 3


@pytest.mark.parametrize("layout", [".", "bin", "build/bin", "llama-b9999", "llama.cpp/build/bin"])
def test_the_programs_are_found_in_each_layout(tmp_path, layout):
    (tmp_path / layout).mkdir(parents=True, exist_ok=True)
    (tmp_path / layout / "llama-server").touch(0o755)
    assert programs_in(tmp_path) == tmp_path / layout


def test_a_release_that_cannot_find_its_own_libraries_is_told_where(packaged, tmp_path):
    shutil.copy(packaged.server, tmp_path)
    for library in (packaged.path.parent / "lib").glob("*.so*"):
        (tmp_path / library.name).symlink_to(library)
    release = open_engine(tmp_path)
    assert release.env["LD_LIBRARY_PATH"].startswith(str(tmp_path))
    assert release.support.flags == packaged.support.flags


def test_a_folder_that_will_not_do_gets_the_fix(tmp_path):
    with pytest.raises(BadInput, match="no llama-server in"):
        open_engine(tmp_path)
    server = tmp_path / "llama-server"
    server.write_text("#!/bin/sh\nkill -ILL $$\n")
    with pytest.raises(BadInput, match="chmod"):
        open_engine(tmp_path)
    server.chmod(0o755)
    with pytest.raises(EngineError, match="died of SIGILL"):
        open_engine(tmp_path)


def test_without_an_engine_one_is_installed_and_path_comes_first(home, wrapped, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    assert list_engines() == []
    installed = open_engine().path
    assert installed.is_relative_to(home)
    on_path = wrapped("")
    monkeypatch.setenv("PATH", f"{on_path}{os.pathsep}{os.defpath}")
    assert list_engines() == [on_path, installed]
    assert open_engine().path == on_path
