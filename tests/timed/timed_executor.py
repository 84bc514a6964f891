"""Replaces vLLM's forward pass with a pause as long as an H100's step. All else in the engine is real.

A greedy token is a hash of the tokens before it. A request may pass `vllm_xargs: {"script": [ids]}` to
dictate its output, or put them in its prompt between two of the token TIMED_SCRIPT_MARK. A grammar overrules
both. As in vLLM's V2 runner, seeded noise depends on the position, and a penalty on where the prompt ends.

TIMED_SPEED scales the pace, TIMED_STEP_US lists other step costs, TIMED_KV_TOKENS sizes
the cache, TIMED_FIRST_WORD shifts the tokens, and TIMED_REQUEST_LOG names a file that gets each request's
sampling parameters. Reloading takes TIMED_RELOAD_S, after which a file named `salt` among the weights changes
the greedy tokens. With a KV connector, `timed_kv` gives it a cache.
"""

import json
import os
import random
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import timed_kv
import torch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes

from dpmesh.replica._engines.sim.hardware import StepTime

FIRST_WORD = int(os.environ.get("TIMED_FIRST_WORD", 1000))
WORDS = range(FIRST_WORD, FIRST_WORD + 8000)  # ordinary tokens in the tokenizers that the tests use
LOGGED = ("temperature", "top_p", "seed", "logprobs", "max_tokens")
SPEED = float(os.environ.get("TIMED_SPEED", 1))
STEP_TIME = StepTime(*json.loads(f"[{os.environ.get('TIMED_STEP_US', '')}]"))
SCRIPT_MARK = int(os.environ.get("TIMED_SCRIPT_MARK", -1))
KV_TOKENS = int(os.environ.get("TIMED_KV_TOKENS", 467_280))


class Request:
    def __init__(self, new, engine_rng, salt):
        params = new.sampling_params
        self.length = len(new.prefill_token_ids)
        self.prompt_length = len(new.prompt_token_ids)
        self.script = (params.extra_args or {}).get("script")
        if SCRIPT_MARK >= 0 and (prompt := list(new.prompt_token_ids)).count(SCRIPT_MARK) == 2:
            rest = prompt[prompt.index(SCRIPT_MARK) + 1 :]
            self.script = [*rest[: rest.index(SCRIPT_MARK)], params.eos_token_id]
        self.top = params.logprobs
        self.rng, self.seed = params.temperature and engine_rng, params.seed
        self.digest = self.prompt_length if params.presence_penalty or params.frequency_penalty else 0
        self.salt = salt
        for token in new.prefill_token_ids:
            self.digest = hash((self.digest, token))
        if path := os.environ.get("TIMED_REQUEST_LOG"):
            with open(path, "a") as log:
                print(
                    json.dumps({"id": new.req_id} | {name: getattr(params, name) for name in LOGGED}),
                    file=log,
                )

    def sample(self, mask):
        if self.script:
            token = self.script[min(self.length - self.prompt_length, len(self.script) - 1)]
        elif self.rng:
            token = (self.rng if self.seed is None else random.Random(f"{self.seed} {self.length}")).choice(
                WORDS
            )
        else:
            token = WORDS[(self.digest + self.salt()) % len(WORDS)]
        if mask is not None and not mask[token >> 5] >> (token & 31) & 1:
            allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
            token = int(allowed[(self.digest + token) % len(allowed)])
        self.digest = hash((self.digest, token))
        self.length += 1
        return token


def resolved(value):
    future = Future()
    future.set_result(value)
    return future


