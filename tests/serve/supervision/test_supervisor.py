"""Crashes and hangs of real engines, and what follows them."""

import json
import os
import platform
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import openai
import psutil
import pytest

from benchmarks.reported_machines import MACHINES
from eke.engine.process import exit_codes
from eke.engine.process.rotating_log import RotatingLog
from eke.hardware import evidence
from eke.plan import plan
from eke.serve import Choice
from eke.serve.supervision import step_down
from eke.serve.supervision.watchdog import Watchdog
from eke.settings import Settings
from tests.serve.served import ENDLESS, conversation, until, user

pytestmark = pytest.mark.small_vocabulary


def records(home):
    return [json.loads(path.read_text()) for path in sorted(home.glob("crashes/*.json"))]


def is_working(server):
    return server.http.get("/slots").json()[0]["is_processing"]


def test_a_request_is_retried_once_and_a_broken_stream_ends_with_an_error(serve, engine, home):
    server = serve(engine=engine.path)
    until(lambda: server.status()["memory"])
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(server.chat, conversation(1, 2000), max_tokens=300)
        until(lambda: is_working(server))
        server.kill_engine(signal.SIGSEGV)
        assert slow.result()["usage"]["completion_tokens"] == 300
    assert server.last()["attempts"] == 2

    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    stream = client.chat.completions.create(
        model="m", messages=[user(1)], stream=True, extra_body={"ignore_eos": True}
    )
    next(stream)
    server.kill_engine()
    with pytest.raises(openai.APIError, match="died of SIGKILL"):
        list(stream)
    server.chat([user(2)])

    first, second = records(home)
    assert (first["version"], first["signal"], second["exit_code"]) == (1, "SIGSEGV", -9)
    assert (first["requests"][0]["tokens"] > 2000, first["requests"][0]["bytes"] > 9000) == (
        True,
        True,
    )
    assert first["memory"][-1]["engine_bytes"] > 0
    assert (bool(first["last_lines"]), second["out_of_memory"]) == (True, False)
    server.stop()
    assert next(home.glob("logs/serve-*/engine.log")).read_text().count("--slot-save-path") == 3
    assert len(serve().status()["crashes"]) == 2


@pytest.mark.slow
def test_a_request_that_dies_twice_gets_an_error_and_the_next_one_works(serve):
    server = serve()
    with ThreadPoolExecutor() as pool:
        doomed = pool.submit(server.http.post, "/completion", json=ENDLESS | {"stream": False})
        for crashes in (1, 2):
            until(lambda: is_working(server))
            server.kill_engine()
            until(lambda crashes=crashes: len(server.status()["crashes"]) == crashes)
        assert (doomed.result().status_code, "SIGKILL" in doomed.result().text) == (502, True)
    assert server.answers()


def test_a_hang_behind_a_healthy_engine_is_found_and_long_work_is_not_one(
    serve, engine, twin, home
):
    slowly = "-t", 1, "-ub", 2, "-c", 16384
    server = serve("--hang-after", 1, *slowly, engine=engine.path, model=twin("tiny-swa"))
    for words in (2000, 4000, 8000, 16000):  # until a prefill lasts well past --hang-after
        server.chat(conversation(words, words))
        if server.last()["seconds"] > 2:
            break
    assert server.last()["seconds"] > 2
    assert records(home) == []

    # Restoring from a pipe blocks the engine's main loop, and nothing else.
    os.mkfifo(home / "cache" / "prompts" / "pipe")
    with server.engine_client() as own:
        with pytest.raises(httpx.ReadTimeout):
            own.post("/slots/0?action=restore", json={"filename": "pipe"}, timeout=0.5)
        assert own.get("/health").status_code == 200
    assert server.answers()
    assert [(record["hung"], "did no work" in record["summary"]) for record in records(home)] == [
        (True, True)
    ]


def test_a_busy_engine_hangs_only_when_a_batch_takes_far_longer_than_any_before():
    clock = [0]
    watchdog = Watchdog(60, batch=2048, on_cpu=False, clock=lambda: clock[0])
    watchdog.saw_prefill(100, 10)

    def after(seconds, done, moved=0):
        clock[0] += seconds
        watchdog.saw_slots([{"is_processing": True, "n_prompt_tokens": done}])
        return watchdog.verdict(clock[0], moved)

    assert [after(900, done) for done in (2048, 2048, 4096, 4096)] == [None] * 4
    assert "finished no batch" in after(9000, 4096)
    assert after(1, 4096, moved=1 << 30) is None


