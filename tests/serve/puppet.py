"""A llama-server whose chat replies are scripted, since no test model can choose a tool.

It stands in front of a real one, which renders each prompt and computes it and the reply, so that
the token counts and the cache are real.
"""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from eke.engine.binary.probe import free_port
from eke.engine.client.prompts import CHAT, Prompt
from eke.prompting.templates import generated

# POST queues replies, and GET lists the requests. The gateway takes no slot for such a name.
ROUTE = "/puppet/props"


def install(engine, folder):
    """An engine folder that is a puppet whenever it serves."""
    folder.mkdir(parents=True, exist_ok=True)
    real, own = shlex.quote(str(engine.server)), shlex.join([sys.executable, "-P", __file__])
    (server := folder / "llama-server").write_text(
        f'#!/bin/sh\ncase "$*" in *--metrics*) exec {own} {real} "$@";; esac\nexec {real} "$@"\n'
    )
    server.chmod(0o755)
    return folder


class Real:
    def __init__(self, argv):
        argv[argv.index("--port") + 1] = str(port := free_port())
        subprocess.Popen([*argv, "--no-prefill-assistant"])
        key = {"Authorization": f"Bearer {os.environ['LLAMA_API_KEY']}", "Connection": "close"}
        url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=url, headers=key, trust_env=False, timeout=None)

    def post(self, route, body, limit=None):
        return self.http.post(route, json=body).raise_for_status().json()

    def tokenize(self, text, first=False):
        return self.post("/tokenize", {"content": text, "add_special": first})["tokens"]

    def speak(self, body, message):
        prompt, slot = Prompt(CHAT[0], body, self), {"id_slot": body.get("id_slot", 0)}
        whole = self.tokenize(generated(prompt, message), first=True)[:-2]
        first, second = (
            self.post("/completion", {"prompt": tokens, "n_predict": 1, **slot})["timings"]
            for tokens in (list(prompt.tokens), whole)
        )
        made = len(whole) - len(prompt.tokens) + 1
        return first | {"predicted_n": made, "predicted_ms": second["prompt_ms"]}


def deltas(message):
    yield {"role": "assistant", "content": None}
    for key in ("reasoning_content", "content"):
        text = message.get(key) or ""
        yield from ({key: text[i : i + 4]} for i in range(0, len(text), 4))
    for index, call in enumerate(message.get("tool_calls", ())):
        name, text = call["function"]["name"], call["function"]["arguments"]
        yield {"tool_calls": [call | {"index": index, "function": {"name": name, "arguments": ""}}]}
        for i in range(0, len(text), 4):
            yield {"tool_calls": [{"index": index, "function": {"arguments": text[i : i + 4]}}]}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        script, seen, real = self.server.script, self.server.seen, self.server.real
        if self.path == ROUTE:
            script += json.loads(data or "[]")
            return self.answer(200, json.dumps(seen).encode())
        if self.path in CHAT:
            seen.append(body := json.loads(data))
            with contextlib.suppress(ConnectionError):
                self.chat(body, script.pop(0))
            return None
        try:
            reply = real.http.request(self.command, self.path, content=data)
        except httpx.TransportError:
            return self.answer(503, b"{}")
        return self.answer(reply.status_code, reply.content)

    do_POST = do_GET

    def answer(self, status, data, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(data)

    def chat(self, body, step):
        """Beside a message's fields, a step may have `status`, `finish`, `pause` and `wait`."""
        if status := step.get("status"):
            return self.answer(status, b'{"error":{"message":"scripted refusal"}}')
        time.sleep(step.pop("wait", 0))
        pause, message = step.pop("pause", 0), {"role": "assistant", "content": ""}
        finish = step.pop("finish", "tool_calls" if "tool_calls" in step else "stop")
        timings = self.server.real.speak(body, message := message | step)
        asked, made = timings["cache_n"] + timings["prompt_n"], timings["predicted_n"]
        usage = {"prompt_tokens": asked, "completion_tokens": made, "total_tokens": asked + made}
        head = {"id": f"chat-{len(self.server.seen)}", "created": 1, "model": "puppet"}
        counts = {"usage": usage, "timings": timings}
        if not body.get("stream"):
            choice = {"index": 0, "finish_reason": finish, "message": message}
            whole = head | counts | {"object": "chat.completion", "choices": [choice]}
            return self.answer(200, json.dumps(whole).encode())
        self.answer(200, b"", "text/event-stream")
        steps = [*((delta, None) for delta in deltas(message)), ({}, finish)]
        chunks = [{"choices": [{"index": 0, "finish_reason": f, "delta": d}]} for d, f in steps]
        for chunk in [*chunks, {"choices": []} | counts]:
            chunk |= head | {"object": "chat.completion.chunk"}
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
            time.sleep(pause)
        return self.wfile.write(b"data: [DONE]\n\n")


if __name__ == "__main__":
    argv = sys.argv[1:]
    puppet = ThreadingHTTPServer(("127.0.0.1", int(argv[argv.index("--port") + 1])), Handler)
    puppet.script, puppet.seen, puppet.real = [], [], Real(argv)
    puppet.serve_forever()
