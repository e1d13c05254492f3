import json
import math
from types import SimpleNamespace

import pytest

from eke.engine import Server
from eke.measure import answers
from eke.measure.cases import Case
from eke.measure.replies import looped_tokens, work_of
from eke.measure.script import text_tokens
from eke.settings import Settings
from eke.tune.checks.validation import MAX_CACHE_DRIFT


def test_drift_is_the_divergence_from_the_reference():
    found = answers.drift([{1: 0.5, 2: 0.25}, {1: 0.9}], [{1: 0.25, 2: 0.5}, {1: 0.9}])
    assert (found.divergence, found.same_top) == (pytest.approx(math.log(2) / 8), 0.5)


def test_the_limit_lets_q8_0_pass_and_stops_q4_0_on_the_sample(packaged, sample):
    def read(cache):
        settings = Settings(context=512, kernels="eke", cache_k=cache, cache_v=cache)
        with Server(packaged, sample, settings) as server:
            text = text_tokens(server, "chat", 160)
            return answers.probabilities(server, text[:128], text[128:], lambda: 60)

    reference = read("f16")
    mild, coarse = (answers.drift(reference, read(cache)).divergence for cache in ("q8_0", "q4_0"))
    assert 0 < mild < MAX_CACHE_DRIFT < coarse


def test_patterns_are_checked_on_a_real_reply(packaged, sample):
    ask = {"prompt": "What is the capital of France?", "max_tokens": 12}
    with Server(packaged, sample, Settings(context=512, kernels="eke")) as server:

        def failure(**wanted):
            return answers.first_failure(server, [Case(**ask, **wanted)], lambda: 60)

        assert failure(expect="(?i)paris", reject="Rome") is None
        assert failure(expect="Rome") == "check 1: the reply lacks 'Rome'"
        assert failure(reject="Paris", name="geo") == "check geo: the reply has 'Paris'"


@pytest.mark.parametrize(
    ("calls", "fault"),
    [
        ([("read", {}), ("done", {"card": 7, "note": ""})], None),
        ([("read", {})], "never called done"),
        ([("read", {}), ("done", {"card": 8})], 'never called done with {"card": 7}'),
        ([("done", {"card": 7}), ("read", {})], "never called done"),
    ],
)
def test_a_model_that_skips_a_step_fails(calls, fault):
    """The replies are scripted, since no model that fits the tests can call tools."""
    script, seen = iter(calls), []

    def post(route, request, limit):
        seen.append(request["messages"][-1]["content"])
        name, arguments = next(script, (None, None))
        made = [{"function": {"name": name, "arguments": json.dumps(arguments)}}] if name else []
        return {"choices": [{"message": {"role": "assistant", "tool_calls": made}}]}

    tools = [{"type": "function", "function": {"name": name}} for name in ("read", "done")]
    steps = [{"name": "read", "result": "card 7"}, {"name": "done", "arguments": {"card": 7}}]
    case = Case(prompt="Go.", tools=tools, tool_calls=steps)
    found = answers.first_failure(SimpleNamespace(post=post), [case], lambda: 1)
    assert fault in found if fault else found is None
    assert "card 7" in seen


def test_a_looping_reply_earns_a_draft_nothing_and_a_copied_passage_does():
    passage = list(range(20))
    assert looped_tokens(passage, passage) == 0
    assert looped_tokens([], passage * 3) == 40
    assert looped_tokens(passage * 2, passage * 2) == 0

    timings = {"draft_n": 50, "draft_n_accepted": 45}
    document = {"tokens": passage * 3, "timings": timings}
    reply = SimpleNamespace(document=document, generated=60, prompt_seconds=1, generate_seconds=2)
    work = work_of([1, 2], 0, reply)
    assert (work.steps, work.step_seconds, work.accepted, work.drafted) == (19, 2, 5, 10)
