"""In any order of events, each lease is counted once and nothing waits that could be placed."""

import copy
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from dpmesh.scheduler._core import LEASE_LIFETIME_S
from dpmesh.scheduler._prefix.cache import IN_USE
from dpmesh.scheduler._routing.policy import POLICIES, RoutingContext
from dpmesh.v1.scheduler_pb2 import PRIORITY_BATCH, PRIORITY_INTERACTIVE
from tests.scheduler.fleet import Fleet

NAMES = st.sampled_from("abc")
SLOTS, MAX_QUEUE = 3, 4


class RandomEvents(RuleBasedStateMachine):
    """Keeps its own books, and compares them with the core's after each event."""

    @initialize(policy=st.sampled_from(sorted(POLICIES)))
    def begin(self, policy):
        self.fleet = Fleet(policy=policy, max_queue=MAX_QUEUE)
        self.policy = POLICIES[policy]
        self.tokens = {}
        self.queued = {}  # with deadlines
        self.leased = {}  # with replicas and expiry
        self.running = {}  # by replica
        self.start("a")

    def settle(self):
        for request in self.queued.keys() & self.fleet.answers.keys():
            del self.queued[request]
            if name := self.fleet.answers[request].lease.replica_id:
                self.leased[request] = (name, self.fleet.now + LEASE_LIFETIME_S)

    def leases_on(self, name):
        return [request for request, (holder, _) in self.leased.items() if holder == name]

    def forget(self, requests):
        for request in requests:
            self.leased.pop(request, None)

    @rule(name=NAMES)
    def start(self, name):
        self.forget(self.leases_on(name))
        self.running[name] = []
        self.fleet.join(name, slots=SLOTS, blocks=4000)

    @rule(name=NAMES)
    def die(self, name):
        self.forget(self.leases_on(name))
        self.running.pop(name, None)
        self.fleet.leave(name)

    @rule(
        count=st.integers(1, 4),
        tokens=st.sampled_from([10, 600, 2000, 30_000]),
        prefix=st.sampled_from([None, 1, 2]),
        tenant=st.sampled_from("xy"),
        priority=st.sampled_from([PRIORITY_INTERACTIVE, PRIORITY_BATCH]),
        timeout_s=st.sampled_from([None, 0, 3]),
    )
    def ask(self, count, **fields):
        for _ in range(count):
            request = self.fleet.ask(**fields)
            self.tokens[request] = fields["tokens"]
            self.queued[request] = (
                None if fields["timeout_s"] is None else self.fleet.now + fields["timeout_s"]
            )

    @rule(data=st.data())
    def release(self, data):
        request = data.draw(st.sampled_from([0, *self.queued, *self.leased]))
        self.queued.pop(request, None)
        self.forget([request])
        self.fleet.release(request)

    @rule(name=NAMES, arrived=st.integers(0, 3), finished=st.integers(0, 3), repeat=st.booleans())
    def heartbeat(self, name, arrived, finished, repeat):
        if name in self.running:
            seen = self.leases_on(name)[:arrived]
            self.forget(seen)
            running = self.running[name] + seen
            ended, self.running[name] = running[:finished], running[finished:]
            first = [(request, self.tokens[request], 0) for request in seen]
            for _ in range(1 + repeat):
                self.fleet.beat(name, ack=seen, first=first, ended=ended, running=len(self.running[name]))

    @rule(seconds=st.sampled_from([0.5, 6]))
    def time_passes(self, seconds):
        for name, running in self.running.items():
            self.fleet.beat(name, running=len(running))
        self.settle()
        self.forget([request for request, (_, end) in self.leased.items() if end <= self.fleet.now + seconds])
        self.fleet.wait(seconds)

    @invariant()
    def the_books_agree(self):
        self.settle()
        core = self.fleet.core
        lists = [entries for queue in core.queues.values() for entries in queue.by_weights().values()]
        waiting = [entry.request for entries in lists for entry in entries]
        assert sorted(request.id for request in waiting) == sorted(self.queued)
        assert all(sum(request.batch == batch for request in waiting) <= MAX_QUEUE for batch in (False, True))
        assert all(deadline is None or deadline > self.fleet.now for deadline in self.queued.values())
        assert self.running or not self.queued
        for name, running in self.running.items():
            endpoint, load = core.datastore.endpoints[name], self.fleet.load(name)
            assert sorted(endpoint.load.leased) == sorted(self.leases_on(name))
            assert sorted(endpoint.load.decoding) == sorted(running)
            assert load.waiting == len(endpoint.load.leased) <= SLOTS - len(running)
            assert bool(load.queued_tokens) == bool(endpoint.load.leased)

    @invariant()
    def the_tree_holds_exactly_what_is_open_or_cached(self):
        core, nodes = self.fleet.core, self.fleet.nodes()
        endpoints = {*core.datastore.endpoints.values(), *(lease[1] for lease in core._leases.values())}
        placed = [each for e in endpoints for each in (*e.load.leased.values(), *e.load.decoding.values())]
        in_use = [each.request.prompt for each in placed if each.request.prompt]
        queued = [record.entry.request.prompt for record in core._waiting.values()]
        pins, counts = Counter(prompt.leaf for prompt in queued if prompt), Counter()
        for cache in {*core.datastore.index._caches.values(), *(prompt.cache for prompt in in_use)}:
            prompts = [(prompt.leaf, IN_USE) for prompt in in_use if prompt.cache is cache]
            for node, count in prompts + [(leaf, 1) for leaf, _, _ in cache._finished]:
                pins[node] += 1
                while node.parent:
                    counts[node, cache] += count
                    node = node.parent
            unused = sum(node.end - node.parent.end for node in nodes if 0 < counts[node, cache] < IN_USE)
            assert cache._unused_tokens == unused + sum(tail for _, tail, _ in cache._finished)
        assert {(node, cache): n for node in nodes for cache, n in node.holders.items()} == counts
        assert all(node.pins == pins[node] and (node.pins or node.children) for node in nodes)

    @invariant()
    def nothing_waits_that_the_policy_would_admit(self):
        if queue := self.fleet.core.queues.get("m"):
            served = self.fleet.core.datastore.served("m")
            assert not self.policy(RoutingContext(queue.front()[0], served, self.fleet.now, claims={})).go
            assert copy.deepcopy(self.fleet.core)._dispatch(["m"], self.fleet.now, thorough=True) == []


TestRandomEvents = RandomEvents.TestCase
TestRandomEvents.settings = settings(max_examples=40, stateful_step_count=40)
