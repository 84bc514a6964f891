"""Hosts are upgraded one at a time, so the release's parts and this tree's work together in one mesh."""

import json
import os
import signal
from contextlib import ExitStack, contextmanager
from itertools import islice

import pytest

from tests.compat.users import ENDLESS, RELEASED_BIN, SHORT, fetch, opened, printed
from tests.support.engines import require
from tests.support.processes import THIS_BIN, dpctl, running
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.extra, pytest.mark.slow]
BINS = {"old": RELEASED_BIN, "new": THIS_BIN}
OTHER = {"old": "new", "new": "old"}
BLOCK_TOKENS = 16  # in the sim engine


def each_version(name):
    return pytest.mark.parametrize(name, BINS, ids=lambda version: f"{version} {name}")


class Fleet:
    """One scheduler, with a shim and a `dpctl up --join` of each version."""

    def __init__(self, stack, version):
        def start(version, *words):
            return stack.enter_context(running(BINS[version] / "dpctl", *words))

        scheduler = start(version, "scheduler", "--listen", "127.0.0.1:0", "--policy", "round-robin")
        self.address = scheduler.expect(r"listening on (\S+)\n")[1]
        joining = ("up", "m", "--engine", "sim", "--replicas", 1, "--join", self.address)
        self.hosts = {each: start(each, *joining) for each in BINS}
        serving = ("shim", "--scheduler", self.address, "--port", 0, "--grpc-port", 0)
        shims = {each: start(each, *serving) for each in BINS}
        self.urls = {each: shims[each].expect(r"listening on (\S+),")[1] + "/v1/completions" for each in BINS}

    def run(self, *words, operator="new"):
        return printed(dpctl(*words, "--scheduler", self.address, "-o", "json", bin=BINS[operator]))

    def on(self, host):
        pids = {process.pid for process in self.hosts[host].family()}
        return [replica for replica in self.run("replicas", "list") if replica["pid"] in pids]

    def until(self, host, **fields):
        """The host's one replica, once it has these values."""
        (found,) = wait_until(lambda: [r for r in self.on(host) if fields.items() <= r.items()])
        return found

    @contextmanager
    def stream_on(self, replica, shim, **body):
        """Opens endless streams until one is given to this replica, and yields the texts of its tokens."""
        for _ in range(20):
            with opened(self.urls[shim], ENDLESS | body) as reply:
                assert reply.status == 200, reply.read()
                if reply.headers["x-dpmesh-replica"] == replica["id"]:
                    yield texts(reply)
                    return
        pytest.fail(f"{replica['id']} is given no request")


def texts(reply):
    for line in reply:
        if line.startswith(b"data: {"):
            event = json.loads(line.removeprefix(b"data: "))
            assert "choices" in event, event
            yield event["choices"][0]["text"]


@pytest.fixture(scope="module", params=BINS, ids=lambda version: f"{version} scheduler")
def started(request):
    require(RELEASED_BIN / "dpctl")
    with ExitStack() as stack:
        yield Fleet(stack, request.param)


@pytest.fixture
def fleet(started):
    for host in BINS:
        started.until(host, state="ready", running=0)
    return started


@each_version("shim")
def test_replicas_of_both_versions_stream_the_same_answer(fleet, shim):
    expected = json.loads(fetch(fleet.urls[shim], SHORT).text)["choices"][0]["text"]
    for host in BINS:
        with fleet.stream_on(fleet.until(host), shim) as stream:
            assert "".join(islice(stream, SHORT["max_tokens"])) == expected
    with opened(fleet.urls[shim], SHORT | {"stream": True}) as reply:
        assert reply.read().endswith(b"data: [DONE]\n\n")


@each_version("operator")
def test_the_status_counts_both_hosts(fleet, operator):
    (model,) = fleet.run("status", operator=operator)
    assert (model["model"], model["replicas"], model["ready_replicas"]) == ("m", 2, 2)


@each_version("operator")
@each_version("host")
def test_a_drain_lets_a_stream_finish_and_can_be_undone(fleet, host, operator):
    replica, other = fleet.until(host), fleet.until(OTHER[host])
    for _ in range(2):  # a second command must not be taken for the first
        with fleet.stream_on(replica, operator) as stream:
            fleet.run("replicas", "drain", replica["id"], operator=operator)
            fleet.until(host, state="draining", running=1)
            given = {fetch(url, SHORT).headers["x-dpmesh-replica"] for url in [*fleet.urls.values()] * 3}
            assert given == {other["id"]}
            assert len(list(islice(stream, 20))) == 20
            fleet.until(host, state="draining", running=1)
        (drained,) = fleet.run("replicas", "drain", replica["id"], "--wait", operator=operator)
        assert (drained["state"], drained["pid"]) == ("drained", replica["pid"])
        fleet.run("replicas", "drain", replica["id"], "--undo", operator=operator)
        fleet.until(host, state="ready", pid=replica["pid"])
    with fleet.stream_on(replica, operator) as stream:
        assert next(stream)


@each_version("host")
def test_a_restart_replaces_the_process_and_ends_a_drain(fleet, host):
    before = fleet.until(host)
    fleet.run("replicas", "drain", before["id"], "--wait")
    (after,) = fleet.run("replicas", "restart", before["id"], "--wait", operator=OTHER[host])
    assert (after["state"], after["restarts"]) == ("ready", before["restarts"] + 1)
    assert after["pid"] != before["pid"]
    with fleet.stream_on(after, host) as stream:
        assert next(stream)


@each_version("operator")
def test_both_hosts_follow_a_count(fleet, operator):
    for count in (4, 2):
        fleet.run("scale", "m", count, "--wait", operator=operator)
        wait_until(lambda count=count: [len(fleet.on(host)) for host in BINS] == [count // 2] * 2)


@each_version("operator")
def test_both_hosts_serve_an_adapter(fleet, operator):
    name, replicas = f"by-{operator}", [fleet.until(host) for host in BINS]
    added = fleet.run("lora", "add", name, "org/sql", operator=operator)
    assert sorted(added["serving"]) == sorted(replica["id"] for replica in replicas)
    answers = set()
    for replica in replicas:
        with fleet.stream_on(replica, operator, model=name) as stream:
            answers.add("".join(islice(stream, 20)))
    with fleet.stream_on(replicas[0], operator) as stream:
        assert len(answers - {"".join(islice(stream, 20))}) == 1


@each_version("shim")
@each_version("host")
def test_a_stream_continues_on_the_other_version_when_its_replica_is_killed(fleet, host, shim):
    victim = fleet.until(host)
    with fleet.stream_on(victim, shim) as stream:
        fleet.until(OTHER[host], running=0)
        got = list(islice(stream, 20))
        os.kill(victim["pid"], signal.SIGKILL)
        survivor = fleet.until(OTHER[host], running=1)
        # The survivor holds blocks for every token that the victim made, so this reads past them all.
        held = (survivor["total_blocks"] - survivor["free_blocks"] + 2) * BLOCK_TOKENS
        got += islice(stream, held)
    assert len(got) == 20 + held
    with opened(fleet.urls[shim], ENDLESS | {"max_tokens": len(got)}) as reply:
        assert got == list(texts(reply))
    fleet.until(host, state="ready", restarts=victim["restarts"] + 1)
