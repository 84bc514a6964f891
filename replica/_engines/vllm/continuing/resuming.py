"""Has vLLM's engine take a new request that already has output, as it takes one that it has preempted.

Grammars, penalties, seeds and budgets then go on by themselves. The classes run in the engine's processes,
and lean on private parts of vLLM: `fits` looks for those, and a replica tries the whole before it serves.
"""

from array import array
from collections.abc import Sequence
from typing import Any

import torch  # type: ignore[import-not-found]
from vllm.v1.metrics import stats
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

Scheduler: Any = object  # for the additions, to which `extending` gives their real base
OUTPUT_KEY = "dpmesh_output"  # in SamplingParams.extra_args
PREFILL_END = "dpmesh_prefill_end"  # the attribute of a resumed Request that counts its prompt and output
_PHILOX_STEP = 4  # by which each sampled token advances a GPU's generator


def fits(scheduler: type) -> bool:
    needed = (
        (scheduler, "_handle_blocked_waiting_request"),
        (Request, "append_output_token_ids"),
        (Request, "take_prefill_stats"),
        (StructuredOutputManager, "accept_tokens"),
        (getattr(stats, "PrefillStats", None), "set"),
    )
    return all(hasattr(*each) for each in needed)


def has_old_runner(config: Any) -> bool:
    return not getattr(config, "use_v2_model_runner", True)


def put_output(params: Any, token_ids: Sequence[int]) -> None:
    params.extra_args = {**(params.extra_args or {}), OUTPUT_KEY: array("I", token_ids).tobytes()}


def _take_output(params: Any, *, leave: bool = False) -> list[int]:
    """It is removed, since vLLM logs the parameters of the requests that an engine dies with."""
    if not (params and params.extra_args and OUTPUT_KEY in params.extra_args):
        return []
    return array("I", params.extra_args[OUTPUT_KEY] if leave else params.extra_args.pop(OUTPUT_KEY)).tolist()


class ResumesSequences(Scheduler):
    """An addition to vLLM's scheduler, which puts a request's earlier output in place."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._worker_reads_output = has_old_runner(self.vllm_config)

    def add_request(self, request: Any) -> None:
        if output := _take_output(request.sampling_params, leave=self._worker_reads_output):
            request.append_output_token_ids(output)
            setattr(request, PREFILL_END, request.num_tokens)
            request.prefill_stats = None  # vLLM would assert that no cache hit reaches past the prompt
        super().add_request(request)

    def _handle_blocked_waiting_request(self, request: Any) -> bool:
        """Brings a grammar up to date as soon as it is compiled, which happens on another thread."""
        if hasattr(request, PREFILL_END) and request.status.name.endswith("GRAMMAR"):
            structured = request.structured_output_request
            if structured.grammar is None:
                return False
            output = list(request.output_token_ids)
            is_compiled = not isinstance(structured.grammar, Exception)
            if is_compiled and not self.structured_output_manager.accept_tokens(request, output):
                structured.grammar = ValueError("the grammar does not allow the output so far")
        return bool(super()._handle_blocked_waiting_request(request))

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        plan = super().schedule(*args, **kwargs)
        for new in plan.scheduled_new_reqs:
            request = self.requests[new.req_id]
            if getattr(request, PREFILL_END, 0) == request.num_tokens and not request.num_preemptions:
                request.prefill_stats = stats.PrefillStats()
                request.prefill_stats.set(request.num_tokens, new.num_computed_tokens, 0)
        return plan


class OldRunnerExtension:
    """An addition to the worker of vLLM's V1 model runner, which takes each new request to have no output."""

    model_runner: Any

    def dpmesh_accept_output(self) -> None:
        batch = type(self.model_runner.input_batch)
        add_request = batch.add_request

        def add_with_output(self: Any, request: Any) -> Any:
            output = _take_output(request.sampling_params)
            request.output_token_ids += output
            if output and (generator := request.generator):
                if generator.device.type == "cpu":
                    torch.randint(0, 2**31, (len(output),), generator=generator)
                else:
                    generator.set_offset(generator.get_offset() + _PHILOX_STEP * len(output))
            return add_request(self, request)

        batch.add_request = add_with_output
