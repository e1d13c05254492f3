"""Checks of machines and engines. Firmware, sensors and cards are made up; engines are real."""

import json
import platform
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest

from eke.doctor import builds, check_machine, memory, processor, run, watch
from eke.engine import Server, open_engine
from eke.engine.binary import nccl
from eke.engine.binary.build_info import BuildInfo, read_build_info
from eke.engine.process.running import running_engines
from eke.hardware import Gpu, detect_machine, modules, power
from eke.hardware.abilities import abilities
from eke.hardware.sizes import GIB, MIB
from eke.hardware.telemetry import State
from eke.settings import Settings

pytestmark = pytest.mark.small_vocabulary

CPU = "sys/devices/system/cpu/"
FREQUENCY = CPU + "cpu0/cpufreq/"
PASCAL = Gpu("GeForce GTX 1060 6GB", 6 * GIB, (6, 1), (12, 4), "550.1")


def udev(*places, kind="DDR4", speed=3200):
    facts = {"SIZE": 16 * GIB, "TYPE": kind, "SPEED_MTS": 3200, "CONFIGURED_SPEED_MTS": speed}
    lines = [
        f"E:MEMORY_DEVICE_{i}_{key}={value}"
        for i, place in enumerate(places)
        for key, value in (facts | {"LOCATOR": place}).items()
    ]
    return {"run/udev/data/+dmi:id": "\n".join([*lines, "E:MEMORY_DEVICE_9_PRESENT=0"])}


def system(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def grave(findings):
    return sorted(finding.id for finding in findings if finding.severity != "info")


@pytest.fixture
def card(monkeypatch):
    def fake(**changes):
        answers = {
            "Init": None,
            "Shutdown": None,
            "SystemGetCudaDriverVersion": 12040,
            "DeviceGetCount": 1,
            "DeviceGetHandleByIndex": "card",
            "DeviceGetName": "GeForce RTX 2080 Ti",
            "DeviceGetCudaComputeCapability": (7, 5),
            "DeviceGetMemoryInfo": SimpleNamespace(total=22 * GIB, used=GIB, free=21 * GIB),
            "DeviceGetMaxPcieLinkGeneration": 3,
            "DeviceGetCurrPcieLinkGeneration": 3,
            "DeviceGetMaxPcieLinkWidth": 16,
            "DeviceGetCurrPcieLinkWidth": 16,
            "DeviceGetUtilizationRates": SimpleNamespace(gpu=97),
            "DeviceGetPcieThroughput": 0.066 * 16 * 985e6 / 1024,
        }
        for name, answer in (answers | changes).items():
            monkeypatch.setattr(pynvml, f"nvml{name}", lambda *_, answer=answer: answer)

    return fake


@pytest.mark.parametrize(
    ("files", "gb_per_s", "expected"),
    [
        (udev("P0 CHANNEL A DIMM 1", "P0 CHANNEL B DIMM 1"), 40, []),
        (udev("DIMM_A2", "DIMM_B2"), 40, []),
        (udev("Controller0-ChannelA-DIMM0", "Controller1-ChannelA-DIMM0"), 40, []),
        (udev("DIMM 1", "DIMM 2"), 40, []),
        (udev("ChannelA", kind="LPDDR5"), 40, []),
        (udev("DIMM 1", "DIMM 2"), 20, ["low-memory-bandwidth"]),
        (udev("DIMM_A1", "DIMM_A2"), 20, ["single-channel"]),
        (udev("ChannelB-DIMM0", "ChannelB-DIMM1"), 20, ["single-channel"]),
        (udev("DIMM 1"), 20, ["single-channel"]),
    ],
)
def test_bandwidth_against_the_modules(tmp_path, files, gb_per_s, expected):
    found = modules.memory_modules(system(tmp_path, files))
    assert grave(memory.check_bandwidth(gb_per_s * 1e9, found, 6, 0)) == expected
    assert "low-memory-bandwidth" not in grave(
        memory.check_bandwidth(gb_per_s * 1e9, found, 6, 0.9)
    )


def test_other_sources_of_modules_and_power_plans(monkeypatch, tmp_path):
    table = "Memory Device\n\tSize: 8 GB\n\tLocator: DIMM_A1\n\tType: DDR3\n\tSpeed: 1600 MT/s\n"
    table += "\tConfigured Memory Speed: 1333 MT/s\nMemory Device\n\tSize: No Module Installed\n"
    row = {"Capacity": 8 * GIB, "Speed": 1600, "ConfiguredClockSpeed": 1333}
    row |= {"SMBIOSMemoryType": 24, "DeviceLocator": "DIMM_A1", "BankLabel": None}
    for name, text in (("Linux", table), ("Windows", json.dumps([row]))):
        monkeypatch.setattr(platform, "system", lambda name=name: name)
        monkeypatch.setattr(modules, "output", lambda _, text=text: text)
        found = modules.memory_modules(tmp_path)
        assert found == [modules.Module(8 * GIB, "DDR3", 1333, 1600, "DIMM_A1")]
    assert "memory-underclocked" in [f.id for f in memory.check_bandwidth(9e9, found, 4, 0)]
    for name, text, count in [
        ("Windows", "GUID: a1841308-3541-4fab-bc81-f71556f20b4a (Energiesparmodus)", 1),
        ("Windows", "GUID: 381b4222-f694-41f0-9685-ff5bb260df2e (Balanced)", 0),
        ("Darwin", " lowpowermode         1", 1),
    ]:
        monkeypatch.setattr(platform, "system", lambda name=name: name)
        monkeypatch.setattr(power, "output", lambda _, text=text: text)
        assert len(power.power_limits()) == count


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({}, None),
        ({FREQUENCY + "scaling_driver": "acpi-cpufreq"}, "powersave governor"),
        ({FREQUENCY + "energy_performance_preference": "power"}, "save energy"),
        ({FREQUENCY + "scaling_max_freq": 1200000}, "capped at 1200 of 4000 MHz"),
        ({CPU + "intel_pstate/no_turbo": 1}, "turbo is off"),
    ],
)
def test_powersave_is_a_fault_only_where_it_holds_the_clock(tmp_path, changes, said):
    usual = {"scaling_governor": "powersave", "scaling_driver": "intel_pstate"}
    usual |= {"scaling_max_freq": 4000000, "cpuinfo_max_freq": 4000000}
    root = system(tmp_path, {FREQUENCY + name: text for name, text in usual.items()} | changes)
    found = list(processor.check_power(power.power_limits(root), on_battery=False))
    assert [said in finding.evidence for finding in found] == [True] * bool(said)


