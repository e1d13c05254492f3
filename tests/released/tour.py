"""Uses every command and route once, as a user does, and keeps what each one printed."""

import functools
import json
import re
import signal
import subprocess

from tests.command import Cli
from tests.lazytools.home import ASKED, TOOLS, calling, find, result, run
from tests.serve import puppet
from tests.serve.served import Served, conversation, until

ROUTES = "/eke /eke/page.js /eke/status /health /metrics /props /slots /v1/health /v1/models"
TURN = ["--depth", 256, "-p", 64, "-n", 4, "--attention", "stock"]
TURN += ["-t", 2, "-ub", 64, "-b", 64, "-ctk", "f16", "-ctv", "f16"]  # which leaves -fa to search
CALL = run("get_weather", location="Porto")


class Tour:
    def __init__(self, eke, engine, model, folder):
        self.eke, self.model, self.folder = eke, model, folder
        self.engine = puppet.install(engine, folder / "engine")
        # The puppet is today's code, whichever release starts it.
        script = self.engine / "llama-server"
        script.write_text(script.read_text().replace("\n", "\nunset PYTHONPATH\n", 1))
        self.documents, self.routes, self.metrics = {}, [], []

    def json(self, name, *words):
        done = self.eke(*words, "--json")
        assert done.stdout, done.stderr
        self.documents[name] = json.loads(done.stdout)
        return self.documents[name]

    def on_model(self, command, *words):
        return [command, self.model, "--engine", self.engine, *words]

    def serve(self):
        return Served(self.engine, self.model, "--lazy-tools")

    def store(self):
        """Leaves a sweep, a finished and a stopped tuning run, a conversation and a crash."""
        self._sweep()
        self.json("tune", *self.on_model("tune", *TURN, "-fa", "on"))
        self._stop_a_tuning_run()
        with self.serve() as server:
            self._crash_and_miss(server, 1)
            server.script(calling(find(query="rain forecast")), calling(CALL))
            reply = server.chat(ASKED, tools=TOOLS)
            self.messages = [*ASKED, reply["choices"][0]["message"], result(CALL)]

    def _sweep(self):
        self.json("sweep", *self.on_model("sweep", "-c", 256, "-ub", 128, "-n", 2, "-r", 1))

    def _crash_and_miss(self, server, seed):
        server.kill_engine()
        until(lambda: server.status()["crashes"])
        system, question = conversation(seed, 300)
        for time in ("09:15", "09:16"):
            server.script({"content": "Yes."})
            server.chat([system | {"content": f"It is {time}. {system['content']}"}, question])

    def _stop_a_tuning_run(self):
        argv = [*Cli.argv, *map(str, self.on_model("tune", *TURN))]
        heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # if ours is ignored
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(argv, preexec_fn=heed, **pipes) as process:
            trials = (line for line in process.stderr if line.startswith("Timing a turn"))
            assert next(trials) != next(trials)
            process.send_signal(signal.SIGINT)
            process.communicate()

    def read(self):
        """Returns what the commands that only read the stored data print."""
        return [
            self.json("history", "history"),
            self.json("history-sweep", "history", 1),
            self.json("history-tune", "history", 2),
            self.json("export", "export", 2),
            self.json("compare", "compare", 1, 1),
            self.json("cache-list", "cache", "list"),
        ]

    def go_on(self):
        """Goes on with the conversation and with the stopped run."""
        with self.serve() as server:
            server.script({"content": "Take one."})
            self.reply = server.chat(self.messages, tools=TOOLS)
            self.request, self.record = server.seen()[-1], server.last()
            self._crash_and_miss(server, 2)
            self.documents |= {"serve": server.started, "status": server.status()}
            replies = {route: server.http.get(route) for route in ROUTES.split()}
        self.routes = [route for route, reply in replies.items() if reply.status_code == 200]
        self.metrics = re.findall(r"# TYPE (eke_\w+)", replies["/metrics"].text)
        self.json("tune", *self.on_model("tune", *TURN))

    def run_the_rest(self):
        (request := self.folder / "request.json").write_text(
            json.dumps({"messages": self.messages, "tools": TOOLS[:2]})
        )
        (log := self.folder / "server.log").write_text("CUDA error: out of memory\n")
        engine = "--engine", self.engine
        self._sweep()
        self.json("history-tune", "history", 4)
        self.json("history-sweep", "history", 5)
        self.json("plan", *self.on_model("plan", "-c", 256, "--verify"))
        self.json("plan-gpu", "plan", self.model, "--gpu", "GTX 970", "--ram", "16G")
        self.json("doctor", "doctor", "--log", log)
        self.json("prompt", "prompt", request, "-m", self.model, *engine, "--against", request)
        self.json("template", *self.on_model("template"))
        self.json("report", "report", 2, "-o", self.folder / "report.html")
        self.json("twin", "twin", self.model, "-o", self.folder / "twin.gguf")
        self.json("engine-list", "engine", "list", *engine)
        self.json("engine-env", "engine", "env", *engine)
        self.json("engine-build", "engine", "build", "--backend", "cpu", "--dry-run")
        self.json("cache-clear", "cache", "clear")
        if "profile" in self.eke("--help").stdout.partition("Commands:")[2].split():
            self.json("profile", *self.on_model("profile", "-p", 16, "-n", 2))
