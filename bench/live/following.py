"""What following KV events and sharing KV cost in vLLM's scheduler. It is `make bench-following`."""

import random
import statistics
import time
from contextlib import ExitStack

from vllm import SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor

from dpmesh._process.shared_memory import naming_memory
from dpmesh.replica._engines.engine import EngineSpec
from dpmesh.replica._engines.vllm import extending
from dpmesh.replica._engines.vllm.kv import sharing
from dpmesh.replica._engines.vllm.kv.messages import KvOrder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, OUTPUT_TOKENS, SEQUENCES, REQUESTS, ROUNDS = 2000, 200, 64, 256, 7
PLAIN, FOLLOWED, OFFLOADED, SHARED = "no events", "followed", "vLLM's offloading alone", "--kv-share"


def core_for(kind: str, stack: ExitStack) -> EngineCore:
    args = AsyncEngineArgs(MODEL, enforce_eager=True, max_num_seqs=SEQUENCES, max_num_batched_tokens=8192)
    args.distributed_executor_backend = "timed_executor.TimedExecutor"
    if kind in (OFFLOADED, SHARED):
        spec = EngineSpec("vllm", MODEL, kv_share_gib=0.2)
        args.kv_transfer_config = sharing.connector(spec, stack.enter_context(naming_memory()))
    config = args.create_engine_config()
    extending.extend(config)
    if kind in (PLAIN, OFFLOADED):
        name = config.scheduler_config.scheduler_cls
        config.scheduler_config.scheduler_cls = "+".join(p for p in name.split("+") if "/kv/" not in p)
    core = EngineCore(config, Executor.get_class(config), True)
    if kind == SHARED:
        core.scheduler.salt_hashes("weights")
    return core


def scheduler_us(core: EngineCore, rng: random.Random) -> float:
    """For each output token, with its share of the prompt. Every new block evicts an old one."""
    spent_s, scheduler = 0.0, core.scheduler

    def timed(method):
        def call(*args):
            nonlocal spent_s
            began, result = time.thread_time(), method(*args)
            spent_s += time.thread_time() - began
            return result

        return call

    for name in (names := ("add_request", "schedule", "update_from_output")):
        setattr(scheduler, name, timed(getattr(scheduler, name)))
    for _ in range(REQUESTS):
        holding_id, prompt = rng.getrandbits(63), rng.choices(range(1000, 9000), k=PROMPT_TOKENS)
        params = SamplingParams(max_tokens=OUTPUT_TOKENS, temperature=0, ignore_eos=True)
        request = EngineCoreRequest(str(holding_id), prompt, None, params, None, 0.0, None, None, None)
        KvOrder(holding_id=holding_id).put_in(request)
        core.add_request(*core.preprocess_add_request(request))
    while scheduler.has_requests() or core.batch_queue:
        core.step_fn()
    for name in names:
        delattr(scheduler, name)
    return 1e6 * spent_s / (REQUESTS * OUTPUT_TOKENS)


def main() -> None:
    with ExitStack() as stack:
        cores = {kind: core_for(kind, stack) for kind in (PLAIN, FOLLOWED, OFFLOADED, SHARED)}
        rng = random.Random(0)
        rounds = [{kind: scheduler_us(core, rng) for kind, core in cores.items()} for _ in range(ROUNDS + 2)]
    print(f"Microseconds for each of {OUTPUT_TOKENS} output tokens, after a prompt of {PROMPT_TOKENS}:")
    for kind in cores:
        times = [each[kind] for each in rounds[2:]]
        print(f"{kind:26}{statistics.median(times):6.2f} ({min(times):.2f} to {max(times):.2f})")


if __name__ == "__main__":
    main()
