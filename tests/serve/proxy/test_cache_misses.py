"""Each miss has its cause, its place and its cost, and a hit has none."""

import json

import pytest
from playwright.sync_api import expect

from eke.prompting import scripts
from eke.prompting.times import is_time
from tests.browser import chromium
from tests.lazytools.home import TOOLS
from tests.prompting.thinker import thinker
from tests.serve.served import assistant, said, text, user

BRIEF = {"max_tokens": 1, "ignore_eos": False}  # newer builds refuse that beside tools


def system(content):
    return {"role": "system", "content": content}


def missed(server, messages, **more):
    """The miss that this request had, with its reply."""
    before = server.status()["misses"]
    reply = server.chat(messages, **BRIEF | more)
    new = [miss for miss in server.status()["misses"] if miss not in before]
    assert len(new) <= 1
    return new and new[0] | {"reply": reply}


@pytest.mark.parametrize(
    "preset", ["tiny-dense", pytest.param("tiny-hybrid", marks=pytest.mark.slow)]
)
def test_what_a_client_changes(serve, engine, twin, preset, home):
    server, rules = serve(engine=engine.path, model=twin(preset)), text("rules", 200)
    talk = [
        system(f"Now: 2031-04-05 09:15. {rules}"),
        user(1, 150),
        assistant("Yes."),
        user(2, 150),
    ]
    tools = TOOLS[:3]
    assert not missed(server, talk[:2], tools=tools)
    assert not missed(server, talk, tools=tools)
    assert not missed(server, talk, tools=tools)
    for city in ("Paris", "Rome"):
        question = {"role": "user", "content": f"Tell me of {city}. {text(3, 40)}"}
        assert not missed(server, [talk[0], question], tools=tools)

    talk = [system(f"Now: 2031-04-05 09:16. {rules}"), *talk[1:], assistant("No."), user(4, 99)]
    miss = missed(server, talk, tools=tools)
    timings = miss["reply"]["timings"]
    assert (miss["cause"], "messages[0], at character 20" in miss["evidence"]) == (
        "timestamp",
        True,
    )
    assert miss["token"] == 21 >= timings["cache_n"]
    assert 99 < timings["prompt_n"] - miss["tokens"] < 130  # the last message had to be computed
    share = miss["tokens"] / timings["prompt_n"]
    assert miss["seconds"] == pytest.approx(share * timings["prompt_ms"] / 1000, abs=0.001)

    def edited(index, content):
        return [*talk[:index], talk[index] | {"content": content}, *talk[index + 1 :]]

    for cause, place, messages, order in [
        ("reordered-tools", "tools[1]", talk, (0, 2, 1)),
        ("changed-tools", "3 before, 2 now", talk, (1, 2)),
        ("edited-history", "messages[1], at character 0", edited(1, text(5, 150)), (0, 1, 2)),
        ("edited-history", "removed, from messages[1]", [talk[0], *talk[3:]], (0, 1, 2)),
        (
            "edited-history",
            "inserted as messages[3]",
            [*talk[:3], system("Psst."), *talk[3:]],
            (0, 1, 2),
        ),
        ("changed-system-prompt", "messages[0]", edited(0, f"Be brief. {rules}"), (0, 1, 2)),
    ]:
        server.chat(talk, tools=tools, **BRIEF)
        miss = missed(server, messages, tools=[tools[i] for i in order])
        assert (miss["cause"], place in miss["evidence"]) == (cause, True), miss

    assert 'eke_cache_misses_total{cause="timestamp"} 1.0' in server.http.get("/metrics").text
    with chromium(f"{server.url}/eke") as (page, _):
        expect(page.locator("#misses")).to_contain_text("timestamp from token 21, costing")
        expect(page.locator("#causes")).to_contain_text("reordered-tools")
    logs = {path.name: path.read_text() for path in home.glob("logs/serve-*/*")}
    assert "Cache miss (timestamp) from token 21" in logs["gateway.log"]
    assert json.loads(logs["misses.jsonl"].splitlines()[0])["version"] == 1
    assert not [name for name, log in logs.items() if "09:16." in log or rules[:30] in log]


@pytest.mark.parametrize(
    ("old", "new", "time"),
    [
        ("Sat Dec 26 11:17", "Sun Dec 27 11:17", True),
        ("12/26/26", "12/27/26", True),
        ("3 PM", "4 PM", True),
        ("26 December", "27 December", True),
        ("20261226T101500Z", "20261226T101501Z", True),
        ("2026年12月26日", "2026年12月27日", True),
        ("time: 1798280000", "time: 1798280009", True),
        ("Hi", "Hi [09:15]", True),
        ("market 5 GB", "market 6 GB", False),
        ("order 1234567890", "order 1234567891", False),
        ("At 9:15 be kind", "At 9:15 be brief", False),
    ],
)
def test_what_counts_as_a_time(old, new, time):
    assert is_time(f"Note. {old}", f"Note. {new}") == time


@pytest.mark.small_vocabulary
def test_what_the_server_loses(serve):
    server = serve("--cache-size", 0, "--cache-ram", 0)
    talk = [user(1, 300)]
    talk += [assistant(said(server.chat(talk, max_tokens=1))), user(2)]
    assert not missed(server, [user(3, 300)])
    miss = missed(server, talk)
    assert (miss["cause"], miss["tokens"] > 290) == ("eviction", True)
    assert miss["evidence"] == "Another conversation took the slot, and the cache on disk is off."
    server.kill_engine()
    assert missed(server, talk)["evidence"].startswith("The engine restarted")
    stranger = [user(4, 300), assistant("Yes."), user(5)]
    assert missed(server, stranger)["cause"] == "unseen"

    for minute in (15, 16):
        server.http.post(
            "/completion", json={"prompt": f"9:{minute} {text(6, 99)}", "n_predict": 1}
        )
    assert server.status()["misses"][-1]["cause"] == "timestamp"


def test_what_happens_to_replies(serve, puppet, tmp_path):
    server = serve("--", *thinker(tmp_path, "forgetful"), engine=puppet)
    talk = scripts.conversation(4, tools=True, thinking=True)

    def ask(end, messages=talk):
        server.script(talk[end])
        return missed(server, messages[:end], tools=scripts.TOOLS)

    assert not ask(2) and not ask(4)
    miss = ask(6)
    assert miss["evidence"] == "The template dropped the thinking of messages[2]."
    assert (miss["cause"], "eke template" in miss["advice"]) == ("dropped-thinking", True)
    silent = [*talk[:6], talk[6] | {"reasoning_content": ""}, *talk[7:]]
    assert ask(8, silent)["evidence"] == "The client dropped the thinking of messages[6]."
    silent[8] = talk[8] | {"reasoning_content": "Other. " * 20}
    assert ask(10, silent)["cause"] == "changed-reply"
