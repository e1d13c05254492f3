import signal
import subprocess
import time

import psutil
import pytest

from eke.engine import Server, open_engine
from eke.engine.client.server import Refused
from eke.engine.logs import diagnosis, server_log
from eke.engine.process.child import LOAD_TRIES, describe_exit, run
from eke.errors import BadInput, EngineError, EngineTimeout
from eke.settings import Settings

pytestmark = pytest.mark.small_vocabulary

SMALL = Settings(context=512)


def gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(alive, processes))


def test_listens_on_loopback_only_whatever_the_environment_says(engine, tiny, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_HOST", "0.0.0.0")
    monkeypatch.setenv("LLAMA_API_KEY", "secret")
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:9")
    with Server(engine, tiny, SMALL) as server:
        sockets = psutil.Process(server.process.pid).net_connections()
        assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}
        assert server.tokenize("Hello")
    assert "system_info" in server.process.log_path.read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_engine_and_its_children_die_with_eke(eke, wrapped, tiny, home, number):
    folder = wrapped("sleep 600 &")
    argv = [*eke.argv, "sweep", tiny.path, "--engine", folder, "--kernels", "stock", "-r", "1000"]

    def as_in_a_terminal():  # a background job inherits an ignored SIGINT
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(
        argv, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal
    ) as parent:
        next(line for line in parent.stderr if line.startswith("Pass 1"))
        family = psutil.Process(parent.pid).children(recursive=True)
        assert {"llama-server", "sleep"} <= {process.name() for process in family}
        parent.send_signal(number)
        assert "Traceback" not in parent.stderr.read()
    assert gone(family)
    assert parent.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert any((home / "cache" / "snapshots").iterdir()) == (number == signal.SIGKILL)


def test_a_hung_request_ends_at_its_time_limit(packaged, tiny):
    with Server(packaged, tiny, SMALL) as server:
        psutil.Process(server.process.pid).suspend()
        with pytest.raises(EngineTimeout, match="on one request"):
            server.complete([100], 1, limit=0.5)
        assert server.process.ended()


def test_a_hung_load_or_command_ends_at_its_time_limit(wrapped, tiny):
    hanging = open_engine(wrapped('case "$*" in *" -c "*) sleep 600;; esac'))
    with pytest.raises(EngineTimeout, match="loading the model"):
        Server(hanging, tiny, SMALL, limit=0.5)
    with pytest.raises(EngineTimeout, match="waiting"):
        run(["sleep", "600"], {}, "waiting", limit=0.2)


def test_a_death_names_its_signal_and_log(packaged, tiny):
    with Server(packaged, tiny, SMALL) as server:
        psutil.Process(server.process.pid).kill()
        with pytest.raises(EngineError, match="died of SIGKILL during a request") as caught:
            server.tokenize("Hello")
    assert str(server.process.log_path) in str(caught.value)
    assert describe_exit(3221226505) == "exited with 0xc0000409"


def test_a_refusal_leaves_the_server_running(engine, tiny):
    with Server(engine, tiny, SMALL) as server:
        with pytest.raises(Refused, match="exceeds the available context"):
            server.complete([100] * 600, 1)
        assert server.complete([100], 3).generated == 3


def test_the_engines_own_complaint_is_passed_on(engine, tiny):
    with pytest.raises(BadInput, match="invalid argument: --nonsense"):
        Server(engine, tiny, Settings(extra=("--nonsense",)))
    with pytest.raises(EngineError, match=r"while loading the model: .*absent\.gguf"):
        Server(engine, tiny, Settings(context=512, extra=("--mmproj", "absent.gguf")))


@pytest.mark.parametrize(("silent", "said"), [(2, "no such device"), (9, "it gave no reason")])
def test_a_load_that_lost_its_reason_is_made_again(wrapped, tiny, tmp_path, silent, said):
    folder = wrapped(
        f"""case "$*" in *" -c 512"*)
        echo >> '{tmp_path}/tries'; echo "0.00.046.854 I srv start: binding port"
        [ $(wc -l < '{tmp_path}/tries') -gt {silent} ] && echo "error: no such device"
        exit 1;; esac"""
    )
    with pytest.raises(EngineError, match=said):
        Server(open_engine(folder), tiny, Settings(context=512))
    assert (tmp_path / "tries").read_text() == "\n" * min(silent + 1, LOAD_TRIES)


@pytest.mark.parametrize(
    ("cause", "starved"),
    [
        ("CUDA error: the resource allocation failed", True),
        ("Requested buffer size exceeds device buffer size limit", True),
        ("what():  std::bad_alloc", True),
        ("failed to allocate graph", True),
        ("GGML_ASSERT(x) failed", False),
    ],
)
def test_a_trial_is_judged_by_the_logs_rules_too(cause, starved):
    assert (
        diagnosis.out_of_memory(f"llama.cpp died of SIGABRT during a request: {cause}.") == starved
    )


@pytest.mark.parametrize(("flash", "on"), [(None, True), ("on", True), ("off", False)])
def test_the_log_says_whether_flash_attention_is_on(engine, tiny, flash, on):
    with Server(engine, tiny, Settings(context=512, flash_attn=flash)) as server:
        assert server_log.flash_attention_on(server.process.log()) == on


def test_a_build_whose_flash_attention_is_a_bare_switch(build, tiny):
    for flash, on in ((None, False), ("on", True), ("off", False)):
        with Server(build("ancient"), tiny, Settings(context=512, flash_attn=flash)) as server:
            assert server_log.flash_attention_on(server.process.log()) == on
