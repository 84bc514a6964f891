"""Every door of a closed mesh, with each kind of credential."""

import asyncio
import re
import shutil
import ssl
from contextlib import suppress
from dataclasses import replace
from unittest.mock import Mock

import aiohttp
import grpc
import pytest
import trustme
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

import dpmesh
from dpmesh import MeshError
from dpmesh._config.shim import ShimSettings
from dpmesh._errors import UsageError
from dpmesh._net import transport
from dpmesh._net.credentials import Credentials, Tls
from dpmesh._net.gate import Gate, digest
from dpmesh._routes import ROUTES, RouteKind
from dpmesh.client._calls.call import calling
from dpmesh.client._calls.router import Router
from dpmesh.client._calls.starts import http_start
from dpmesh.client._shim.http.app import Routes
from dpmesh.v1.operations_pb2 import ApiKey, DirectoryRequest
from dpmesh.v1.operations_pb2_grpc import OperationsStub
from tests.support.caller import COMPLETIONS
from tests.support.local import FAST
from tests.support.waiting import until

TOKEN, KEY = "the-mesh-token", "a-callers-key"
ANYONE, CALLER, ADMIN = {None, "wrong", KEY, TOKEN}, {KEY, TOKEN}, {TOKEN}

# Who gets through. An RPC that is not listed needs the mesh token.
RPCS = {
    "Health/Check": ANYONE,
    "Health/Watch": ANYONE,
    "ServerReflection/ServerReflectionInfo": CALLER,
    "Inference/Generate": CALLER,
    "Replica/Exchange": CALLER,
    "Scheduler/Assign": CALLER,
    "Scheduler/AssignStream": CALLER,
    "Scheduler/GetStatus": CALLER,
    "Scheduler/WatchStatus": CALLER,
    "Operations/WatchDirectory": CALLER,
}
PUBLIC_ROUTES = {"/health", "/ping", "/health_generate"}
ADMIN_ROUTES = {
    path
    for path, route in ROUTES.items()
    if route.kind in (RouteKind.ADMIN, RouteKind.PAUSING, RouteKind.CLOSED)
}


def closed(tls=None, **key):
    return Gate(Credentials(TOKEN, tls), [ApiKey(digest=digest(KEY), **{"max_requests": 100, **key})])


async def methods_at(address):
    async with transport.channel(address, Credentials(TOKEN)) as channel:
        asks = iter([ServerReflectionRequest(list_services="")])
        (answer,) = [a async for a in ServerReflectionStub(channel).ServerReflectionInfo(asks)]
    services = map(
        descriptor_pool.Default().FindServiceByName, (s.name for s in answer.list_services_response.service)
    )
    return [method for service in services for method in service.methods]


async def gets_through(address, method, secret):
    """It sends bytes that parse as nothing, so a call that gets through fails harmlessly.

    Every method is called as a unary one: grpc.aio loses the status if a separate write races the refusal.
    """
    async with transport.channel(address, Credentials(secret)) as channel:
        call = channel.unary_unary(f"/{method.containing_service.full_name}/{method.name}")(b"\xff")
        return await call.code() not in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)


async def test_every_rpc_on_every_port_needs_its_role_and_survives_junk(mesh):
    caller, found = await mesh.start(*FAST, gate=closed()), set()
    for address in map(str, (mesh.scheduler, mesh.shim.grpc, mesh.replicas[0].address)):
        for method in await methods_at(address):
            name = f"{method.containing_service.name}/{method.name}"
            found.add(name)
            admitted = {secret for secret in ANYONE if await gets_through(address, method, secret)}
            assert admitted == RPCS.get(name, ADMIN), name
        _, writer = await asyncio.open_connection(*address.split(":"))
        writer.write(bytes(range(256)) * 64)
        writer.close()
    assert found > {*RPCS, "Scheduler/Heartbeat", "Operations/Supervise", "Shim/Drain"}
    assert await caller.text("Once")


