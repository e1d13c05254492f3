"""Lazy tools on the Messages and Responses routes, through their makers' own clients."""

import json

import anthropic
import openai
import pytest

from eke.engine import Server
from eke.engine.client.prompts import CHAT, Prompt
from eke.lazytools.catalogue import Catalogue
from eke.serve.proxy.dialects import translate
from eke.settings import Settings
from tests.lazytools.home import ASKED, TOOLS, calling, find
from tests.prompting.thinker import thinker
from tests.serve.proxy.test_lazy_tools import PORTO, SCRIPT

SYSTEM, QUESTION = ASKED[0]["content"], ASKED[1]
FUNCTIONS = [tool["function"] for tool in TOOLS[:6]] + [
    tool["function"] for tool in TOOLS[6:] if tool["function"]["name"] in (PORTO[0], "set_timer")
]
PICTURE = "data:image/png;base64,AAAA"


class Messages:
    route, refusal = "/v1/messages", anthropic.APIStatusError

    def __init__(self, url):
        self.client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)

    @staticmethod
    def body(talk, functions=FUNCTIONS):
        tools = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
            for f in functions
        ]
        return {"model": "any", "max_tokens": 1, "system": SYSTEM, "messages": talk, "tools": tools}

    def ask(self, talk, stream, **more):
        """Its text, its calls, its counts, and the conversation with their results."""
        if stream:
            with self.client.messages.stream(**self.body(talk), **more) as events:
                reply = events.get_final_message()
        else:
            reply = self.client.messages.create(**self.body(talk), **more)
        uses, usage = [block for block in reply.content if block.type == "tool_use"], reply.usage
        assert reply.stop_reason == ("tool_use" if uses else "end_turn")
        results = [{"type": "tool_result", "tool_use_id": u.id, "content": "done"} for u in uses]
        cached = usage.cache_read_input_tokens
        return (
            "".join(block.text for block in reply.content if block.type == "text"),
            [(use.name, use.input) for use in uses],
            (usage.input_tokens + cached, usage.output_tokens, cached),
            [
                *talk,
                {"role": "assistant", "content": reply.content},
                {"role": "user", "content": results},
            ],
        )


class Responses:
    route, refusal = "/v1/responses", openai.APIError

    def __init__(self, url):
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    @staticmethod
    def body(talk, functions=FUNCTIONS):
        tools = [{"type": "function", **function} for function in functions]
        asked = {"instructions": SYSTEM, "input": talk, "tools": tools}
        return {"model": "any", "max_output_tokens": 1, **asked}

    def ask(self, talk, stream, **more):
        if stream:
            with self.client.responses.stream(**self.body(talk), **more) as events:
                heard = "".join(e.delta for e in events if e.type == "response.output_text.delta")
                reply = events.get_final_response()
            assert heard == reply.output_text
        else:
            reply = self.client.responses.create(**self.body(talk), **more)
        calls, usage = [item for item in reply.output if item.type == "function_call"], reply.usage
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": "done"}
            for call in calls
        ]
        return (
            reply.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            (usage.input_tokens, usage.output_tokens, usage.input_tokens_details.cached_tokens),
            [*talk, *reply.output, *results],
        )


def test_either_client_gets_ordinary_calls_and_keeps_the_cache(serve, puppet, tmp_path):
    server = serve("--lazy-tools", "--", *thinker(tmp_path, "forgetful"), engine=puppet)
    paced = {"extra_headers": {"X-Eke-Stream-Interval": "final"}}
    for api in (Messages(server.url), Responses(server.url)):
        sizes = set()
        for stream, more in [(False, {}), (True, {}), (True, paced)]:
            server.script(*SCRIPT, {"content": "Take one."})
            text, calls, counts, talk = api.ask([QUESTION], stream, **more)
            assert (text, calls) == (
                "Let me see.\n\nOn it.",
                [PORTO, ("set_timer", {"seconds": 60})],
            )
            assert (server.last()["route"], server.last()["lookups"]) == (api.route, 1)
            sizes.add(counts[:2])

            text, calls, (prompted, _, cached), _ = api.ask(talk, stream, **more)
            before, after = (body["messages"] for body in server.seen()[-2:])
            assert (text, calls, after[: len(before)]) == ("Take one.", [], before)
            assert [m["role"] for m in after[len(before) :]] == ["assistant", "tool", "tool"]
            assert cached > 0.95 * prompted
        assert len(sizes) == 1

        for stream in (False, True):
            server.script(calling(find("x")), {"status": 400})
            with pytest.raises(api.refusal, match="scripted refusal"):
                api.ask([QUESTION], stream)
        api.client.close()


