"""Devices from an engine's list and from NVML, both of which are faked here."""

from dataclasses import replace

import pytest

from eke.engine.logs import server_log
from eke.errors import BadInput
from eke.hardware import Gpu
from eke.hardware import processes as peak
from eke.hardware.sizes import GIB, MIB
from eke.plan import plan, survey
from eke.settings import Settings

LISTING = """Available devices:
  CUDA0: NVIDIA GeForce GTX 1060 6GB (6069 MiB, 4869 MiB free)
  Vulkan0: Intel(R) UHD Graphics 630 (CFL GT2) (11000 MiB, 9000 MiB free)
  Vulkan1: NVIDIA GeForce GTX 1060 6GB (6144 MiB, 4900 MiB free)
  BLAS: MKL (0 MiB, 0 MiB free)
"""
CARD = Gpu("NVIDIA GeForce GTX 1060 6GB", 6 * GIB, (6, 1), (12, 4))


@pytest.fixture
def listing(packaged):
    return replace(packaged, gpus=server_log.devices(LISTING))


def test_each_card_is_used_once_and_other_programs_count(listing, shape):
    found = survey(listing)
    (gpu,) = found.gpus
    assert (gpu.name, gpu.bandwidth, gpu.others) == ("CUDA0", 192e9, 1000 * MIB)
    made = plan(shape("llama-8b"), Settings(context=4096, gpu_layers=99), found)
    assert made.args[-2:] == ("-dev", "CUDA0")
    assert (made.ways_out[0].id, made.ways_out[0].fits) == ("other-programs", True)


def test_an_integrated_gpu_takes_its_memory_from_ram(listing, shape):
    given = Settings(context=4096, extra=("-dev", "Vulkan0"))
    gpu, ram = plan(shape("llama-8b"), given, survey(listing, given)).usages
    assert ram.need.process > gpu.used > 4 * GIB
    with pytest.raises(BadInput, match="Choose from: CUDA0, Vulkan0, Vulkan1, none"):
        survey(listing, Settings(extra=("-dev", "CUDA7")))


def test_without_an_engine_nvml_gives_the_cards(machine, monkeypatch):
    monkeypatch.setattr("eke.plan.devices.survey.nvidia_free_bytes", lambda: (5 * GIB,))
    (gpu,) = survey(machine=replace(machine, gpus=(CARD,))).gpus
    assert (gpu.total, gpu.others, gpu.compute) == (6 * GIB, GIB, (6, 1))


def test_a_card_that_the_engine_cannot_use_is_left_out_with_a_warning(packaged, machine):
    found = survey(packaged, machine=replace(machine, gpus=(CARD,)))
    assert (found.gpus, [finding.id for finding in found.findings]) == ((), ["engine-lacks-gpu"])


def test_a_cards_peak_is_counted_from_before_the_server(monkeypatch):
    readings = iter([(900,), (400,), (700,)])
    monkeypatch.setattr(peak, "nvidia_free_bytes", lambda: next(readings))
    watched = peak.Peak()
    for _ in range(2):
        watched.look(None)
    assert (watched.cards, watched.ram > 0) == ([500], True)


def test_capabilities_are_learned_from_each_build(engine):
    capabilities, new = engine.support.capabilities, "--load-mode" in engine.support.flags
    assert (capabilities.lean, capabilities.expert_cache, capabilities.blas) == (new, new, not new)
    assert (capabilities.draft_depth, capabilities.prompt_cache_mib) == (3 if new else 16, 8192)
    assert capabilities.checkpoints in (8, 32)


def test_threads_are_named_when_the_engine_would_take_more_than_the_container_has(
    packaged, machine, tiny
):
    greedy = replace(packaged, support=replace(packaged.support, default_threads=64))
    assert plan(tiny, None, survey(greedy)).settings.threads == machine.cores