def test_swap_and_heat():
    roomy, tight = (32 * GIB, 20 * GIB), (32 * GIB, GIB)
    assert not list(memory.check_swap(4 * GIB, roomy, 0, 0))
    for signs in ((tight, 0, 0), (roomy, 50 * MIB, 0), (roomy, 0, GIB)):
        assert grave(memory.check_swap(4 * GIB, *signs)) == ["swapping"]
    states = State(cpu_celsius=80), State(cpu_celsius=96), State(cpu_throttled=True), State()
    assert [[f.id for f in processor.check_heat(state, "now")] for state in states] == [
        [],
        ["cpu-throttled"],
        ["cpu-throttled"],
        ["cpu-throttled-unchecked"],
    ]


def test_threads_beyond_the_cores_or_the_quota(packaged, tiny, machine):
    with Server(packaged, tiny, Settings(context=256, threads=3)) as server:
        running = [found for found in running_engines() if found.pid == server.process.pid]
    two, four = replace(machine, cores=2, threads=4), replace(machine, cores=4, threads=4)
    assert "has -t 3" in next(processor.check_threads(two, running, 2)).evidence
    assert not list(processor.check_threads(four, running, 4))
    assert "starts 32 threads" in next(processor.check_threads(two, [], 32)).evidence


@pytest.mark.parametrize(
    ("name", "compute", "expected"),
    [
        ("GTX 970", (5, 2), ""),
        ("Tesla P100", (6, 0), "fp16"),
        ("GTX 1060", (6, 1), "int8"),
        ("GTX 1660 Ti", (7, 5), "fp16 int8"),
        ("RTX 2080 Ti", (7, 5), "fp16 int8 int4"),
        ("RTX 3060", (8, 6), "fp16 bf16 int8 int4"),
        ("RTX 5090", (12, 0), "fp16 bf16 int8 fp8"),
    ],
)
def test_what_cards_accelerate(name, compute, expected):
    kinds = filter(abilities(name, compute).has, ("fp16", "bf16", "int8", "int4", "fp8"))
    assert " ".join(kinds) == expected


def test_a_healthy_card_and_a_sick_one(card, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "read_bandwidth", lambda *_: 40e9)
    monkeypatch.setattr(run, "present_engine", lambda *_: None)
    monkeypatch.setattr(run, "running_engines", list)  # other tests run theirs meanwhile
    bus = {"sys/bus/pci/devices/0/vendor": "0x10de", "sys/bus/pci/devices/0/class": "0x030000"}
    root = system(tmp_path, udev("DIMM_A2", "DIMM_B2") | bus)

    def faults():
        found = {f.id: f for f in check_machine(machine=detect_machine(), root=root)}
        return found, [
            name for name in grave(found.values()) if name not in ("swapping", "on-battery")
        ]

    card(DeviceGetCount=0)
    assert faults()[1] == ["driver-missing"]
    card()
    found, bad = faults()
    assert (
        bad,
        "no bf16; dp4a; tensor cores for fp16, int8, int4" in found["card-abilities"].evidence,
    ) == ([], True)
    card(
        SystemGetCudaDriverVersion=11040,
        DeviceGetCurrPcieLinkWidth=1,
        DeviceGetMemoryInfo=SimpleNamespace(total=22 * GIB, used=9 * GIB, free=13 * GIB),
        DeviceGetComputeRunningProcesses=[SimpleNamespace(pid=1 << 30, usedGpuMemory=8 * GIB)],
        DeviceGetCurrentClocksThrottleReasons=0x20,
    )
    found, bad = faults()
    assert bad == ["driver-too-old", "gpu-throttled", "narrow-pcie-link", "vram-held"]
    assert f"process {1 << 30} (8,192 MiB)" in found["vram-held"].evidence