async def test_every_route_needs_its_role(mesh):
    caller = await mesh.start(*FAST, gate=closed())
    app = Routes(Mock(), Mock(), ShimSettings()).app
    routes = [(r.method.replace("*", "POST"), r.resource.canonical) for r in app.router.routes()]
    assert {path for _, path in routes} > ROUTES.keys()
    assert {"/sleep", "/collective_rpc", "/v1/load_lora_adapter", "/server_info"} < ADMIN_ROUTES
    async with aiohttp.ClientSession() as http:
        for method, path in routes:
            allowed = ANYONE if path in PUBLIC_ROUTES else ADMIN if path in ADMIN_ROUTES else CALLER
            for secret in ANYONE:
                headers = {"authorization": f"Bearer {secret}"} if secret else {}
                async with http.request(
                    method, caller.url + re.sub("[{}]", "", path), headers=headers
                ) as response:
                    assert (response.status not in (401, 403)) == (secret in allowed), (path, secret)
        async with http.post(
            caller.url + COMPLETIONS, json={"prompt": "a"}, headers={"x-api-key": KEY}
        ) as response:
            assert response.status == 200  # as Anthropic's SDK sends it


async def test_a_key_generates_through_the_python_client_and_learns_no_other_key(mesh):
    await mesh.start(*FAST, gate=closed())
    async with mesh.calling(KEY) as caller:
        assert await caller.text("Once")
        with pytest.raises(MeshError, match="may only generate"):
            await caller.client.drain("r0")
    async with transport.channel(str(mesh.scheduler), Credentials(KEY)) as channel:
        assert not (await OperationsStub(channel).WatchDirectory(DirectoryRequest()).read()).keys
    async with mesh.calling("wrong") as caller:
        with pytest.raises(MeshError, match="the one given is wrong"):
            await caller.text("Once")


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/load_lora_adapter", b"{}", "not an inference route"),
        ("/reset_prefix_cache", b"", "needs the mesh token"),
        (
            "/inference/v1/generate",
            b'{"sampling_params": {"extra_args": {"kv_transfer_params": 1}}}',
            "be set",
        ),
        (COMPLETIONS, b'{"prompt": "a", "kv_\\u0074ransfer_params": {"remote_host": "x"}}', "cannot be set"),
    ],
)
async def test_going_round_the_shim_opens_nothing_more(mesh, path, body, cause):
    await mesh.start(*FAST, gate=closed())
    router, (model, start) = Router(str(mesh.scheduler), Credentials(KEY)), http_start(COMPLETIONS, b"{}", {})
    start.http.path, start.http.body = path, body
    with pytest.raises(MeshError, match=cause):
        async with calling(router, model, start):
            pass
    await router.close()


async def test_a_replica_with_the_wrong_token_stops_before_it_loads(mesh):
    await mesh.start(replicas=0, gate=closed())
    with pytest.raises(UsageError, match="refuses this replica: an API key may only generate"):
        await mesh.add_replica(credentials=Credentials(KEY))


async def test_a_key_is_held_to_its_number_of_open_requests_on_every_wave(mesh):
    await mesh.start(gate=closed(max_requests=3))
    async with mesh.calling(KEY) as caller:
        for _ in range(3):
            wave = [
                await caller.post(COMPLETIONS, prompt="a", max_tokens=9999, stream=True) for _ in range(5)
            ]
            assert [response.status for response in wave] == [200, 200, 200, 429, 429]
            for response in wave:
                response.close()
            await mesh.caller.until_idle()


@pytest.fixture
def tls(tmp_path):
    def files(name, authority):
        paths = {part: str(tmp_path / f"{name}.{part}") for part in ("ca", "cert", "key")}
        issued = authority.issue_cert("127.0.0.1", "mesh.example")
        authority.cert_pem.write_to_path(paths["ca"])
        issued.cert_chain_pems[0].write_to_path(paths["cert"])
        issued.private_key_pem.write_to_path(paths["key"])
        return Tls(**paths)

    return files("ours", trustme.CA()), files("theirs", trustme.CA())


@pytest.mark.parametrize("mutual", [False, True])
async def test_tls_covers_every_hop(mesh, tls, mutual):
    ours, theirs = tls
    caller = await mesh.start(*FAST, gate=closed(replace(ours, mutual=mutual)))
    assert (await caller.json(COMPLETIONS, prompt="Once"))["choices"]
    visitors = {
        None: False,
        theirs: False,
        replace(theirs, ca=ours.ca): not mutual,
        Tls(ca=ours.ca): not mutual,
        replace(ours, name="mesh.example"): True,
        replace(ours, name="other.example"): False,
    }
    for address in map(str, (mesh.scheduler, mesh.shim.grpc, mesh.replicas[0].address)):
        for visitor, welcome in visitors.items():
            async with transport.channel(address, Credentials(TOKEN, visitor)) as channel:
                call = channel.unary_unary("/grpc.health.v1.Health/Check")(b"")
                assert (await call.code() == grpc.StatusCode.OK) == welcome, (address, visitor)
    async with aiohttp.ClientSession() as http:
        asking = http.get(f"{caller.url}/health", ssl=ssl.create_default_context(cafile=ours.ca))
        (outcome,) = await asyncio.gather(asking, return_exceptions=True)
        assert isinstance(outcome, aiohttp.ClientError) == mutual
    async with dpmesh.connect(str(mesh.scheduler), token=TOKEN, tls=theirs) as client:
        with pytest.raises(MeshError, match="check the --tls flags"):
            await client.status()