def test_repeated_lack_of_memory_steps_down_and_says_so(serve, packaged, wrapped, home):
    dying = f"'{packaged.server}' \"$@\" & wait; echo 'what(): std::bad_alloc'; exit 134"
    never = 'echo "failed to allocate compute buffers"; exit 1'
    folder = wrapped(f'case "$*" in *"-c 4096"*"-ub 128"*) {never};; *"-c 4096"*) {dying};; esac')
    server = serve(engine=folder)
    for crashes in (1, 2):
        psutil.Process(until(lambda: server.status()["engine_pid"])).children()[0].kill()
        until(lambda crashes=crashes: len(records(home)) >= crashes)
        assert server.answers()
    assert [(r["out_of_memory"], r["loaded"]) for r in records(home)] == [(True, True)] * 2 + [
        (True, False)
    ]
    assert "stepping down to a safer plan: -ub 128" in server.said
    assert "stepping down to a safer plan: -c 2048" in server.said
    assert server.http.get("/props").json()["default_generation_settings"]["n_ctx"] == 2048


def test_a_card_first_gets_less_to_hold_at_loading_and_less_context_later(tmp_path, monkeypatch):
    stock = MACHINES["GTX 1060"].inventory(tmp_path)
    rig, model = stock.rigs[1, None, None], stock.models[0]
    monkeypatch.setattr(step_down, "survey", lambda *_: rig)
    now = plan(model, Settings(context=32768), rig).settings
    choice = Choice(stock.engines[1], model, now, Settings(), "")
    assert step_down.safer(choice, now, loaded=False).n_cpu_moe > now.n_cpu_moe
    assert step_down.safer(choice, now, loaded=True) == replace(now, context=16384)
    fixed = replace(choice, asked=Settings(context=32768))
    assert step_down.safer(fixed, now, loaded=True).context == 32768


@pytest.mark.slow
def test_restarts_back_off_and_requests_wait_through_them(serve, wrapped, tmp_path, home):
    server = serve(engine=wrapped(f"[ -e '{tmp_path}/broken' ] && exit 3"))
    (tmp_path / "broken").touch()
    server.kill_engine()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.answers)
        times = [until(lambda n=n: len(records(home)) >= n and time.monotonic()) for n in (3, 4)]
        assert server.http.get("/health").status_code == 503
        (tmp_path / "broken").unlink()
        assert waiting.result()
    assert times[1] - times[0] > 0.8  # the third pause is four times the first
    assert "exited with status 3 while loading" in records(home)[-1]["summary"]


def test_an_engine_that_never_loads_ends_the_command_and_leaves_a_record(eke, wrapped, tiny, home):
    at_last = f"mkdir '{home}/lost its reason' 2>&- || echo 'error: no such device'"
    folder = wrapped(f'case "$*" in *--metrics*) {at_last}; exit 1;; esac')
    done = eke("serve", tiny.path, "--engine", folder, "--port", 0, "--kernels", "stock")
    assert (done.returncode, "no such device" in done.stderr.splitlines()[-1]) == (1, True)
    assert len(records(home)) == 1


def test_a_log_rotates_and_is_never_truncated(tmp_path):
    for start in (0, 20):
        log = RotatingLog(tmp_path / "engine.log", max_bytes=100)
        for number in range(start, start + 20):
            log.write(f"line {number}")
        log.close()
    files = sorted(tmp_path.iterdir(), reverse=True)
    assert len(files) > 2
    assert "".join(path.read_text() for path in files) == "".join(f"line {n}\n" for n in range(40))


def test_the_systems_evidence_is_picked_out(tmp_path, monkeypatch):
    """The texts are written after the formats of Linux and Windows, and were not captured."""
    (events := tmp_path / "memory.events").write_text("oom 1\noom_kill 1\n")
    log, now = evidence.SystemLog("llama-server", [tmp_path]), int(time.monotonic())
    events.write_text("oom 2\noom_kill 2\n")
    lines = [
        f"[{max(0, now - 9)}.1] NVRM: Xid (PCI:0000:01:00): 13, long ago",
        f"[{now}.2] Out of memory: Killed process 42421 (other)",
        f"[{now}.3] Out of memory: Killed process 4242 (llama-server)",
    ]
    monkeypatch.setattr(evidence, "_output", lambda argv: "\n".join(lines))
    cgroup, kernel = log.evidence(4242)
    assert (cgroup[:16], kernel[-19:]) == ("cgroup: 1 killed", "4242 (llama-server)")

    lines = ["Event[0]:", " Faulting application name: llama-server.exe", "Event[1]:", " other.exe"]
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    assert log.evidence(4242)[0] == "event log: Faulting application name: llama-server.exe"
    assert exit_codes.describe_exit(0xC0000409) == "exited with 0xc0000409"
    assert "generic abort" in exit_codes.meaning(0xC0000409)
