"""Real engines and models. Downloads are kept in $EKE_DEV_CACHE; all else is made for each run."""

import contextlib
import json
import subprocess
import sys

import psutil
import pytest
from huggingface_hub import constants, hf_api

from eke.engine import open_engine
from eke.engine.install import install_engine
from eke.hardware import detect_machine
from eke.model import read_model
from eke.model.sample import sample_model
from eke.model.twin import write_twin
from scripts.native_engine import dev_cache, native_engine
from tests.engine import architectures
from tests.model.stand_in import Hub
from tests.plan import shapes

BUILDS = {"ancient": "6191", "old": "7880", "packaged": "9222"}


@contextlib.contextmanager
def eke_home(folder, notes=None):
    """Points EKE_HOME at an empty folder that shares only downloads and any notes on engines."""
    links = {name: dev_cache() / name for name in ("hub", "conda")}
    for name, shared in (links | ({"engines": notes} if notes else {})).items():
        link = folder / "cache" / name
        shared.mkdir(parents=True, exist_ok=True)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(shared)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EKE_HOME", str(folder))
        yield folder


@pytest.fixture(scope="session", autouse=True)
def session_home(tmp_path_factory):
    with eke_home(tmp_path_factory.mktemp("home")) as folder:
        yield folder


@pytest.fixture(autouse=True)
def home(request, tmp_path_factory, session_home):
    # Probing and admitting an engine takes seconds, so only their own tests start without that.
    notes = None if request.path.parent.name == "engine" else session_home / "cache" / "engines"
    shared = set(psutil.Process().children(recursive=True))  # a module's own, which outlive a test
    with eke_home(tmp_path_factory.mktemp("eke home"), notes) as folder:
        yield folder
    assert set(psutil.Process().children(recursive=True)) <= shared, (
        "the test left a process behind"
    )


@pytest.fixture(scope="session")
def machine():
    return detect_machine()


@pytest.fixture(scope="session")
def build(machine, session_home):
    """Opens an engine by its name in docs/engines.md."""
    opened = {}

    def get(name):
        if name not in opened:
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("EKE_HOME", str(session_home))
                if name == "new":
                    opened[name] = open_engine(native_engine())
                else:
                    prefix = install_engine(machine, version=BUILDS[name], cpu=True)
                    opened[name] = open_engine(prefix)
        return opened[name]

    return get


@pytest.fixture(
    params=["packaged", *(pytest.param(n, marks=pytest.mark.native) for n in ("old", "new"))]
)
def engine(request, build):
    return build(request.param)


@pytest.fixture
def packaged(build):
    return build("packaged")


@pytest.fixture(scope="session")
def sample(session_home):
    return read_model(sample_model())


@pytest.fixture(scope="session")
def twin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my models")

    def get(preset):
        path = folder / f"{preset} é.gguf"
        return read_model(path if path.exists() else write_twin(preset, path))

    return get


@pytest.fixture
def tiny(twin):
    return twin("tiny-dense")


@pytest.fixture(scope="session")
def declined(tmp_path_factory):
    """A model whose heads are too large for the kernel."""
    return architectures.write(tmp_path_factory.mktemp("declined") / "model.gguf", "qwen3", 1056)


@pytest.fixture
def wrapped(packaged, tmp_path):
    """Makes an engine folder whose llama-server runs some shell code, then the real one."""

    def make(code):
        server = tmp_path / "wrapped" / "llama-server"
        server.parent.mkdir(exist_ok=True)
        server.write_text(f"#!/bin/sh\n{code}\nexec '{packaged.server}' \"$@\"\n")
        server.chmod(0o755)
        return server.parent

    return make


@pytest.fixture
def stand_in(home, monkeypatch):
    """A hub on loopback, for this process and for those that it starts."""
    (home / "cache" / "hub").unlink()
    hub = Hub()
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    yield hub
    hub.stop()


@pytest.fixture(scope="session")
def shape(tmp_path_factory):
    """A sparse file with the header of a large model, or a whole small one."""
    folder = tmp_path_factory.mktemp("shapes")

    def get(name, kind="q4_k"):
        path = folder / f"{name}-{kind}.gguf"
        write = shapes.runnable if name.startswith("small") else shapes.sparse
        return read_model(path) if path.exists() else write(path, name, kind)

    return get


class Cli:
    """Runs eke in a process of its own, as a user does."""

    argv = (sys.executable, "-m", "eke")

    def __call__(self, *words):
        return subprocess.run(
            [*self.argv, *map(str, words)], capture_output=True, text=True, timeout=600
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


@pytest.fixture
def eke():
    return Cli()
