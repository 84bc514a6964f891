"""The traffic, the SLOs and the fleets that every rule is measured on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from bench.routing import generated
from dpmesh._simulator.replay import Scenario
from dpmesh._simulator.trace import read_trace
from dpmesh._simulator.traffic import Traffic
from dpmesh._slo import Slo
from dpmesh.replica._engines.sim.hardware import Hardware, StepTime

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
SLOS = {
    "default": Slo(),
    "fast tokens": Slo(tpot_s=0.025),
    "strict": Slo(share=0.99),
    "relaxed": Slo(ttft_s=5, tpot_s=0.1),
}
OTHER_SLOS = {
    "0.5 s, 35 ms, 95%": Slo(ttft_s=0.5, tpot_s=0.035, share=0.95),
    "3 s, 20 ms, 80%": Slo(ttft_s=3, tpot_s=0.02, share=0.8),
}
_SLOW_STEPS = StepTime(prefill_token_us=31, decode_us=35, decode_context_us=0.076)
OTHER_FLEETS = {
    "2 replicas": [Hardware()] * 2,
    "slow steps": [Hardware(step_time=_SLOW_STEPS)] * 8,
}
EIGHT = Scenario([Hardware()] * 8, loop_s=600, bounded=True)


@dataclass(frozen=True)
class Workload:
    name: str
    setting: str  # the SLO or the fleet
    traffic: Traffic
    setup: Scenario = EIGHT


def public(folder: Path) -> dict[str, Traffic]:
    found = {name: folder / file for name, file in TRACES.items() if (folder / file).exists()}
    return {name: read_trace(path, Hardware.kv_tokens) for name, path in found.items()}


def under_slos(traces: Mapping[str, Traffic], slos: Mapping[str, Slo]) -> list[Workload]:
    pairs = product(traces, slos)
    return [Workload(name, slo, traces[name], replace(EIGHT, slo=slos[slo])) for name, slo in pairs]


def on_other_fleets(traces: Mapping[str, Traffic]) -> list[Workload]:
    pairs = product(traces, OTHER_FLEETS)
    return [Workload(name, key, traces[name], replace(EIGHT, fleet=OTHER_FLEETS[key])) for name, key in pairs]


def made_up() -> list[Workload]:
    half_slow = [Hardware()] * 4 + [Hardware(speed=1 / 2.5)] * 4
    return [
        Workload("agents", "default", generated.agents()),
        Workload("reasoning", "default", generated.reasoning()),
        Workload("one size", "2 replicas", generated.one_size(), replace(EIGHT, fleet=[Hardware()] * 2)),
        Workload("chat", "half slow", generated.chat(), replace(EIGHT, fleet=half_slow)),
        Workload("chat", "16 slots", generated.chat(), replace(EIGHT, fleet=[Hardware(max_num_seqs=16)] * 8)),
    ]
