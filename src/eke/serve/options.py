"""Where the gateway listens, and its limits."""

import ipaddress
from dataclasses import dataclass, field

from eke.engine.snapshot_store import MAX_BYTES
from eke.errors import BadInput
from eke.settings import check_range


@dataclass(frozen=True, kw_only=True)
class Options:
    host: str = "127.0.0.1"
    port: int = 8080  # 0 takes a free one
    api_key: str | None = field(default=None, repr=False)
    cache_bytes: int = MAX_BYTES  # 0 turns the cache on disk off
    max_body: int = 32 << 20
    max_queue: int = 64  # requests that wait for a slot
    hang_after: float = 60  # the least silence that counts as a hang, in seconds
    restart_wait: float = 600  # how long a request waits for the engine

    def __post_init__(self) -> None:
        check_range("--port", self.port, 0, 65535)
        check_range("--max-body", self.max_body, 1, 1 << 30)
        check_range("--max-queue", self.max_queue, 0, 4096)
        check_range("--hang-after", self.hang_after, 1, 1 << 20)
        key = self.api_key
        if key is not None and not (
            key.isascii() and key.isprintable() and key.strip() == key != ""
        ):
            raise BadInput("The API key is empty or cannot go in a header. Use letters and digits.")
        if not key and not _is_loopback(self.host):
            raise BadInput(f"Others can reach {self.host or 'every address'}. Add --api-key.")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
