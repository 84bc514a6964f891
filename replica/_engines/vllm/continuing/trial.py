"""Finds out at start which answers the installed vLLM can continue, by having it continue one."""

import logging
from contextlib import aclosing
from typing import Any

from dpmesh._requests import new_request_id
from dpmesh.replica._engines.engine import Engine, Work
from dpmesh.replica._engines.journal import Journal
from dpmesh.replica._engines.vllm.continuing import resuming
from dpmesh.v1 import replica_pb2
from dpmesh.v1.fleet_pb2 import CONTINUATION_EXACT, CONTINUATION_NONE, CONTINUATION_PLAIN
from dpmesh.v1.inference_pb2 import GenerateRequest, SamplingParams, TokenIds

_log = logging.getLogger(__name__)
_EARLIER = (1, 2, 3)


async def find_continuation(engine: Engine, proxy: Any, *, resumes: bool) -> None:
    """Sets `proxy.continuation` to the most that works. `resumes` is as `extend` returned it."""
    config = proxy.vllm_config
    if "generate" not in await proxy.get_supported_tasks():
        proxy.continuation = CONTINUATION_EXACT  # of all the answers that it gives, which are never cut
        return
    if _has_unrecorded_output(config):
        _log.warning("answers with routed experts or sampling masks cannot continue on another replica")
        return
    for ability in (CONTINUATION_EXACT, CONTINUATION_PLAIN)[not resumes :]:
        proxy.continuation = ability
        try:
            if ability == CONTINUATION_EXACT and resuming.has_old_runner(config):
                await proxy.collective_rpc(resuming.OldRunnerExtension.dpmesh_accept_output.__name__)
            if await _ends_in_time(engine):
                break
        except Exception as error:
            _log.warning("the trial of continuing an answer failed with %r", error)
    else:
        proxy.continuation = CONTINUATION_NONE
    if proxy.continuation != CONTINUATION_EXACT:
        _log.warning("this vLLM or its --scheduler-cls cannot continue every answer; see `dpctl doctor`")


def _has_unrecorded_output(config: Any) -> bool:
    experts = getattr(getattr(config, "aux_output_config", None), "enable_return_routed_experts", False)
    return bool(experts or getattr(config.model_config, "return_sampling_mask", False))


async def _ends_in_time(engine: Engine) -> bool:
    """An engine that ignored the earlier output would make all of the tokens again."""
    sampling = SamplingParams(max_tokens=len(_EARLIER) + 1, temperature=0, ignore_eos=True)
    request = GenerateRequest(token_ids=TokenIds(ids=[0]), sampling=sampling)
    journal = Journal(replica_pb2.Journal(token_ids=_EARLIER, delta_sizes=[len(_EARLIER)]))
    async with aclosing(engine.generate(request, Work(new_request_id(), {}, journal=journal))) as responses:
        token_ids = [each async for r in responses for output in r.outputs for each in output.token_ids]
    return tuple(token_ids[:-1]) == _EARLIER
