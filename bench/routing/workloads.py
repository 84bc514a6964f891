"""The traffic and the fleets that every rule is measured on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from bench.routing import generated
from dpmesh._simulator.replay import Scenario
from dpmesh._simulator.trace import read_trace
from dpmesh._simulator.traffic import Traffic
from dpmesh.replica._engines.sim.batcher import Hardware, StepTime

TRACES = {
    "Mooncake conversation": "mooncake_conversation_trace.jsonl",
    "Mooncake synthetic": "mooncake_synthetic_trace.jsonl",
    "Azure conv": "AzureLLMInferenceTrace_conv.csv",
    "Azure code": "AzureLLMInferenceTrace_code.csv",
}
ORIGINS = (
    "The Mooncake traces are in FAST25-release/traces of github.com/kvcache-ai/Mooncake, and the Azure ones "
    "in data/ of github.com/Azure/AzurePublicDataset. docs/benchmarks.md says how to prepare them."
)
EIGHT = Scenario([Hardware()] * 8)


def _step_time(token_us: float, decode_us: float, context_us: float) -> Scenario:
    cost = StepTime(prefill_token_us=token_us, decode_us=decode_us, decode_context_us=context_us)
    return Scenario([Hardware(step_time=cost)] * 8)


VARIANTS = {
    "looped": replace(EIGHT, loop_s=600),
    "2-replicas": Scenario([Hardware()] * 2),
    "64-replicas": Scenario([Hardware()] * 64),
    "fast-steps": _step_time(17, 5, 0.039),
    "slow-steps": _step_time(31, 35, 0.076),
}


@dataclass(frozen=True)
class Workload:
    name: str
    traffic: Traffic
    setup: Scenario = EIGHT


def public(folder: Path) -> Iterator[Workload]:
    for name, file in TRACES.items():
        if (folder / file).exists():
            yield Workload(name, read_trace(folder / file, Hardware.kv_tokens))


def made_up() -> Iterator[Workload]:
    yield Workload("agents", generated.agents())
    yield Workload("reasoning", generated.reasoning())
    yield Workload("half slow", generated.chat(), Scenario([Hardware()] * 4 + [Hardware(speed=1 / 2.5)] * 4))
    yield Workload("16 slots", generated.chat(), Scenario([Hardware(max_num_seqs=16)] * 8))