def test_prompts_are_those_that_the_engine_would_make(engine, tiny, tmp_path):
    call, texts = {"name": "read_file"}, [{"type": "text", "text": text} for text in ("A ", "b")]
    blocks = [
        {"type": "thinking", "thinking": "Which one?", "signature": ""},
        {"type": "text", "text": "I will look."},
        {"type": "tool_use", "id": "a", "input": {}, **call},
    ]
    messages = [
        {"role": "user", "content": texts},
        {"role": "assistant", "content": blocks},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": texts}],
        },
    ]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "A b"}]},
        {"type": "reasoning", "summary": [], "content": [{"text": "Which one?"}]},
        {"type": "message", "role": "assistant", "content": "I will look."},
        {"type": "function_call", "call_id": "a", "arguments": "{}", **call},
        {"type": "function_call_output", "call_id": "a", "output": "done"},
    ]
    words = tuple(map(str, thinker(tmp_path, "forgetful")))
    with Server(engine, tiny, Settings(context=4096, extra=words)) as server:
        for api, talk in ((Messages, messages), (Responses, items)):
            body = api.body(talk, FUNCTIONS[:1])
            chat, _ = translate(api.route, json.dumps(body).encode())
            server.post(api.route, body)
            timings = server.post(CHAT[1], chat)["timings"]
            assert timings["cache_n"] >= len(Prompt(CHAT[1], chat, server).tokens) - 1, api


def chat_of(api, talk=(QUESTION,), **more):
    made = translate(api.route, json.dumps(api.body(talk) | more).encode())
    return made and made[0]


def test_choices_marks_and_pictures_carry_over():
    named = {"type": "function", "function": {"name": "read_file"}}
    one = {"type": "tool", "name": "read_file", "disable_parallel_tool_use": True}
    chat = chat_of(Messages, tool_choice=one, stop_sequences=["x"], extra_params={"seed": 7})
    assert [chat[key] for key in ("tool_choice", "parallel_tool_calls", "stop", "seed")] == [
        named,
        False,
        ["x"],
        7,
    ]
    flat = {"type": "function", "name": "read_file"}
    some = {"type": "allowed_tools", "mode": "auto", "tools": [flat]}
    assert chat_of(Responses, tool_choice=flat)["tool_choice"] == named
    assert chat_of(Responses, tool_choice=some)["tool_choice"]["allowed_tools"]["tools"] == [named]

    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    for api, part in [
        (Messages, {"type": "image", "source": source}),
        (Responses, {"type": "input_image", "image_url": PICTURE}),
    ]:
        first, *rest = api.body([])["tools"]
        talk, tools = (
            [{"role": "user", "content": [part]}],
            [first | {"defer_loading": True}, *rest],
        )
        chat = chat_of(api, talk, tools=tools)
        assert chat["messages"][1]["content"][0]["image_url"] == {"url": PICTURE}
        assert Catalogue.of(chat["tools"]).deferred == [first["name"]]

    stamped = "x-anthropic-billing-header: cc_version=2; cch={};Hello".format
    assert chat_of(Messages, system=stamped("a5145")) == chat_of(Messages, system=stamped("0bc11"))


@pytest.mark.parametrize("api", [Messages, Responses])
def test_a_stream_that_failed_is_not_called_complete(api):
    _, reply = translate(api.route, json.dumps(api.body([QUESTION])).encode())
    sent = '{"choices":[{"delta":{"content":"Hi"}}]}', '{"error":{"message":"No."}}', "[DONE]"
    events = reply.events("".join(f"data: {data}\n\n" for data in sent).encode())
    assert events.endswith(b'event: error\ndata: {"error":{"message":"No."},"type":"error"}\n\n')


def test_what_is_not_understood_is_left_to_the_engine():
    assert translate(Messages.route, b"[") is None
    assert chat_of(Messages, [{"role": "user", "content": 7}]) is None
    assert chat_of(Responses, [{"type": "item_reference", "id": "a"}]) is None
    assert chat_of(Responses, previous_response_id="resp_1") is None