def test_watching_gives_traffic_as_a_share_of_the_link(card):
    card()
    found = {finding.id: finding.evidence for finding in watch(1)[0]}
    assert "6.6% of its link on average" in found["link-has-room"]
    assert "97% busy on average, up to 1,024 MiB" in found["gpu-use"]
    card(DeviceGetCurrPcieLinkWidth=1)
    assert "link-saturated" in grave(watch(1)[0])


def test_a_real_engine_on_this_machine(eke, engine, machine):
    found = {f["id"]: f for f in eke.json("doctor", "--engine", engine.path)["findings"]}
    assert {"kernel-admitted", "engine"} <= found.keys()
    assert (
        "GB/s, measured"
        in found.get("low-memory-bandwidth", found.get("memory-bandwidth"))["evidence"]
    )
    assert ("engine-lacks-instructions" in found) == ("AVX2" not in engine.support.features)
    assert not {"debug-build", "debug-build-unchecked"} & found.keys()
    with_card = replace(machine, gpus=(PASCAL,))
    assert "engine-lacks-gpu" in grave(
        builds.check_build(engine, read_build_info(engine), with_card)
    )


def test_nccl_is_found_where_the_build_says(packaged, wrapped, tmp_path):
    folder, library = wrapped(""), tmp_path / "my cuda" / "libnccl.so.2"
    system(tmp_path, {"my cuda/own.c": 'char version[] = "NCCL version 2.21.5+cuda12.4";'})
    shared = ["gcc", "-shared", "-fPIC", library.with_name("own.c"), "-o"]
    subprocess.run([*shared, library, "-Wl,-soname,libnccl.so.2"], check=True)
    linked = ["-Wl,--no-as-needed", library, f"-Wl,-rpath,{library.parent}"]
    subprocess.run([*shared, folder / "libggml-cuda.so", *linked], check=True)
    assert nccl.loaded_by(replace(packaged, path=folder)) == nccl.Nccl(library, "2.21.5", 12)


def test_no_engine_is_installed_and_a_broken_one_is_a_finding(eke, home, wrapped, monkeypatch):
    monkeypatch.setenv("PATH", sys.prefix)
    assert "engine-unchecked" in [f["id"] for f in eke.json("doctor")["findings"]]
    assert not list(home.glob("engines/*"))
    open_engine(folder := wrapped('[ -n "$BROKEN" ] && kill -ILL $$'))
    monkeypatch.setenv("BROKEN", "since it was probed")
    done = eke("doctor", "--engine", folder)
    assert (done.returncode, done.stdout.splitlines()[0]) == (1, "error: engine-broken")


def test_a_debug_build_and_cuda_builds_that_do_not_suit(packaged, wrapped, machine, tmp_path):
    said = "build: 1 (a) with GNU 12 for Linux x86_64 (debug)\nCUDA : ARCHS = 800,860 | X = 1"
    folder = wrapped(f"echo '{said}'")
    (folder / "libggml-cuda.so").write_bytes(b"\0libcudart.so.13\0libnccl.so.2\0")
    traits = read_build_info(replace(packaged, path=folder))
    assert (traits.debug, traits.architectures, traits.cuda_major) == (True, ((8, 0), (8, 6)), 13)

    def faults(gpu):
        return set(grave(builds.check_build(packaged, traits, replace(machine, gpus=(gpu,)))))

    assert {"debug-build", "gpu-not-in-build"} <= faults(PASCAL)
    ampere = faults(replace(PASCAL, compute=(8, 6)))
    assert ("driver-too-old" in ampere, "gpu-not-in-build" in ampere) == (True, False)

    system(tmp_path, {"lib/libnccl.so.2": "NCCL version 2.21.5+cuda12.4"})
    found, four = next(nccl.installed([tmp_path])), replace(machine, gpus=(PASCAL,) * 4)
    for its, library, expected in [
        (traits, found, ["nccl-mismatch"]),
        (replace(traits, cuda_major=12), found, []),
        (traits, None, ["nccl-missing"]),
        (BuildInfo(has_cuda=True, nccl=False), found, ["nccl-missing"]),
    ]:
        assert grave(builds.check_nccl(its, four, library)) == expected
