"""What the gateway adds, against the same engine process asked directly."""

from statistics import median

import psutil

from benchmarks.restarts import CONTEXT, stream
from benchmarks.tables import ratio, table
from tests.serve.served import Served, assistant, conversation, user

_STEPS = 128


def _outside(turn):
    """The milliseconds to the first token that were not the engine's prefill."""
    return 1000 * turn.first - turn.timings["prompt_ms"]


def _warm_turns(server, direct, words, rounds):
    """A conversation that goes on by short turns, each one sent by both ways in turn."""
    talk, added = conversation(1, words), []
    reply = stream(server.http, talk, max_tokens=2)
    for number in range(rounds):
        talk += [assistant(reply.text), user(number, 4)]
        reply = stream(server.http, talk, max_tokens=2)
        added.append(_outside(reply) - _outside(stream(direct, talk, max_tokens=2)))
    return f"{median(added):.1f}", f"{sorted(added)[len(added) * 9 // 10]:.1f}"


def _decode(server, direct, rounds):
    seconds, gateway = {server.http: [], direct: []}, psutil.Process(server.process.pid)
    before = sum(gateway.cpu_times()[:2])
    for number in range(rounds):
        for client in list(seconds)[:: -1 if number % 2 else 1]:
            turn = stream(client, [user(1)], max_tokens=_STEPS + 1)
            seconds[client].append(turn.last - turn.first)
    share = (sum(gateway.cpu_times()[:2]) - before) / sum(seconds[server.http])
    speed = _STEPS / median(seconds[direct])
    return f"{speed:.0f}", ratio(*seconds.values(), "{:.3f}"), f"{share:.1%}"


def report(engine, sample, twins, rounds):
    rows = []
    for name, model, words in (("sample", sample, 4950), ("hybrid twin", twins["hybrid"], 1950)):
        with Served(engine.path, model, "-c", CONTEXT) as server, server.engine_client() as direct:
            direct.headers["Connection"] = "close"  # or it may close one just as it is used again
            decode = _decode(server, direct, rounds)
            warm = _warm_turns(server, direct, words, min(rounds, 40))
            rows.append([name, *warm, *decode, f"{server.status()['gateway_bytes'] / 1e6:.0f}"])
    heading = ["model", "first token, median ms", "90th percentile", "decode t/s"]
    heading += ["decode's time", "gateway's use of a core", "its memory, MB"]
    return table("What the gateway adds", heading, rows)
