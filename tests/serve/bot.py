"""A chat bot that edits one message as its answer streams in, and a service that limits edits."""

import contextlib
import json
import math
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import openai

EDITS, FLOOD_WAIT = 20, 200


class Service(HTTPServer):
    """Past 20 edits in `minute` seconds it answers 429, and goes on doing so for 200 s."""

    def __init__(self, minute):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.minute, self.edits, self.text, self.blocked_until = minute, [], "", 0

    def edit(self, text):
        now = time.monotonic()
        if now > self.blocked_until and sum(now - t < self.minute for t in self.edits) >= EDITS:
            self.blocked_until = now + FLOOD_WAIT
        if now < self.blocked_until:
            wait = math.ceil(self.blocked_until - now)
            return 429, {"ok": False, "parameters": {"retry_after": wait}}
        self.edits.append(now)
        self.text = text
        return 200, {"ok": True}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, document = self.server.edit(asked["text"])
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())


@dataclass(frozen=True)
class Outcome:
    answer: str
    shown: str  # in the chat, at the end
    edits: int
    retry_after: int | None
    seconds: float


def converse(url, request, minute=60, headers=None):
    """The bot knows nothing of pacing. Once it is told to wait longer than it will, it gives up."""
    with contextlib.ExitStack() as stack:
        service = stack.enter_context(Service(minute))
        threading.Thread(target=service.serve_forever, daemon=True).start()
        stack.callback(service.shutdown)
        chat = stack.enter_context(httpx.Client(trust_env=False))
        client = stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", api_key="none"))
        answer, retry_after, started = "", None, time.monotonic()
        asked = {"model": "any", "stream": True, "extra_headers": headers}
        for chunk in client.chat.completions.create(**asked, **request):
            if text := chunk.choices and chunk.choices[0].delta.content:
                answer += text
                if retry_after is None:
                    edit = f"http://127.0.0.1:{service.server_port}/editMessageText"
                    reply = chat.post(edit, json={"text": answer}).json()
                    retry_after = reply.get("parameters", {}).get("retry_after")
        seconds = time.monotonic() - started
        return Outcome(answer, service.text, len(service.edits), retry_after, seconds)
