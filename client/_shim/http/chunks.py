"""Writes streams' parts straight to their sockets, as HTTP chunks."""

import asyncio

from dpmesh.client._streams.link import Sink

UNSENT_LIMIT_BYTES = 64 << 10  # on a connection; past it, parts wait in the attempt's bounded buffer


class Chunks:
    """Gathers the parts that one frame brings, and writes them together once the frame has been read.

    Waking a task for each token, to write it through aiohttp, would cost over half as much again. The parts
    still go out before any reader that a later part wakes, so each stream stays in order.
    """

    def __init__(self) -> None:
        self._due: list[tuple[asyncio.Transport, bytes]] = []

    def to(self, transport: asyncio.Transport) -> Sink:
        due = self._due

        def take(part: bytes) -> bool:
            if transport.is_closing() or transport.get_write_buffer_size() > UNSENT_LIMIT_BYTES:
                return False
            if not due:
                asyncio.get_running_loop().call_soon(self._write)
            due.append((transport, b"%x\r\n%b\r\n" % (len(part), part)))
            return True

        return take

    def _write(self) -> None:
        try:
            for transport, chunk in self._due:
                if not transport.is_closing():
                    transport.write(chunk)
        finally:
            self._due.clear()
