import asyncio
from dataclasses import replace

import pytest

from eke.engine.binary import cuda
from eke.engine.binary.install import _Installer, install_engine, installed_engines
from eke.errors import BadInput
from eke.hardware import Gpu
from eke.progress import QUIET, Progress


def card(compute, driver):
    return Gpu("A card", 4 << 30, compute, driver)


class Recorder(Progress):
    def __init__(self):
        self.fractions, self.notes = [], []

    def doing(self, text, fraction=None):
        self.fractions.append(fraction)

    def note(self, text):
        self.notes.append(text)


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ([card((5, 2), (13, 0))], [(12, 9), (12, 6)]),
        ([card((7, 0), (13, 0))], [(12, 9), (12, 6)]),
        ([card((7, 5), (13, 0))], [(13, 0), (12, 9), (12, 6)]),
        ([card((8, 6), (13, 0)), card((6, 1), (13, 0))], [(12, 9), (12, 6)]),
        ([card((8, 6), (12, 7))], [(12, 6), (12, 9)]),
        ([card((3, 5), (11, 4))], []),
    ],
)
def test_only_cuda_releases_for_the_card_and_driver_are_tried(cards, expected):
    offered = map(cuda.release_of, ["cuda126_h98_0", "cuda130_he6_0", "cuda129_hec_0"])
    assert cuda.releases_to_try(offered, cards) == expected


def test_a_builds_oldest_card_is_read_from_its_library(tmp_path):
    assert cuda.oldest_compute(tmp_path) is None
    (tmp_path / "libggml-cuda.so").write_bytes(b"\x00ARCHS\x00800,860,890,1200,1210\x00")
    assert cuda.oldest_compute(tmp_path) == (8, 0)


@pytest.mark.slow  # for its 250 MB of downloads
@pytest.mark.parametrize(
    ("version", "compute", "usable"),
    [(7880, (8, 6), True), (7880, (7, 5), False), (6800, (5, 2), True)],
)
@pytest.mark.engine
def test_real_cuda_builds_are_judged_by_the_code_inside(version, compute, usable):
    installer = _Installer(f"llama.cpp =={version}", (card(compute, (13, 0)),), QUIET)
    assert bool(asyncio.run(installer.cuda_build())) == usable


@pytest.mark.engine
def test_a_card_that_no_build_supports_gets_the_cpu_build_and_a_warning(machine):
    progress = Recorder()
    kepler = replace(machine, gpus=(card((3, 0), (10, 2)),))
    prefix = install_engine(kepler, progress, version="7880")
    assert "-cpu" in prefix.name
    assert "No CUDA build" in progress.notes[0]
    assert progress.fractions[-1] == 1


@pytest.mark.engine
def test_an_unfinished_install_is_not_used_and_is_done_again(machine):
    prefix = install_engine(machine, version="b7880", cpu=True)
    (prefix / "eke-engine.json").unlink()
    (prefix / "bin" / "llama-server").unlink()
    assert installed_engines() == []
    assert install_engine(machine, version="7880", cpu=True) == prefix
    assert (prefix / "bin" / "llama-server").exists()


@pytest.mark.parametrize(("version", "message"), [("1", "has no llama.cpp"), ("x y", "a number")])
@pytest.mark.engine
def test_a_bad_version_is_bad_input(machine, version, message):
    with pytest.raises(BadInput, match=message):
        install_engine(machine, version=version, cpu=True)
