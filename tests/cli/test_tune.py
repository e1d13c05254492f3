"""`eke tune` end to end on real llama.cpp. Which rival is faster is for benchmarks to show."""

import time
from pathlib import Path

import httpx
import pytest

from eke.engine import logs
from eke.engine.probe import free_port
from eke.engine.process import Process
from eke.store import History

TURN = ["--depth", 256, "-p", 128, "-n", 8]


@pytest.mark.parametrize(
    "engine", ["packaged", pytest.param("new", marks=pytest.mark.native)], indirect=True
)
def test_tunes_the_sample_and_stores_everything(eke, engine, sample, machine):
    found = eke.json("tune", sample.path, "--engine", engine.path, *TURN, "--budget", 30)
    assert found["command"][:3] == [str(engine.server), "-m", str(sample.path)]
    assert not {"--host", "--port"} & set(found["command"])
    for side in (found["baseline"], found["best"]):
        assert side["turn_seconds"] == pytest.approx(128 / side["speed_pp"] + 8 / side["speed_tg"])
    changed = {k: v for k, v in found["baseline"]["settings"].items() if v}
    assert changed == {"context": 4096, "slots": 1, "attention": "stock"}

    with History() as history:
        trials, profile = history.trials(found["run"]), history.profile(sample, machine)
    on_kernel = next(t for t in trials if t.settings.attention == "eke")
    report = logs.kernel_report(Path(on_kernel.log).read_text(errors="replace"))
    assert {path[0] for path in report.ran} >= {"prefill", "decode"}
    assert len(trials) >= 2 * sum(step["pairs"] for step in found["steps"] + found["rejected"]) > 0
    assert profile.measurement.turn_seconds == found["best"]["turn_seconds"]
    assert ("GGML_BACKEND_PATH" in found["env"]) == (profile.settings.attention == "eke")


def test_the_printed_command_serves_on_the_kernel(eke, engine, twin):
    options = ["--engine", engine.path, "--attention", "eke", "-t", 2, "-ub", 64, "-ctk", "f16"]
    done = eke("tune", twin("tiny-hybrid").path, *options, *TURN)
    assert "winner against baseline" in done.stdout
    port = free_port()
    with (
        Process(["sh", "-c", f"{done.stdout.splitlines()[-1]} --port {port}"], {}) as shell,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        for _ in range(600):
            try:
                reply = client.post("/completion", json={"prompt": "Hi", "n_predict": 4})
                if reply.status_code == 200:
                    break
            except httpx.ConnectError:
                assert not shell.ended(), shell.log()
            time.sleep(0.1)
        assert reply.json()["tokens_predicted"] == 4
        assert logs.kernel_report(shell.log()).ran


def test_a_candidate_that_crashes_is_a_result(eke, wrapped, tiny):
    folder = wrapped('case "$*" in *q8_0*) echo "GGML_ASSERT(x) failed"; kill -ABRT $$;; esac')
    options = ["--engine", folder, "--attention", "stock", "-fa", "on", "-t", 2]
    found = eke.json("tune", tiny.path, *options, *TURN)
    tried = {step["change"]: step for step in found["steps"] + found["rejected"]}
    assert set(tried) == {"q8_0 cache", "ubatch 64"}
    assert tried["q8_0 cache"]["verdict"] == "failed"
    assert "died of SIGABRT while loading the model: GGML_ASSERT" in tried["q8_0 cache"]["detail"]
    with History() as history:
        assert [t.status for t in history.trials(found["run"])].count("failed") == 1


def test_an_engine_without_the_kernel_is_tuned_on_stock(eke, build, tiny):
    found = eke.json("tune", tiny.path, "--engine", build("ancient").path, "-t", 2, *TURN)
    assert found["env"] == {}
    assert "Using stock attention: the kernel refuses" in found["findings"][0]["evidence"]
    assert "flash attention on" in [step["change"] for step in found["steps"] + found["rejected"]]


@pytest.mark.parametrize(
    ("status", "words", "message"),
    [
        (2, "--depth 40000", "Lower --depth"),
        (2, "--depth 2048 -c 2048", "needs -c 2690"),
        (2, "--budget 0", "the budget"),
        (2, "-ctk q3", "no cache type"),
        (2, "-- --nonsense", "invalid argument: --nonsense"),
        (1, "--depth 30000 --budget 2 --attention stock", "The budget ran out"),
    ],
)
def test_a_run_that_cannot_work_says_why(eke, packaged, tiny, status, words, message):
    assert message in eke.error(
        status, "tune", tiny.path, "--engine", packaged.path, *words.split()
    )
