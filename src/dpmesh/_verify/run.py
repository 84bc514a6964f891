"""Runs the checks in order: first on the mesh, and then on plain vLLM, which needs the same devices."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil

from dpmesh._config.mesh import MeshConfig
from dpmesh._errors import MeshError, StartError, UsageError
from dpmesh._process.log import Log
from dpmesh._simulator.profile import Profile
from dpmesh._verify import devices, driver, overhead
from dpmesh._verify.answers import ANSWER_TOKENS, PROMPTS, count_swaps
from dpmesh._verify.check import NAMES, CannotRun, Check, Failed, time_limit
from dpmesh._verify.completions import Completions, GreedyAnswer, all_of
from dpmesh._verify.fleet import Aim, Fleet, engine_of
from dpmesh._verify.memory import GpuMemory
from dpmesh._verify.plain import PlainVllm
from dpmesh._verify.profiling import Profiler
from dpmesh.client._offline.private import PrivateMesh, private_mesh
from dpmesh.v1.fleet_pb2 import Capacity, ReplicaInfo

# Each finds its victim in a replica's processes, and gives the act, which must then take no time.
_FAULTS: dict[str, Aim] = {
    "kill": lambda replica: replica.kill,
    "freeze": lambda replica: engine_of(replica).suspend,
}
_FAULT_STREAM_S, _FAULT_TOKENS = 1.0, range(96, 1025)  # long enough for the fault to reach it
_MOST_FIT_ERROR = 0.5


class Verification:
    """One run on a mesh of one model. `say` gets a line as each step begins."""

    def __init__(self, config: MeshConfig, logs: Path, say: Callable[[str], None]) -> None:
        self._config, self._logs, self._say = config, logs, say
        self._checks: dict[str, Check] = {}
        self.profile: Profile | None = None
        self._holdings, self._began, self._limit_s = GpuMemory(), time.monotonic(), 0.0
        # What the mesh did, for plain vLLM to judge.
        self._answers: dict[str, list[GreedyAnswer]] = {}
        self._speed: overhead.Performance | None = None
        self._capacity = Capacity()
        self._plain: PlainVllm | None = None

    async def run(self, ready_timeout_s: float) -> list[Check]:
        """Raises UsageError for a wrong flag."""
        self._say("Starting a private mesh")
        with self._checking("start"):
            async with (
                time_limit(ready_timeout_s, "the replicas were not ready (--ready-timeout)") as starting,
                private_mesh(self._config, {}, all_replicas=True) as mesh,
            ):
                starting.reschedule(None)
                await mesh.while_up(self._try_mesh(mesh))
        if "devices" in self._checks:
            self._say("Checking that the mesh has left nothing behind")
            with self._checking("memory"):
                self._note("memory", await self._holdings.check_freed())
            await self._ask_plain_vllm()
        return [self._checks.get(name) or Check(name, "skip", "the mesh did not run") for name in NAMES]

    @contextmanager
    def _checking(self, *names: str) -> Iterator[None]:
        """An error in the block becomes the outcome of these checks."""
        try:
            yield
        except (CannotRun, Failed, MeshError, StartError, psutil.Error) as error:
            if isinstance(error, UsageError) and not self._checks:
                raise
            for name in names:
                self._checks[name] = Check(name, "skip" if type(error) is CannotRun else "fail", str(error))

    def _note(self, name: str, detail: str, **figures: float) -> None:
        self._checks[name] = Check(name, "pass", detail, {key: round(x, 3) for key, x in figures.items()})

    async def _try_mesh(self, mesh: PrivateMesh) -> None:
        start_s = time.monotonic() - self._began
        self._limit_s = 120 + 3 * start_s + 4 * self._config.stall_timeout_s
        name = (await mesh.client.replicas())[0].info.models[0]
        async with Completions.at(mesh.shim, mesh.token, name) as shim:
            fleet = Fleet(mesh.client, shim, self._limit_s)
            replicas = [each.info for each in await fleet.ready()]
            self._note("start", f"{len(replicas)} replica(s) were ready in {start_s:.0f} s", start_s=start_s)
            first, self._capacity = replicas[0], replicas[0].capacity
            if first.engine == "vllm" and not first.HasField("rank"):
                self._plain = PlainVllm(self._config.models[0].spec.model, first)
            with self._checking("devices"):
                seats = list(map(devices.Seat.of, replicas))
                self._holdings.gpus = {gpu for seat in seats for gpu in seat.gpus}
                self._note("devices", devices.check(seats, self._holdings.gpus_before, driver.survey()))
            with self._checking("answers"):
                await self._collect_answers(fleet, replicas)
            self._say("Measuring latency and throughput")
            with self._checking("overhead"):
                async with fleet.only(first.id):
                    self._speed = await overhead.measure(shim, first.capacity)
            self._say("Timing the engine's steps")
            with self._checking("profile"):
                await self._fit_profile(fleet, first)
            for fault, aim in _FAULTS.items():
                self._say(f"Streaming through a {fault} of a replica")
                with self._checking(fault):
                    await fleet.ready()
                    self._holdings.look()
                    self._answers[fault] = await fleet.through_fault(aim, self._fault_tokens())
            self._holdings.look()

    async def _fit_profile(self, fleet: Fleet, replica: ReplicaInfo) -> None:
        async with fleet.only(replica.id), time_limit(2 * self._limit_s, "the engine was not timed"):
            profiler = Profiler(fleet.shim, replica.capacity, partial(fleet.idle_load, replica.id))
            self.profile, error = await profiler.run()
        if error > _MOST_FIT_ERROR:
            raise Failed(f"a step's time is {error:.0%} from the fit; the host may be busy")
        self._note("profile", f"the step times fit to within {error:.0%}", largest_error=error)

    def _fault_tokens(self) -> int:
        wanted = int(1e6 * _FAULT_STREAM_S / self.profile.base_us) if self.profile else 0
        return max(_FAULT_TOKENS[0], min(wanted, _FAULT_TOKENS[-1], self._capacity.max_model_len // 4))

    async def _collect_answers(self, fleet: Fleet, replicas: list[ReplicaInfo]) -> None:
        answers = []
        for replica in replicas:
            self._say(f"Asking replica {replica.id}")
            async with fleet.only(replica.id):
                answers += await all_of(
                    fleet.shim.stream(GreedyAnswer(each, ANSWER_TOKENS)) for each in PROMPTS
                )
        self._answers["answers"] = answers

    async def _ask_plain_vllm(self) -> None:
        for fault in self._answers.keys() & _FAULTS if not self._plain else ():
            self._note_fault(fault, "were whole")
        compared = [name for name in ("answers", "overhead", *_FAULTS) if name not in self._checks]
        with self._checking(*compared):
            if not self._plain:
                raise CannotRun("plain vLLM has no equal of this replica to compare it with")
            if not compared:
                return
            self._say("Starting plain vLLM, to compare")
            async with self._plain.serving(Log(self._logs / "plain-vllm.log"), self._limit_s) as plain:
                for name, answers in self._answers.items():
                    with self._checking(name):
                        self._note_answers(name, await count_swaps(plain, answers))
                if self._speed:
                    self._say("Measuring its latency and throughput")
                    with self._checking("overhead"):
                        plain_speed = await overhead.measure(plain, self._capacity)
                        self._checks["overhead"] = overhead.judge(self._speed, plain_speed)

    def _note_answers(self, name: str, swaps: int) -> None:
        equal = "equal plain vLLM's" + (f", but for {swaps} near tie(s)" if swaps else "")
        if name in _FAULTS:
            return self._note_fault(name, f"were whole, and {equal}")
        answers = self._answers[name]
        replicas = len({answer.replica_id for answer in answers})
        self._note(name, f"{len(answers)} answers from {replicas} replica(s) {equal}", near_ties=swaps)

    def _note_fault(self, fault: str, outcome: str) -> None:
        answers = self._answers[fault]
        pause_s = max(answer.longest_pause_s for answer in answers)
        detail = f"{len(answers)} streams {outcome}; the longest pause was {pause_s:.1f} s"
        self._note(fault, detail, longest_pause_s=pause_s)
