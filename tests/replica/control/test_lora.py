"""LoRA adapters across a fleet, on the sim engine, whose tokens show which version answered."""

import asyncio
import json
import os
import signal
from contextlib import aclosing

import pytest

from dpmesh import MeshError
from dpmesh._net.connection import SchedulerConnection
from dpmesh._net.credentials import Credentials
from dpmesh._tasks import background
from dpmesh.replica._control.adapters import AdapterMemory
from dpmesh.v1 import error_pb2 as reasons
from tests.replica.engines.contract import collect
from tests.support.caller import COMPLETIONS, joined
from tests.support.local import FAST
from tests.support.processes import error_line, sim_up
from tests.support.waiting import until

GREEDY = {"temperature": 0, "max_tokens": 12}
PROMPT = "word " * 100


@pytest.fixture
def trained(tmp_path):
    def write(weights, folder="sql"):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "adapter_config.json").write_text("{}")
        (tmp_path / folder / "adapter_model.safetensors").write_text(weights)
        return str(tmp_path / folder)

    return write


async def answers(caller, count, model="sql"):
    """The texts that came back, and the replicas that gave them."""
    streams = [caller.client.generate(f"{PROMPT}", model=model, **GREEDY) for _ in range(count)]
    results = await asyncio.gather(*map(collect, streams))
    return set(map(joined, results)), {responses[0].replica_id for responses in results}


async def until_served_by(caller, *ids):
    async def reached():
        return [tuple(status.serving) for status in await caller.client.adapters()] == [ids]

    await until(reached)


async def refusal(awaitable):
    with pytest.raises(MeshError) as failure:
        await awaitable
    return failure.value


async def test_an_adapter_reaches_restarted_and_new_replicas_and_never_gives_way_to_the_base(mesh, trained):
    caller = await mesh.start(*FAST, "--max-num-seqs", 2, replicas=2)
    assert (await caller.client.add_adapter("sql", trained("1"))).serving == ["r0", "r1"]
    wanted, _ = await answers(caller, 1)
    assert wanted != (await answers(caller, 1, "m"))[0]
    await mesh.replicas[0].kill()
    async with background(answers(caller, 100)) as meanwhile:
        await mesh.add_replica(*FAST, "--max-num-seqs", 2, replica_id="r0")
        await mesh.add_replica(*FAST, "--max-num-seqs", 2, replica_id="r2")
        assert (await meanwhile)[0] == wanted
    await until_served_by(caller, "r0", "r1", "r2")
    await caller.client.drain("r1")
    assert await answers(caller, 20) == (wanted, {"r0", "r2"})
    assert (await caller.json(COMPLETIONS, model="sql", prompt="a"))["model"] == "sql"


async def test_a_replacement_answers_at_once_and_from_no_cache_while_open_streams_keep_theirs(mesh, trained):
    caller = await mesh.start()
    await caller.client.add_adapter("sql", trained("1"))
    old = await caller.text(PROMPT, model="sql", **GREEDY)
    stream = caller.client.generate(PROMPT, model="sql", temperature=0, max_tokens=100_000)
    head = [await anext(stream)]
    await caller.client.add_adapter("sql", trained("2"))
    new = await collect(caller.client.generate(PROMPT, model="sql", **GREEDY))
    assert joined(new) != old
    assert new[-1].usage.cached_tokens == 0
    head += [await anext(stream) for _ in range(11)]
    assert joined(head) == old
    await stream.aclose()


@pytest.mark.parametrize("replaced", [False, True])
async def test_a_stream_moves_only_to_the_same_version(mesh, trained, replaced):
    caller = await mesh.start(replicas=2)
    await caller.client.add_adapter("sql", trained("1"))
    stream = caller.client.generate("Once", model="sql", temperature=0, max_tokens=100_000)
    first = await anext(stream)
    if replaced:
        await caller.client.add_adapter("sql", trained("2"))
    lost, left = sorted(mesh.replicas, key=lambda replica: replica.id != first.replica_id)
    await lost.kill()
    if replaced:
        assert "its adapter has been replaced" in str(await refusal(collect(stream)))
    else:
        moved = [first, *[await anext(stream) for _ in range(lost.engine.load().decoded_tokens + 5)]]
        await stream.aclose()
        assert left.engine.load().decoded_tokens > 5
        assert joined(moved) == await caller.text("Once", model="sql", temperature=0, max_tokens=len(moved))


