"""`hf:` models, against a stand-in for the hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api

from eke.errors import BadInput, EkeError
from eke.model import open_model

NAMES = ["m-Q4_K_M.gguf", "m-IQ4_XS.gguf", "big/m-Q8_0.gguf", "mmproj-Q8_0.gguf", "README.md"]


@pytest.fixture
def hub(tiny, home, monkeypatch):
    content = tiny.path.read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, headers = 200, content, {"X-Repo-Commit": "a" * 40}
            if "/owner/repo" not in self.path:
                code = "GatedRepo" if "/gated" in self.path else "RepoNotFound"
                status, body, headers = 401, b"{}", {"X-Error-Code": code}
            elif self.path.startswith("/api/"):
                files = [{"rfilename": name} for name in NAMES]
                body = json.dumps({"id": "owner/repo", "siblings": files}).encode()
            self.send_response(status)
            headers |= {"Content-Length": len(body), "ETag": hashlib.sha256(body).hexdigest()}
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    (home / "cache" / "hub").unlink()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("quant", "name"), [("", "m-Q4_K_M.gguf"), (":q8_0", "m-Q8_0.gguf")])
def test_downloads_the_chosen_quantisation_into_eke_home(hub, home, tiny, quant, name):
    model = open_model(f"hf:owner/repo{quant}")
    assert (model.path.name, model.identity) == (name, tiny.identity)
    assert model.path.is_relative_to(home)


def test_what_was_downloaded_opens_without_the_hub(hub):
    first = open_model("hf:owner/repo")
    hub.shutdown()
    hub.server_close()
    assert open_model("hf:owner/repo") == first
    with pytest.raises(EkeError, match="Check the network"):
        open_model("hf:owner/other")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("hf:owner/repo:Q4", "no Q4 model. Choose from: big/m-Q8_0.gguf, m-IQ4_XS.gguf, m-Q4_K_M"),
        ("hf:owner/absent", "no repository owner/absent"),
        ("hf:owner/gated", "is gated"),
        ("hf:repo", "Write hf:owner/repo"),
    ],
)
def test_a_bad_name_gets_the_fix(hub, source, message):
    with pytest.raises(BadInput, match=message):
        open_model(source)
