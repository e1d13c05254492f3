"""What is read beside a trial, and what is concluded from it. The card is a fake."""

import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pynvml
import pytest

from eke.hardware.telemetry import CardState, State, Watch
from eke.tune.checks.conditions import conditions, link


def test_a_card_is_read_as_far_as_it_answers(monkeypatch):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    fakes = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: 1,
        "DeviceGetHandleByIndex": lambda _: "card",
        "DeviceGetName": lambda _: "GTX 970",
        "DeviceGetMemoryInfo": lambda _: SimpleNamespace(used=3 << 30, free=1 << 30),
        "DeviceGetClockInfo": unsupported,
        "DeviceGetTemperature": lambda *_: 91,
        "DeviceGetCurrentClocksThrottleReasons": lambda _: 0x04 | 0x20,  # power cap, heat
        "DeviceGetCurrPcieLinkGeneration": lambda _: 2,
        "DeviceGetCurrPcieLinkWidth": lambda _: 4,
        "DeviceGetPcieThroughput": lambda _, way: 1e9 / 1024 * way,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", fake)
    with Watch(os.getpid()) as watch:
        pass
    assert watch.state.cards == (
        CardState(
            name="GTX 970",
            celsius=91,
            used_bytes=3 << 30,
            free_bytes=1 << 30,
            pcie_bytes_per_s=1e9,
            pcie_share=0.5,
            pcie_mean_share=0.5,
            throttled=("heat",),
        ),
    )


def test_another_programs_load_and_the_cpus_own_throttle_count_are_seen(tmp_path):
    counter = tmp_path / "cpu0/thermal_throttle/core_throttle_count"
    counter.parent.mkdir(parents=True)
    counter.write_text("3\n")
    hold = "x = b'x' * (100 << 20); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold], **pipes) as watched:
        watched.stdout.readline()
        spin = f"import time\nwhile time.time() < {time.time() + 1}: pass"
        with Watch(watched.pid, tmp_path) as watch:
            subprocess.run([sys.executable, "-c", spin], check=True)
            counter.write_text("4\n")
        watched.communicate(b"\n")
    assert watch.state.other_load > 0.2 / os.cpu_count()
    assert watch.state.ram_bytes > 100 << 20
    assert watch.state.cpu_throttled


@pytest.mark.parametrize(
    ("states", "drift", "expected"),
    [
        ([State(cpu_mhz=4000, cpu_celsius=70, other_load=0.02)] * 6, 1.05, []),
        ([State(cpu_celsius=95)], 2.5, ["cpu-throttled", "drift"]),
        ([State(cpu_mhz=mhz) for mhz in (4000, 3900, 2500)], 1, ["cpu-throttled"]),
        ([State(other_load=0.5)], 1, ["busy-machine"]),
        ([State(cards=(CardState(name="x", throttled=("heat",)),))], 1, ["gpu-throttled"]),
    ],
)
def test_throttling_and_drift_are_flagged(states, drift, expected):
    assert [finding.id for finding in conditions(states, drift)] == expected


@pytest.mark.parametrize(
    ("share", "verdict"), [(0.08, "link-has-room"), (0.7, "link-saturated"), (None, "link-unknown")]
)
def test_whether_the_link_is_the_limit(share, verdict):
    assert link([State(cards=(CardState(name="x", pcie_share=share),))]).id == verdict