class TimedExecutor(Executor):
    """It works on a thread, like a device, so the async scheduler plans a step ahead as on a GPU."""

    def _init_executor(self):
        self.requests, self.salt = {}, 0
        self.rng = random.Random(self.model_config.seed)
        self.device = ThreadPoolExecutor(1)
        self.free_at = 0.0
        self.unsampled = self.cache = self.transfers = None
        block_tokens = self.cache_config.block_size
        spec = AttentionSpec(block_size=block_tokens, num_kv_heads=1, head_size=64, dtype=torch.float16)
        self.answers = {
            "get_kv_cache_layer_configs": {timed_kv.LAYER: FullAttentionManager.layer_config(spec)},
            "get_supported_kv_cache_layouts": ["LBHNC"],
            "determine_available_memory": KV_TOKENS * timed_kv.TOKEN_BYTES,
            "extensible_kv_cache_unsupported_reason": "there is no device",
            "compile_or_warm_up_model": CompilationTimes(0, 0),
            "get_supported_tasks": ("generate",),
            "add_lora": True,
        }

    @classmethod
    def supports_async_scheduling(cls):
        return True

    def check_health(self):
        pass

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        if method == "reload_weights":
            time.sleep(float(os.environ.get("TIMED_RELOAD_S", 0)))
            if folder := (kwargs or {}).get("weights_path"):
                self.salt = int(Path(folder, "salt").read_text())
        if method == "initialize_from_config" and self.vllm_config.kv_transfer_config:
            self.cache = timed_kv.Cache(self.vllm_config, args[0][0], SPEED)
        is_for_cache = method in ("count_tokens", "spoil_host_memory", "signal_mid_transfer")
        answer = [getattr(self.cache, method)(*args) if is_for_cache else self.answers.get(method)]
        return resolved(answer) if non_block else answer

    def execute_model(self, scheduler_output, non_block=False):
        self.unsampled, duration_s = self.step(scheduler_output)
        if self.cache:
            for request_id in self.cache.step(scheduler_output, self.salt):
                self.requests[request_id].digest += 1
            self.transfers = self.cache.results(scheduler_output)
        output = None if self.unsampled else self.output([], [], None)
        if self.unsampled:
            self.free_at = max(self.free_at, time.monotonic()) + duration_s / SPEED
        return resolved(output) if non_block else output

    def sample_tokens(self, grammars, non_block=False):
        masks = (
            dict(zip(grammars.structured_output_request_ids, grammars.grammar_bitmask, strict=True))
            if grammars
            else {}
        )
        request_ids = list(self.unsampled)
        sampled = [
            [self.requests[key].sample(masks.get(key))] if is_due else []
            for key, is_due in self.unsampled.items()
        ]
        for request_id, tokens in zip(request_ids, sampled, strict=True) if self.cache else ():
            if tokens:
                self.cache.patterns[request_id].add(*tokens)
        output = self.output(request_ids, sampled, self.logprobs(request_ids, sampled))
        future = self.device.submit(self.deliver, output, self.free_at)
        return future if non_block else future.result()

    def output(self, request_ids, sampled, logprobs):
        return ModelRunnerOutput(
            req_ids=request_ids,
            sampled_token_ids=sampled,
            logprobs=logprobs,
            kv_connector_output=self.transfers,
        )

    @staticmethod
    def deliver(output, due):
        time.sleep(max(0, due - time.monotonic()))
        return output

    def step(self, plan):
        """Says of each request whether it gets a token, and how long the step takes."""
        for request_id in plan.finished_req_ids:
            self.requests.pop(request_id, None)
        cached = plan.scheduled_cached_reqs
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for new in plan.scheduled_new_reqs:
            self.requests[new.req_id] = Request(new, self.rng, lambda: self.salt)
            computed[new.req_id] = new.num_computed_tokens

        cost, due = STEP_TIME, {}
        duration_us = cost.base_us
        for request_id, tokens in plan.num_scheduled_tokens.items():
            request, before = self.requests[request_id], computed[request_id]
            if tokens == 1 and before >= request.prompt_length:
                duration_us += cost.decode_us + cost.decode_context_us * before
            else:
                duration_us += tokens * (
                    cost.prefill_token_us + cost.prefill_attention_us * (before + tokens / 2)
                )
            due[request_id] = before + tokens >= request.length
        return due, duration_us / 1e6

    def logprobs(self, request_ids, sampled):
        """Column 0 is the sampled token, which is also the likeliest."""
        tops = [top for request_id in request_ids if (top := self.requests[request_id].top) is not None]
        if not tops:
            return None
        offsets = np.array([0, *range(max(tops))])
        ids = np.array([tokens or [0] for tokens in sampled]) + offsets
        values = -0.7 * (offsets + 1) - ids[:, :1] % 7 / 100
        return LogprobsLists(ids, values, np.ones(len(sampled), dtype=int))
