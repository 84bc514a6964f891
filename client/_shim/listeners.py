"""Opens the shim's HTTP sockets, and passes them from one process to the next.

While any process holds a listening socket, callers wait in its queue and are not refused. So `dpctl up` or
systemd holds the sockets through a shim's restart, and a lone shim hands them to the one that replaces it.
"""

import asyncio
import logging
import os
import socket
import stat
import struct
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from hashlib import sha256

from dpmesh._config.mesh import MAX_SHIM_WORKERS
from dpmesh._config.shim import ShimSettings
from dpmesh._errors import StartError
from dpmesh._net.address import Address, listening_socket

_log = logging.getLogger(__name__)
_VARIABLE = "DPMESH_LISTEN_FDS"
_SYSTEMD_FIRST_FD = 3
_HAND_OVER_LIMIT_S = 120.0  # for the new shim to start serving


@contextmanager
def bound(settings: ShimSettings, workers: int) -> Iterator[list[socket.socket]]:
    """On TCP there is one for each worker, and the kernel spreads connections over them."""
    with ExitStack() as stack:
        if settings.uds:
            yield [stack.enter_context(_unix_socket(settings.uds))]
            return
        address = Address(settings.host.strip("[]"), settings.port)
        address = free_address(address) if workers > 1 else address
        yield [stack.enter_context(listening_socket(address, shared=workers > 1)) for _ in range(workers)]


def free_address(address: Address) -> Address:
    """Its IP address and port. A socket that may be shared would not notice that another server has them."""
    with listening_socket(address) as probe:
        return Address(*probe.getsockname()[:2])


def _unix_socket(path: str) -> socket.socket:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        if stat.S_ISSOCK(os.stat(path).st_mode) and probe.connect_ex(path):
            os.unlink(path)  # a server that has ended left it
    try:
        return socket.create_server(path, family=socket.AF_UNIX, backlog=4096)
    except OSError as error:
        raise StartError(
            f"cannot listen on {path}: {os.strerror(error.errno) if error.errno else error}"
        ) from None


def address_of(listener: socket.socket) -> Address:
    """A Unix socket counts as loopback."""
    is_unix = listener.family == socket.AF_UNIX
    return Address("127.0.0.1", 80) if is_unix else Address(*listener.getsockname()[:2])


def environment(listeners: Sequence[socket.socket]) -> dict[str, str]:
    """What tells a child which of its descriptors these are."""
    return {_VARIABLE: " ".join(str(listener.fileno()) for listener in listeners)}


def inherited() -> list[socket.socket]:
    """The sockets that a parent or systemd holds for this process."""
    fds = list(map(int, os.environ.pop(_VARIABLE, "").split()))
    if not fds and os.environ.get("LISTEN_PID") == str(os.getpid()):
        fds = [_SYSTEMD_FIRST_FD + offset for offset in range(int(os.environ.get("LISTEN_FDS", 0)))]
    return [socket.socket(fileno=fd) for fd in fds]


def _meeting_place(settings: ShimSettings, port: int) -> str:
    """A name in Linux's abstract namespace, which no file backs and no crash leaves behind."""
    where = os.path.abspath(settings.uds) if settings.uds else f"{settings.host.strip('[]')}:{port}"
    return f"\0dpmesh-shim-{sha256(os.fsencode(where)).hexdigest()[:32]}"


def _is_same_user(peer: socket.socket) -> bool:
    _, user, _ = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())


async def until_taken_over(settings: ShimSettings, listeners: Sequence[socket.socket], grpc: Address) -> None:
    """Offers the sockets to a new shim, and returns once one serves on them."""
    loop = asyncio.get_running_loop()
    with ExitStack() as successors, socket.socket(socket.AF_UNIX) as offer:  # the name is free first
        try:
            offer.bind(_meeting_place(settings, address_of(listeners[0]).port))
        except OSError as error:
            _log.warning("no other shim can take over from this one: %s", error.strerror)
            await asyncio.Future()
        offer.listen()
        offer.setblocking(False)
        while True:
            successors.close()
            successor = successors.enter_context((await loop.sock_accept(offer))[0])
            with suppress(OSError):  # it gave up, so this shim carries on
                if _is_same_user(successor):
                    socket.send_fds(successor, [str(grpc).encode()], [each.fileno() for each in listeners])
                    if await asyncio.wait_for(loop.sock_recv(successor, 1), _HAND_OVER_LIMIT_S):
                        return


class Predecessor:
    """The running shim that this one replaces. It serves until it is dismissed."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        text, fds, *_ = socket.recv_fds(link, 1024, MAX_SHIM_WORKERS) if _is_same_user(link) else (b"", [])
        if not fds:
            raise StartError("cannot take over from a shim that another user runs")
        self.listeners = [socket.socket(fileno=fd) for fd in fds]
        self.grpc = Address.parse(text.decode())

    def dismiss(self) -> None:
        with suppress(OSError):  # it has ended meanwhile
            self._link.send(b"!")
            self._link.recv(1)


@asynccontextmanager
async def predecessor(settings: ShimSettings) -> AsyncIterator[Predecessor | None]:
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(_HAND_OVER_LIMIT_S / 10)
        try:
            is_there = not link.connect_ex(_meeting_place(settings, settings.port))
            found = await asyncio.to_thread(Predecessor, link) if is_there else None
        except OSError as error:
            raise StartError(f"the running shim does not hand over its port: {error}") from None
        yield found
