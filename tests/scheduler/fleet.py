"""Drives the scheduler's core with a virtual clock."""

from copy import copy
from itertools import count

from dpmesh._config.scheduler import SchedulerSettings
from dpmesh.scheduler._core import Core
from dpmesh.scheduler._monitoring.status import replica_statuses
from dpmesh.v1 import fleet_pb2 as pb
from dpmesh.v1.lease_pb2 import Demand
from dpmesh.v1.scheduler_pb2 import AssignRequest, HeartbeatRequest


class Fleet:
    def __init__(self, **settings):
        self.core = Core(SchedulerSettings(**settings))
        self.now = 0.0
        self.answers = {}
        self._infos = {}
        self._ids = count(1)

    def note(self, assignments):
        for assignment in assignments:
            assert assignment.id not in self.answers, "a request was answered twice"
            self.answers[assignment.id] = assignment

    def join(
        self,
        name,
        *,
        models=("m",),
        slots=256,
        blocks=10_000,
        max_loras=0,
        context=32_768,
        about=None,
        kv_format=0,
        **load,
    ):
        capacity = pb.Capacity(
            max_num_seqs=slots,
            max_num_batched_tokens=8192,
            total_blocks=blocks,
            kv_tokens=16 * blocks,
            max_model_len=context,
            max_loras=max_loras,
            kv_format=kv_format,
            kv_address=f"{name}:5710" if kv_format else "",
        )
        self._infos[name] = pb.ReplicaInfo(
            id=name, incarnation=next(self._ids), models=models, capacity=capacity, **about or {}
        )
        self.beat(name, info=self._infos[name], **load)
        return self._infos[name]

    def beat(
        self,
        name,
        *,
        ack=(),
        first=(),
        ended=(),
        outputs=(),
        state=pb.REPLICA_STATE_READY,
        sequence=None,
        info=None,
        afresh=False,
        holdings=(),
        **load,
    ):
        capacity = self._infos[name].capacity
        load = pb.Load(**{"free_blocks": capacity.total_blocks, **load})
        load.seq_headroom = max(0, capacity.max_num_seqs - load.running - load.waiting)
        heartbeat = HeartbeatRequest(
            sequence=sequence or next(self._ids),
            info=info and copy(info),
            state=state,
            load=load,
            acknowledged=ack,
            ended=ended,
            output_tokens=outputs,
            holdings_afresh=afresh,
        )
        for lease_id, tokens, cached, *fetched in first:
            fetched = dict(zip(("host_tokens", "peer_tokens", "fetch_s"), fetched, strict=False))
            heartbeat.first_tokens.add(
                lease_id=lease_id, prompt_tokens=tokens, cached_tokens=cached, **fetched
            )
        for key, gpu, host in holdings:
            heartbeat.holdings.add(id=key, gpu_tokens=gpu, host_tokens=host)
        self.note(self.core.heartbeat(name, heartbeat, self.now))

    def leave(self, name):
        self.note(self.core.replica_left(name, self.now))

    def ask(self, model="m", *, tokens=10, sequences=1, prefix=None, max_tokens=0, media=0, **fields):
        """Prompts with one `prefix` share all that the shorter has."""
        demand = Demand(
            prompt_tokens=tokens, sequences=sequences, max_output_tokens=max_tokens, media_tokens=media
        )
        if prefix is not None:
            demand.prefix_ends[:] = range(128, tokens + 1, 128)
            demand.prefix_hashes[:] = [prefix << 32 | end for end in demand.prefix_ends]
        request = AssignRequest(id=next(self._ids), model=model, demand=demand, **fields)
        self.note(self.core.request(request, self.now))
        return request.id

    def serve(self, request_id, tokens, cached=0):
        """Reports the request's whole life in one heartbeat."""
        self.beat(
            self.where(request_id), ack=[request_id], first=[(request_id, tokens, cached)], ended=[request_id]
        )

    def ask_on(self, name, **fields):
        """A request that avoids every other replica."""
        return self.ask(
            avoid=[info.incarnation for key, info in self._infos.items() if key != name], **fields
        )

    def streams(self, name, number, *, tokens=10, replacing=(), steps=0, **fields):
        """Requests that have just had their first tokens, and are all that the replica is running."""
        ids = [self.ask_on(name, tokens=tokens, **fields) for _ in range(number)]
        assert {self.where(each) for each in ids} == {name}
        first = [(each, tokens, 0) for each in ids]
        self.beat(name, ack=ids, first=first, ended=replacing, running=number, steps=steps)
        return ids

    def complete(self, name, *, tokens=1, output_tokens=1, decode_s=0, **fields):
        """Runs one request from start to end on an idle replica."""
        ids = self.streams(name, 1, tokens=tokens, **fields)
        self.now += decode_s
        self.beat(name, ended=ids, steps=output_tokens - 1)

    def spend_error_budget(self, name, misses=40):
        for _ in range(misses):
            self.complete(name, decode_s=2)

    def show_speed(self, name, *, step_s=0.005, token_s=25e-6):
        """Reports work done at this speed. The defaults are what the scheduler assumes until then."""
        for turn in range(1, 21):
            steps, tokens = 10 * turn, 8000 * (turn // 2)
            self.beat(name, steps=steps, prefilled_tokens=tokens, busy_s=steps * step_s + tokens * token_s)
        self.beat(name)

    def release(self, request_id):
        self.note(self.core.release(request_id, self.now))

    def wait(self, seconds):
        self.now += seconds
        self.note(self.core.tick(self.now))

    def where(self, request_id):
        """The replica that it was given, or None while it waits."""
        answer = self.answers.get(request_id)
        assert answer is None or answer.HasField("lease"), answer.error
        return answer and answer.lease.replica_id

    def refusal(self, request_id):
        return self.answers[request_id].error

    def load(self, name):
        return next(status.load for status in replica_statuses(self.core.datastore) if status.info.id == name)

    def nodes(self):
        """All of the prompts' tree but its root."""
        found = [self.core.datastore.index._root]
        for node in found:
            found += (node.children or {}).values()
        return found[1:]
