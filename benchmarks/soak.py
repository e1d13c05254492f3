"""Many clients, while the engine is killed and its snapshots are damaged."""

import itertools
import json
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx

from benchmarks.tables import table
from eke.engine.snapshots import prompt_cache
from eke.files import data_dir
from tests.serve.served import (
    GREEDY,
    LIKELIEST,
    SAME,
    Served,
    assistant,
    conversation,
    distance,
    likeliest,
    until,
    user,
)

CLIENTS, _TALKS, _TURNS = 8, 3, 5
_HUNG = 120  # seconds


def _messages(client, talk, turn):
    """Half of the clients share a system prompt."""
    system, first = conversation(f"{client} {talk}", 150)
    turns = ([assistant(f"Reply {n}."), user(f"{client} {talk} {n}", 30)] for n in range(turn))
    return [conversation("shared")[0] if client % 2 else system, first, *itertools.chain(*turns)]


def _ask(http, messages, streamed):
    """The first token's likeliest tokens, or None for an error that says so."""
    ask = GREEDY | LIKELIEST | {"messages": messages, "max_tokens": 3, "stream": streamed}
    reply = http.post("/v1/chat/completions", json=ask, timeout=_HUNG)
    if not streamed or reply.is_error:
        return None if "error" in reply.json() else likeliest(reply.json())
    *lines, last = reply.text.strip().split("\n\n")
    if last != "data: [DONE]":
        assert "error" in json.loads(last[6:]), last
        return None
    events = (json.loads(line[6:]) for line in lines if line.startswith("data: "))
    return likeliest(next(event for event in events if event["choices"][0].get("logprobs")))


def _damage(draw):
    states = list(prompt_cache.cache_folder().glob("*.state"))
    for state in draw.sample(states, min(4, len(states))):
        try:
            with state.open("r+b") as file:
                file.seek(draw.randrange(state.stat().st_size // 2))
                file.truncate() if draw.random() < 0.5 else file.write(bytes(2000))
        except FileNotFoundError:
            continue


def run(engine, model, requests, kills):
    keys = list(itertools.product(range(CLIENTS), range(_TALKS), range(_TURNS)))
    prompt_cache.clear()
    crashes, outcomes, memory = set(data_dir("crashes").iterdir()), [], []
    with Served(engine.path, model, "-c", 4096, "-np", 2) as server:
        truth = {
            k: likeliest(server.chat(_messages(*k), cache_prompt=False, **LIKELIEST)) for k in keys
        }

        def client(number):
            draw, turns = random.Random(number), Counter()
            for _ in range(requests // CLIENTS):
                turns[talk := draw.randrange(_TALKS)] += 1
                key = number, talk, turns[talk] % _TURNS
                try:
                    found = _ask(server.http, _messages(*key), draw.random() < 0.5)
                except httpx.TimeoutException:
                    outcomes.append("hung")
                    continue
                right = found and distance(truth[key], found) < SAME
                outcomes.append("right" if right else "wrong" if found else "error")

        with ThreadPoolExecutor(CLIENTS) as pool:
            clients, draw = pool.map(client, range(CLIENTS)), random.Random(0)
            for kill in range(1, kills + 1):
                until(lambda kill=kill: len(outcomes) >= kill * requests // (kills + 2), 3 * _HUNG)
                time.sleep(draw.random() / 10)
                _damage(draw)
                memory.append(server.status()["gateway_bytes"])
                killed = server.kill_engine(draw.choice([signal.SIGKILL, signal.SIGSEGV]))
                until(lambda killed=killed: server.status()["engine_pid"] not in (None, killed))
            list(clients)
        status = server.status()
    lines = (
        data_dir("logs") / f"serve-{httpx.URL(server.url).port}" / "requests.jsonl"
    ).read_text()
    return Counter(outcomes) | Counter(
        records=len(set(data_dir("crashes").iterdir()) - crashes),
        restored=sum(json.loads(line)["source"] == "disk" for line in lines.splitlines()),
        early=memory[len(memory) // 4],
        late=status["gateway_bytes"],
    )


def report(engines, twins, requests, kills=20):
    rows = []
    for name, kind in (("packaged", "hybrid"), ("new", "dense")):
        found = run(engines[name], twins[kind], requests, kills)
        counts = [found[key] for key in ("right", "wrong", "error", "hung", "restored", "records")]
        rows.append(
            [name, kind, *counts, f"{found['early'] / 1e6:.1f}", f"{found['late'] / 1e6:.1f}"]
        )
    heading = ["engine", "twin", "right", "wrong", "errors", "hung", "restored", "crash records"]
    heading += ["MB after a quarter", "at the end"]
    return table(f"{requests} requests, {kills} kills", heading, rows, names=2)
