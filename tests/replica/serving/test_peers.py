"""A replica that shares its KV binds one interface, trusts only tickets, and outlasts its streams' moves."""

import asyncio
import logging

import pytest

from dpmesh._config.engine import EngineSpec
from dpmesh._net import transport
from dpmesh._net.address import Address
from dpmesh._net.credentials import Credentials
from dpmesh._net.gate import Gate, digest
from dpmesh.replica import _server
from dpmesh.replica._serving.peers import LINGER_S, KvPeers
from dpmesh.v1.fleet_pb2 import ROLE_DECODE, ReplicaInfo
from dpmesh.v1.inference_pb2 import GenerateRequest
from dpmesh.v1.inference_pb2_grpc import InferenceStub
from dpmesh.v1.lease_pb2 import KvFetch
from dpmesh.v1.operations_pb2 import ApiKey
from tests.support.local import ANY_PORT, NO_TRACER
from tests.support.scripted import ScriptedEngine
from tests.support.waiting import until
from tests.virtual.test_moves import SLOW, another, drain_now, stream
from tests.virtual.traffic import now, serving
from tests.virtual.world import simulate

PEER = "127.0.0.1:2"


class Sharing(ScriptedEngine):
    """It opens no port, and keeps the plans that it is given."""

    def __init__(self, address):
        super().__init__(None)
        self.capacity.kv_address, self.capacity.kv_format, self.fetches = address, 7, []

    def open(self, spec, on_step):
        self.spec = spec
        return super().open(spec, on_step)

    def generate(self, request, work):
        self.fetches.append(work.fetch)
        return super().generate(request, work)


def ticket(token="token", weights=1, kv_format=7):
    info = ReplicaInfo(weights=weights, capacity={"kv_address": PEER, "kv_format": kv_format})
    KvPeers(info, None, token).issue_ticket()
    return info.kv_ticket


async def test_a_caller_with_a_key_can_name_only_a_peer_whose_kv_is_alike(mesh):
    caller = await mesh.start(replicas=0, gate=Gate(Credentials("token"), [ApiKey(digest=digest("key"))]))
    await mesh.add_replica(open_engine=Sharing(PEER).open)
    (peer,) = await caller.ready()
    puller = await mesh.add_replica(open_engine=(engine := Sharing("127.0.0.1:1")).open)

    async def planned(address, ticket):
        fetch = KvFetch(peer_id="r0", peer_address=address, peer_ticket=ticket, peer_tokens=9, skip_host=True)
        async with transport.channel(puller.address, Credentials("key")) as channel:
            async for _ in InferenceStub(channel).Generate(GenerateRequest(text="a", lease={"fetch": fetch})):
                pass
        assert engine.fetches[-1] in (fetch, KvFetch(skip_host=True))
        return engine.fetches[-1].peer_address

    assert await planned(PEER, peer.info.kv_ticket) == await planned(PEER, ticket()) == PEER
    assert not await planned("127.0.0.1:3", ticket())
    for forged in (b"", ticket()[:-1], ticket(weights=2), ticket(kv_format=8), ticket(None), ticket("key")):
        assert not await planned(PEER, forged)


@pytest.mark.parametrize(
    ("listen", "advertise", "host"),
    [
        ("127.0.0.2", "localhost", "127.0.0.2"),
        ("localhost", None, "127.0.0.1"),
        ("::", "127.0.0.3", "127.0.0.3"),
    ],
)
def test_the_engine_gets_one_ip_address(listen, advertise, host):
    settings = _server.ReplicaSettings(None, ANY_PORT, ANY_PORT, advertise and Address(advertise, 0))
    assert _server._kv_host(Address(listen, 1), settings) == host


async def test_the_scheduler_hears_the_role_and_the_engine_its_address(mesh):
    caller, engine = await mesh.start(replicas=0), Sharing(PEER)
    spec = EngineSpec("sim", "m", kv_share_gib=1, kv_host="")
    settings = _server.ReplicaSettings(spec, mesh.scheduler, ANY_PORT, role=ROLE_DECODE)
    async with _server.serve_replica(settings, NO_TRACER, engine.open):
        await until(caller.ready)
        assert ((await caller.ready())[0].info.role, engine.spec.kv_host) == (ROLE_DECODE, "127.0.0.1")


@pytest.mark.parametrize(
    ("address", "token", "warns"),
    [("192.0.2.1:5", "t", True), ("192.0.2.1:5", None, False), ("[::1]:5", "t", False), ("", "t", False)],
)
def test_the_log_says_what_a_token_does_not_cover(caplog, address, token, warns):
    with caplog.at_level(logging.WARNING):
        _server._warn_of_kv_port(ReplicaInfo(capacity={"kv_address": address}), Credentials(token))
    assert ("do not cover KV transfers" in caplog.text) == warns


@pytest.mark.parametrize(("shares", "moves"), [(True, True), (True, False), (False, True)])
def test_it_stays_up_after_a_move_only_if_it_shares(shares, moves):
    async def scenario(world):
        first = world.add_replica(*SLOW)
        host = await serving(world, 1)
        replica = world.replicas[first]
        replica.admission.info.capacity.kv_address = PEER * shares
        answer = stream(world, host, 50)
        await asyncio.sleep(1)
        await another(world, host)
        stopping = world.processes[first].spawn(replica.drain(30))
        if moves:
            await drain_now(world, host, first)
        await replica.admission.empty.wait()
        emptied_at = now()
        await stopping
        assert round(now() - emptied_at) == LINGER_S * (shares and moves)
        await answer

    simulate(scenario, no_rebalance=True)
