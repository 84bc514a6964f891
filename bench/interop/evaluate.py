"""Runs lm-eval's vLLM back end on `vllm.LLM` or `dpmesh.LLM`, and writes its scores and every response.

Usage: evaluate.py vllm|dpmesh MODEL LM_EVALS_SITE_PACKAGES OUTPUT, in the folder of the tasks.
"""

import json
import sys
from importlib import import_module
from pathlib import Path


def main(library: str, model: str, packages: str, output: str) -> None:
    sys.path.append(packages)  # vLLM and lm-eval have an environment each
    import lm_eval
    from lm_eval.models import vllm_causallms
    from lm_eval.tasks import TaskManager

    vllm_causallms.LLM = import_module(library).LLM  # the only line that a user of dpmesh adds
    small = {"gpu_memory_utilization": 0.3, "kv_cache_memory_bytes": 1 << 29, "dtype": "float32"}
    found = lm_eval.simple_evaluate(
        model="vllm",
        model_args={"pretrained": model, "enforce_eager": True, **small},
        tasks=["dpmesh_facts", "dpmesh_facts_generated", "dpmesh_facts_perplexity"],
        task_manager=TaskManager(include_path=".", include_defaults=False),
        batch_size="auto",
        bootstrap_iters=0,
    )
    scores = {
        f"{task} {name.removesuffix(',none')}": score
        for task, results in found["results"].items()
        for name, score in results.items()
        if name.endswith(",none") and "stderr" not in name
    }
    responses = [
        response if isinstance(response, str | float) else response[0]
        for _, samples in sorted(found["samples"].items())
        for sample in sorted(samples, key=lambda sample: sample["doc_id"])
        for response in sample["filtered_resps"]
    ]
    Path(output).write_text(json.dumps({"scores": scores, "responses": responses}))


if __name__ == "__main__":
    main(*sys.argv[1:])
