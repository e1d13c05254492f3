"""Wakes the gateway for several tokens at once when they come faster than anyone reads.

Each wake-up takes a core from the engine, and all its threads then wait for that one. The system
holds the bytes back until there are enough or the reply ends; Windows cannot, and wakes for each.
"""

import asyncio
import contextlib
import socket
import time

import aiohttp

_BATCH = 0.06  # a read waits for about this many seconds' worth of bytes
_MAX = 16 << 10


class BatchedReader:
    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        transport = reply.connection and reply.connection.transport
        self._socket = transport and transport.get_extra_info("socket")
        self._content, self._last, self._wanted = reply.content, 0.0, 1

    async def read(self) -> bytes:
        loop = asyncio.get_running_loop()
        timer = loop.call_later(2 * _BATCH, self._want, 1) if self._wanted > 1 else None
        try:
            data = await self._content.readany()
        finally:
            if timer:
                timer.cancel()
        before, self._last = self._last, time.monotonic()
        wanted = len(data) * _BATCH / max(self._last - before, 0.001)
        self._want(int(min(wanted, _MAX)) if before and self._last - before < 1.5 * _BATCH else 1)
        return data

    def _want(self, size: int) -> None:
        if self._socket and size != self._wanted:
            with contextlib.suppress(OSError, AttributeError, ValueError):
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, max(1, size))
                self._wanted = size
