"""Trains a tiny random model by reinforcement learning, with its rollouts from two replicas. It needs no GPU.

The task is to write even numbers. Each step samples, takes one REINFORCE step, and gives the replicas the new
weights. With --kill, one replica is killed in the middle of an update, and later returns.
"""

import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from transformers.utils import logging

from dpmesh import LLM, SamplingParams

WORDS, PROMPTS, SAMPLES, TOKENS, STEPS = 64, 8, 8, 8, 12
KILL_STEP, RETURN_STEP = 3, 6
ROLLOUT = SamplingParams(n=SAMPLES, max_tokens=TOKENS, ignore_eos=True, logprobs=0)
SMALL = {"gpu_memory_utilization": 0.2, "kv_cache_memory_bytes": 1 << 26, "dtype": "float32"}


def new_model(folder: Path) -> LlamaForCausalLM:
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, max_position_embeddings=256, **sizes))
    model.save_pretrained(folder)
    numbers = Tokenizer(models.WordLevel({str(number): number for number in range(WORDS)}, unk_token="0"))
    numbers.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=numbers).save_pretrained(folder)
    return model


def kill_a_replica_soon() -> None:
    replica = next(each for each in psutil.Process().children(recursive=True) if "replica" in each.cmdline())
    replica.suspend()  # so that the update is still waiting for it when it dies
    threading.Timer(1, replica.kill).start()


def train(model: LlamaForCausalLM, llm: LLM, folder: Path) -> None:
    optimizer, version = torch.optim.Adam(model.parameters(), lr=1e-3), 0
    for step in range(STEPS):
        prompts = [{"prompt_token_ids": ids} for ids in torch.randint(WORDS, (PROMPTS, 4)).tolist()]
        results = llm.generate(prompts, ROLLOUT, use_tqdm=False)
        assert all(result.mesh_weight_versions == (version,) for result in results)
        samples = [(result.prompt_token_ids, output) for result in results for output in result.outputs]
        tokens = torch.tensor([prompt + output.token_ids for prompt, output in samples])
        sampled = torch.tensor([output.cumulative_logprob for _, output in samples])

        answers, logits = tokens[:, -TOKENS:], model(tokens).logits[:, -TOKENS - 1 : -1]
        logprobs = logits.log_softmax(-1).gather(-1, answers[..., None]).sum((1, 2))
        rewards = (answers % 2 == 0).float().mean(1).view(PROMPTS, SAMPLES)
        advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()
        gap = (logprobs - sampled).abs().max()
        print(f"version {version}: reward {rewards.mean():.2f}, log probabilities off by at most {gap:.1e}")
        optimizer.zero_grad()
        (-advantages * logprobs).mean().backward()
        optimizer.step()

        model.save_pretrained(checkpoint := folder / f"step-{step}")
        if step == KILL_STEP and "--kill" in sys.argv:
            kill_a_replica_soon()
        status = llm.update_weights(checkpoint)
        version = status.spec.version
        for replica_id, why in status.errors.items():
            print(f"replica {replica_id}: {why}")
        while step == RETURN_STEP and len(llm.collective_rpc("get_supported_tasks")) < 2:
            time.sleep(1)  # only to show both replicas at work again


if __name__ == "__main__":
    torch.manual_seed(0)
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        model = new_model(start := Path(name, "start"))
        with LLM(start, replicas=2, enforce_eager=True, **SMALL) as llm:
            train(model, llm, Path(name))