@pytest.mark.slow
async def test_certificates_are_renewed_while_serving_and_a_bad_one_keeps_the_old(
    mesh, tls, caplog, monkeypatch
):
    monkeypatch.setattr("dpmesh._net.reloading.POLL_INTERVAL_S", 0.05)
    ours, renewed = tls
    first_ca = shutil.copy(ours.ca, f"{ours.ca}.first")
    caller = await mesh.start(*FAST, gate=closed(ours))

    async def all_show(ca):
        for address in map(str, (mesh.scheduler, mesh.shim.grpc, mesh.replicas[0].address)):
            async with transport.channel(address, Credentials(TOKEN, Tls(ca=ca))) as channel:
                if (
                    await channel.unary_unary("/grpc.health.v1.Health/Check")(b"").code()
                    != grpc.StatusCode.OK
                ):
                    return False
        with suppress(aiohttp.ClientError):
            async with aiohttp.ClientSession() as http:
                return (await http.get(f"{caller.url}/health", ssl=ssl.create_default_context(cafile=ca))).ok

    shutil.copy(renewed.cert, ours.cert)  # which the key does not fit
    await until(lambda: sum("old contents stay in use: cannot use" in line for line in caplog.messages) >= 3)
    assert await all_show(first_ca)
    shutil.copy(renewed.key, ours.key)
    shutil.copy(renewed.ca, ours.ca)
    await until(lambda: all_show(renewed.ca))

    await mesh.scheduler_part.aclose()  # the replica must now dial with the new authority
    await mesh.start_scheduler()
    async with mesh.calling(TOKEN) as later:
        await later.until_ready(1)
        assert (await later.json(COMPLETIONS, prompt="Once"))["choices"]


async def test_vllms_ssl_flags_secure_the_shims_ports_alone(mesh, tls):
    ours, _ = tls
    flags = {"ssl_certfile": ours.cert, "ssl_keyfile": ours.key, "ssl_ca_certs": ours.ca, "ssl_cert_reqs": 2}
    await mesh.start(*FAST, shim={"settings": ShimSettings(**flags)})
    context, url = ssl.create_default_context(cafile=ours.ca), f"https://{mesh.shim.http}/health"
    async with aiohttp.ClientSession() as http:
        with pytest.raises(aiohttp.ClientError):
            await http.get(url, ssl=context)
        context.load_cert_chain(ours.cert, ours.key)
        assert (await http.get(url, ssl=context)).ok
    for visitor, welcome in {None: False, Tls(ca=ours.ca): False, ours: True}.items():
        async with transport.channel(str(mesh.shim.grpc), Credentials(tls=visitor)) as channel:
            code = await channel.unary_unary("/grpc.health.v1.Health/Check")(b"").code()
            assert (code == grpc.StatusCode.OK) == welcome


def test_the_ssl_flags_cannot_undo_mutual_tls(tls):
    with pytest.raises(ValueError, match="would undo --tls-mutual"):
        ShimSettings(ssl_certfile=tls[0].cert, ssl_keyfile=tls[0].key).tls(replace(tls[0], mutual=True))


async def test_a_flag_opens_the_metrics_and_nothing_else(mesh):
    caller = await mesh.start(*FAST, gate=closed(), shim={"settings": ShimSettings(public_metrics=True)})
    async with aiohttp.ClientSession(caller.url) as http:
        paths = ("/metrics", "/load", "/replicas/targets", "/v1/models", "/dashboard/data")
        assert [(await http.get(path)).status for path in paths] == [200, 200, 200, 401, 401]


def test_unusable_tls_files_are_named(tls):
    ours, theirs = tls
    with pytest.raises(ValueError, match=r"cannot use .*ours.cert with .*theirs.key"):
        replace(ours, key=theirs.key)
    with pytest.raises(ValueError, match=r"cannot use missing\.pem for TLS: No such file"):
        Tls(ca="missing.pem")
