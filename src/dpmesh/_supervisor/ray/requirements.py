"""What a unit asks of Ray and what it gets. The engine's flags are read on a head that may have no vLLM."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dpmesh._config.engine import EngineSpec, flag_value
from dpmesh._config.flags import last_flag
from dpmesh._config.model import ModelConfig
from dpmesh._errors import UsageError
from dpmesh._net.address import Address
from dpmesh._process.memory import GIB
from dpmesh.replica._engines.ranks import read_ranks

MAX_GPUS = 4096  # for one replica or group
_PARALLELISMS = ("tensor", "pipeline", "prefill-context", "data")
_BACKEND_FLAGS = ("distributed-executor-backend", "data-parallel-backend")
_PLACEMENT_FLAGS = ("nnodes", "node-rank", "master-addr", "master-port", "device-ids")


@dataclass(frozen=True)
class Requirements:
    """The resources that one replica or expert-parallel group needs, as Ray's bundles."""

    name: str  # that the model is served under
    seed: int | None
    bundle: Mapping[str, float]  # each is within one node
    ranks: Sequence[int] = ()  # of an expert-parallel group, with a bundle each
    stages: int = 1  # of a pipeline, with a bundle each

    @property
    def bundles(self) -> int:
        return len(self.ranks) or self.stages

    def describe(self) -> str:
        amounts = " and ".join(
            f"{amount / GIB:.4g} GiB of memory" if name == "memory" else f"{amount:g} {name}"
            for name, amount in self.bundle.items()
        )
        if self.bundles == 1:
            return f"a Ray node with {amounts} free"
        parts = "ranks" if self.ranks else "stages"
        return f"Ray nodes with {amounts} free for each of {self.bundles} {parts}"

    def room(self, nodes: Sequence[Mapping[str, float]]) -> int:
        """How many such units fit, given what is free on each node."""
        amounts = self.bundle.items()
        fits = (min(int(free.get(name, 0) / amount + 1e-6) for name, amount in amounts) for free in nodes)
        return sum(fits) // self.bundles


@dataclass(frozen=True)
class Location:
    """The node and the GPUs that Ray gave to one bundle."""

    node_id: str
    host: str
    gpus: str  # as CUDA_VISIBLE_DEVICES names them
    free: Address  # a port that the other nodes can reach


def served_names(models: Sequence[ModelConfig], resources: Mapping[str, float]) -> list[str]:
    """The name of each model. Raises UsageError for one that cannot run on Ray."""
    names: dict[str, ModelConfig] = {}
    for model in models:
        with model.located():
            if model.gpus is not None:
                raise UsageError("Ray chooses the GPUs, so they cannot be named; see --ray-resources")
            if (name := read_requirements(model.spec, resources).name) in names:
                raise UsageError(model.clash(name, names[name]))
            names[name] = model
    return list(names)


def read_requirements(spec: EngineSpec, resources: Mapping[str, float]) -> Requirements:
    """`resources` add to what each bundle asks for, or replace it."""
    flags, group = spec.flags, read_ranks(spec.flags)
    for name in _PLACEMENT_FLAGS:
        if last_flag(flags, name):
            raise UsageError(f"leave out --{name}: Ray places the replicas, and -pp lets one span nodes")
    if "ray" in (flag_value(flags, name, str, None) for name in _BACKEND_FLAGS):
        raise UsageError("leave out vLLM's own `ray` backend, which would ask Ray for the GPUs a second time")
    if last_flag(flags, "config"):
        raise UsageError("give flags in place of --config, which could hide how many GPUs a replica needs")
    if group and len(group.local) < group.size:
        raise UsageError("Ray places all the ranks of a group; leave out the flags that choose some of them")
    sizes = {kind: flag_value(flags, f"{kind}-parallel-size", int, 1) for kind in _PARALLELISMS}
    if min(sizes.values()) < 1 or (gpus := math.prod(sizes.values())) > MAX_GPUS:
        raise UsageError(f"each parallel size must be at least 1, and their product at most {MAX_GPUS}")
    ranks, stages = list(group.local) if group else [], sizes["pipeline"] if sizes["data"] == 1 else 1
    bundle = {"GPU": gpus // (len(ranks) or stages), **resources}
    if not (bundle := {name: amount for name, amount in bundle.items() if amount}):
        raise UsageError('--ray-resources leaves nothing to ask for; without GPUs, try {"GPU": 0, "CPU": 1}')
    # A KV cache of a stated size is no limit on a GPU, where vLLM still asks for 92% to be free.
    limits = ["gpu-memory-utilization"] + ["kv-cache-memory-bytes"] * ("GPU" not in bundle)
    if spec.engine == "vllm" and bundle.get("GPU", 0) < 1 and not any(last_flag(flags, n) for n in limits):
        raise UsageError("without whole GPUs, give --gpu-memory-utilization, or one replica takes it all")
    if spec.allocated_gib:
        bundle["memory"] = bundle.get("memory", 0) + math.ceil(spec.allocated_gib * GIB / stages)
    served = last_flag(flags, "served-model-name")
    name = spec.name or (served.values[0] if served and served.values else spec.model)
    return Requirements(name, flag_value(flags, "seed", int, None), bundle, ranks, stages)
