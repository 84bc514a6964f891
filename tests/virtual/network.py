"""TCP connections and gRPC channels in memory, with their keepalive and back-off, and ways to break them.

A connection keeps its own order, as TCP does. Messages on different connections overtake each other.
"""

import asyncio
import contextvars
import random
from collections import Counter, deque
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import grpc

from dpmesh._net import transport
from tests.virtual.loop import CURRENT
from tests.virtual.rpc import Call

State = grpc.ChannelConnectivity
_SYN_INTERVAL_S = 0.5
_DELAY_S = 0.001


class Network:
    """Each fault is counted for a pair of hosts: the one that dials, and the one that listens."""

    def __init__(self, seed):
        self.servers, self.connections = {}, {}
        self.dropping, self.refusing, self.slow = Counter(), Counter(), Counter()
        self.rng, self.loop = random.Random(f"{seed} network"), asyncio.get_running_loop()
        self.context = contextvars.Context()  # the wires belong to no process
        self._ports = count(20_000)

    @contextmanager
    def installed(self):
        with (
            patch.object(grpc.aio, "insecure_channel", partial(Channel, self)),
            patch.object(transport, "serve", self._serve),
        ):
            yield self

    @asynccontextmanager
    async def _serve(self, listen, services, _gate, **_options):
        address = listen._replace(port=listen.port or next(self._ports))
        server = SimpleNamespace(address=address, process=CURRENT.get(), services=services)
        server.set_serving = lambda _: asyncio.sleep(0)
        self.servers[str(address)] = server
        try:
            yield server
        finally:
            await asyncio.sleep(0.05)  # its grace
            if self.servers.get(str(address)) is server:
                del self.servers[str(address)]
            for connection in list(self.connections):
                if connection.server is server:
                    connection.listener.close()

    def kill(self, process):
        """The kernel closes its sockets, so nothing that it does as it unwinds is heard."""
        process.dead = True
        process.resume()
        process.task.cancel()
        self.review()

    def review(self):
        """Call it after any change to a fault or a process."""
        for connection in list(self.connections):
            for end in (connection.dialler, connection.listener):
                end.review()


class _End:
    """One side of a connection."""

    def __init__(self, connection, process, pings_s, on_close):
        self._connection, self.process, self._pings_s = connection, process, pings_s
        self._on_close, self.closed = on_close, False
        self._unsent, self._due_at, self._giving_up = deque(), 0, None

    def send(self, deliver, *args):
        if not self.closed:
            self._unsent.append((deliver, args))
            self._flush()

    def _flush(self):
        connection, network = self._connection, self._connection.network
        while self._unsent and not network.dropping[connection.pair]:
            delay_s = (_DELAY_S + network.slow[connection.pair]) * connection.rng.random()
            self._due_at = max(self._due_at, network.loop.now + delay_s)
            network.loop.call_at(
                self._due_at, self.other.arrive, *self._unsent.popleft(), context=network.context
            )

    def arrive(self, deliver, args):
        if not self.closed:
            deliver(*args)

    def close(self):
        if not self.closed:
            self.send(self.other.close)
            self.closed = True
            self._on_close()
            if self.other.closed:
                self._connection.network.connections.pop(self._connection, None)

    def review(self):
        connection, network = self._connection, self._connection.network
        self._flush()
        if self.process.dead or network.refusing[connection.pair]:
            self.close()
        silent = network.dropping[connection.pair] or self.other.process.paused
        if silent and not self.process.paused:
            period_s, timeout_s = self._pings_s
            limit_s = timeout_s + period_s * connection.rng.random()
            later = partial(network.loop.call_later, context=network.context)
            self._giving_up = self._giving_up or later(limit_s, self.close)
        elif self._giving_up:
            self._giving_up = self._giving_up.cancel()


class Connection:
    def __init__(self, channel, server):
        self.network, self.server = channel.network, server
        self.pair = channel.process.host, server.process.host
        self.rng = random.Random(self.network.rng.random())
        self.calls, self.handlers = {}, {}  # as ordered sets
        self.dialler = _End(self, channel.process, channel.pings_s, partial(self._lost, channel))
        pings_s = transport.KEEPALIVE_S, transport.KEEPALIVE_TIMEOUT_S
        self.listener = _End(self, server.process, pings_s, self._abandoned)
        self.dialler.other, self.listener.other = self.listener, self.dialler
        self.network.connections[self] = None

    def _lost(self, channel):
        channel.enter(State.IDLE)
        for call in list(self.calls):
            call.fail("Socket closed")

    def _abandoned(self):
        for handler in list(self.handlers):
            handler.cancel()


class Channel:
    def __init__(self, network, address, options):
        self.network, self._address, self.process = network, address, CURRENT.get()
        seconds = {name: value / 1000 for name, value in options if name.endswith("_ms")}
        self.pings_s = seconds["grpc.keepalive_time_ms"], seconds["grpc.keepalive_timeout_ms"]
        self._connect_limit_s = seconds["grpc.min_reconnect_backoff_ms"]
        self._backoffs_s = (
            seconds["grpc.initial_reconnect_backoff_ms"],
            seconds["grpc.max_reconnect_backoff_ms"],
        )
        self._state, self._changed, self._connection = State.IDLE, asyncio.Event(), None
        self._waiting = []  # calls, for the connection

    def _method(self, path, *, streams, **_serializers):
        return partial(Call, self, path, streams)

    def __getattr__(self, kind):
        return partial(self._method, streams=kind.startswith("stream_"))

    def get_state(self, try_to_connect=False):
        if try_to_connect and self._state == State.IDLE:
            self.enter(State.CONNECTING)
            self._dial_after(0, self._backoffs_s[0])
        return self._state

    async def wait_for_state_change(self, state):
        while self._state == state:
            await self._changed.wait()

    def enter(self, state):
        if self._state not in (state, State.SHUTDOWN):
            self._state = state
            self._changed.set()
            self._changed = asyncio.Event()
            if state != State.CONNECTING:
                waiting, self._waiting = self._waiting, []
                for call in waiting:
                    self.begin(call)

    def begin(self, call):
        state = self.get_state(try_to_connect=True)
        if state == State.READY:
            call.begin(self._connection)
        elif state == State.CONNECTING:
            self._waiting.append(call)
        else:
            call.fail("failed to connect to all addresses")

    def _dial_after(self, pause_s, backoff_s, give_up_at=None):
        loop = self.network.loop
        give_up_at = give_up_at or loop.now + pause_s + self._connect_limit_s
        loop.call_later(
            pause_s + 3 * _DELAY_S, self._dial, backoff_s, give_up_at, context=self.process.context
        )

    def _dial(self, backoff_s, give_up_at):
        network, server = self.network, self.network.servers.get(self._address)
        if self._state == State.SHUTDOWN or self.process.dead:
            return
        pair = self.process.host, self._address.partition(":")[0]
        is_open = server and not server.process.dead and not network.refusing[pair]
        is_silent = network.dropping[pair] or (is_open and server.process.paused)
        if is_silent and network.loop.now < give_up_at:
            self._dial_after(_SYN_INTERVAL_S, backoff_s, give_up_at)
        elif is_silent or not is_open:
            self.enter(State.TRANSIENT_FAILURE)
            self._dial_after(backoff_s, min(1.6 * backoff_s, self._backoffs_s[1]))
        else:
            self._connection = Connection(self, server)
            self.enter(State.READY)

    async def close(self):
        self.enter(State.SHUTDOWN)
        if self._connection:
            self._connection.dialler.close()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.close()