async def test_files_that_changed_since_the_add_are_not_served_until_it_is_repeated(mesh, trained):
    caller = await mesh.start(*FAST)
    await caller.client.add_adapter("sql", trained("1"))
    folder = trained("2")
    await mesh.add_replica(*FAST)

    async def errors():
        return (await caller.client.adapters())[0].errors

    assert "not those that were added" in (await until(errors))["r1"]
    assert (await answers(caller, 8))[1] == {"r0"}
    await mesh.replicas[0].kill()
    assert "see `dpctl lora list`" in str(await refusal(answers(caller, 1)))
    assert (await caller.client.add_adapter("sql", folder)).serving == ["r1"]


async def test_a_bad_adapter_is_named_and_changes_nothing(mesh, trained, tmp_path):
    caller = await mesh.start(*FAST)
    await mesh.add_replica("--no-enable-lora", model="plain")
    await mesh.add_replica(model="other")
    add, good = caller.client.add_adapter, trained("1")
    await add("sql", good, model="m")
    before = await caller.client.adapters(), await answers(caller, 1)
    for name, source, model, cause in [
        ("sql", str(tmp_path / "missing"), "m", "there is no folder"),
        ("sql", str(tmp_path), "m", "has no adapter_config.json"),
        ("sql", good, "other", "already an adapter of 'm'"),
        ("other", good, "m", "is the name of a model"),
        ("a\x1b[2J", good, "m", "printable"),
        ("a" * 257, good, "m", "1 to 256"),
        ("new", good, "plain", "--enable-lora"),
        ("new", good, "absent", "does not exist"),
        ("new", good, "", "name a model"),
    ]:
        assert cause in str(await refusal(add(name, source, model=model)))
    assert (await caller.client.adapters(), await answers(caller, 1)) == before


async def test_a_removed_adapter_is_not_found_even_after_a_replica_that_missed_it_returns(mesh, trained):
    caller = await mesh.start(*FAST)
    await caller.client.add_adapter("sql", trained("1"))
    stale = AdapterMemory("m")
    async with (
        aclosing(SchedulerConnection(str(mesh.scheduler), Credentials())) as way,
        background(stale.run(way)),
    ):
        await until(lambda: stale._report.held.adapters)
    await caller.client.remove_adapter("sql")
    assert (await refusal(answers(caller, 1))).reason == reasons.MODEL_NOT_FOUND
    assert "no adapter 'sql'" in str(await refusal(caller.client.remove_adapter("sql")))
    async with (
        aclosing(SchedulerConnection(str(mesh.scheduler), Credentials())) as way,
        background(stale.run(way)),
    ):
        await until(lambda: not stale._report.held.adapters)
    assert await caller.client.adapters() == []


async def test_replicas_without_a_supervisor_carry_adapters_over_to_a_new_scheduler(mesh, trained):
    await (await mesh.start(*FAST)).client.add_adapter("sql", trained("1"))
    wanted, _ = await answers(mesh.caller, 1)
    await mesh.scheduler_part.aclose()
    await mesh.start_scheduler()
    async with mesh.calling(None) as mesh.caller:
        await until_served_by(mesh.caller, "r0")
        await mesh.replicas[0].kill()
        await mesh.add_replica(*FAST)
        assert await answers(mesh.caller, 1) == (wanted, {"r1"})


@pytest.mark.slow
async def test_the_commands_and_a_supervisor_that_alone_remembers(trained, tmp_path):
    trained("1")
    with sim_up(*FAST) as up:
        added = up.dpctl("lora", "add", "sql", "sql", cwd=tmp_path)
        assert added.stdout == "sql is served by 1 replica(s) of m\n"
        assert "there is no folder" in error_line(up.dpctl("lora", "add", "sql", "./missing"))
        async with up.calling() as caller:
            wanted, _ = await answers(caller, 1)
            (replica,) = await caller.ready()
        scheduler = up.part("scheduler")
        os.kill(replica.info.pid, signal.SIGKILL)
        scheduler.kill()

        async def restored():
            async with up.calling() as caller:
                try:
                    return [tuple(status.serving) for status in await caller.client.adapters()] == [
                        (replica.info.id,)
                    ]
                except MeshError:
                    return False

        await until(restored)
        async with up.calling() as caller:
            assert (await answers(caller, 1))[0] == wanted
        (row,) = json.loads(up.dpctl("lora", "list", "-o", "json").stdout)
        assert (row["name"], row["model"], row["source"]) == ("sql", "m", str(tmp_path / "sql"))
        assert up.dpctl("lora", "remove", "sql").stdout == "sql is removed from m\n"
        assert "No adapter" in up.dpctl("lora", "list").stderr
