"""The gateway's guard step: what it refuses before it reads a body, and the form of its errors."""

import base64
import contextlib
import hmac
import re
from typing import Any
from urllib.parse import unquote

from aiohttp import web

from eke.serve.options import Options

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    502: "server_error",
    503: "unavailable_error",
}
# The web UI must load before its user can type the key into it.
_PUBLIC = re.compile(
    r"/|(/v1)?/health|/(?!eke|slots)[\w./-]+\.(html|js|css|ico|png|svg|webmanifest)"
)
# The last part of each POST route that uses no slot. Any other route may use one.
_SLOTLESS = {"tokenize", "detokenize", "apply-template", "input_tokens", "count_tokens", "props"}
_SLOTLESS |= {"control", "lookup", "tools", "cors-proxy"}


def is_websocket(request: web.BaseRequest) -> bool:
    return request.headers.get("Upgrade", "").lower() == "websocket"


def uses_slot(request: web.BaseRequest) -> bool:
    computes = request.method == "POST" and request.path.rpartition("/")[2] not in _SLOTLESS
    return computes or is_websocket(request)


def error_body(status: int, message: str) -> dict[str, Any]:
    kind = _TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def error(status: int, message: str, headers: dict[str, str] | None = None) -> web.Response:
    return web.json_response(error_body(status, message), status=status, headers=headers)


def too_large(options: Options) -> web.Response:
    message = f"The body is over {options.max_body:,} bytes. Send less, or raise --max-body."
    return error(413, message)


def refusal(request: web.BaseRequest, options: Options) -> web.Response | None:
    reads = request.method in ("GET", "HEAD")
    own = request.path.startswith(("/eke", "/metrics"))
    public = request.method == "OPTIONS" or (reads and _PUBLIC.fullmatch(request.path))
    if options.api_key and not public and not _has_key(request, options.api_key, basic=own):
        asks = {"WWW-Authenticate": 'Basic realm="eke"'} if own else {}
        return error(401, "The API key is missing or wrong. Send it as a bearer token.", asks)
    path = re.split(r"[/\\;?\0]", unquote(request.path).lower())
    if "slots" in path and request.method not in ("GET", "HEAD", "OPTIONS"):
        return error(403, "eke manages the slots and their files. Use eke cache to clear them.")
    return too_large(options) if (request.content_length or 0) > options.max_body else None


def _has_key(request: web.BaseRequest, key: str, basic: bool) -> bool:
    """With `basic` the key may also be any user's password, so that a browser can ask for it."""
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    given = [request.headers.get("X-Api-Key", ""), value if scheme.lower() == "bearer" else ""]
    if basic and scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            given.append(base64.b64decode(value).decode().partition(":")[2])
    return any(hmac.compare_digest(one.encode(errors="replace"), key.encode()) for one in given)
