"""Runs the `eke` command in a process of its own, as a user does."""

import json
import multiprocessing
import multiprocessing.forkserver
import os
import subprocess
import sys
import tempfile
from pathlib import Path

TIME_LIMIT = 600
# None of these may read a variable that tests set while it is imported, as huggingface_hub does.
PRELOADED = [
    *(f"eke.{name}" for name in ("cli.main", "doctor", "measure", "plan", "serve", "tune")),
    *(
        "eke.prompting.report",
        "eke.report.page",
        "bs4.dammit",
        "gguf",
        "httpx",
        "scipy.special",
        __name__,
    ),
]


def start_fork_server():
    """Commands fork from a process that has imported eke, which takes longer than most run."""
    multiprocessing.set_forkserver_preload(PRELOADED)
    multiprocessing.forkserver.ensure_running()


def _main(words, environment, folder, outputs):
    from eke.cli.main import main

    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    for number, path in enumerate(outputs, 1):
        with path.open("wb") as file:
            os.dup2(file.fileno(), number)
    sys.argv = ["eke", *words]
    main()


class Cli:
    argv = (sys.executable, "-m", "eke")

    def __call__(self, *words):
        words = list(map(str, words))
        with tempfile.TemporaryDirectory() as folder:
            outputs = [Path(folder, name) for name in ("stdout", "stderr")]
            process = multiprocessing.get_context("forkserver").Process(
                target=_main, args=(words, dict(os.environ), Path.cwd(), outputs)
            )
            process.start()
            try:
                process.join(TIME_LIMIT)
                assert not process.is_alive(), f"eke {' '.join(words)} did not end"
            finally:
                process.kill()
                process.join()
            printed = (path.read_text() for path in outputs)
            return subprocess.CompletedProcess(words, process.exitcode, *printed)

    def in_new_interpreter(self, *words):
        """For tests of start-up and imports, which a fork would skip."""
        return subprocess.run(
            [*self.argv, *map(str, words)], capture_output=True, text=True, timeout=TIME_LIMIT
        )

    def json(self, command, *words):
        done = self(*command.split(), "--json", *words)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def error(self, status, *words):
        """The one line with which it fails."""
        done = self(*words)
        said = [line for line in done.stderr.splitlines() if not line.endswith("...")]
        assert (done.returncode, done.stdout, len(said)) == (status, "", 1), done.stderr
        return said[0]
