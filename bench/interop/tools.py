"""Each tool, run as its users run it. A check returns what it saw, or raises Mismatch."""

import json
import shutil
import subprocess
import urllib.request
from pathlib import Path

from bench.interop.servers import Servers, vllm_environment
from tests.support.engines import MODEL, real_bin
from tests.support.processes import ROOT, environment

HERE = Path(__file__).parent
BIN = ROOT / ".venv" / "interop" / "bin"
REQUESTS, OUTPUT_TOKENS = 8, 12
_LOGPROB_TOLERANCE = 1e-3
_NO_REPORTS = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LANGSMITH_TRACING": "false",
}


class Mismatch(Exception):
    pass


def _expect(what: str, seen: object, wanted: object) -> None:
    if seen != wanted:
        raise Mismatch(f"{what}: {seen!r}, and not {wanted!r}")


def _run(*command: object, cwd: Path, **env: str) -> str:
    words, env = list(map(str, command)), environment(**_NO_REPORTS, **env)
    result = subprocess.run(words, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    if result.returncode:
        raise Mismatch(f"exit code {result.returncode}\n{result.stdout[-2000:]}{result.stderr[-4000:]}")
    return result.stdout


def guidellm(servers: Servers, folder: Path) -> str:
    _run(
        *(BIN / "guidellm", "run", "--backend", f"kind=openai_http,target={servers.shim}"),
        *("--profile", "kind=concurrent,streams=2", "--constraint", f"kind=max_requests,count={REQUESTS}"),
        *("--data", f"kind=synthetic_text,prompt_tokens=32,output_tokens={OUTPUT_TOKENS}"),
        *("--output", "kind=json,path=guidellm.json", "--disable-progress"),
        cwd=folder,
    )
    requests = json.loads((folder / "guidellm.json").read_text())["benchmarks"][0]["requests"]
    _expect("errors", requests["errored"], [])
    tokens = [request["output_tokens"] for request in requests["successful"]]
    _expect("tokens of each answer", tokens, [OUTPUT_TOKENS] * REQUESTS)
    return f"{REQUESTS} of {REQUESTS} streamed chats, each of {OUTPUT_TOKENS} tokens"


def vllm_bench_serve(servers: Servers, folder: Path) -> str:
    _run(
        *(real_bin() / "vllm", "bench", "serve", "--base-url", servers.shim, "--num-prompts", REQUESTS),
        *("--dataset-name", "random", "--random-input-len", 32, "--random-output-len", OUTPUT_TOKENS),
        *("--ignore-eos", "--save-result", "--result-filename", "vllm-bench.json"),
        cwd=folder,
        **vllm_environment(folder),
    )
    result = json.loads((folder / "vllm-bench.json").read_text())
    seen = result["completed"], result["total_output_tokens"]
    _expect("answers and tokens", seen, (REQUESTS, REQUESTS * OUTPUT_TOKENS))
    return f"{REQUESTS} of {REQUESTS} streamed completions, each of {OUTPUT_TOKENS} tokens"


def _evaluate(url: str, results: Path) -> tuple[dict[str, float], list[float]]:
    """The scores, and the log-likelihood of every choice."""
    _run(
        *(BIN / "lm_eval", "--model", "local-completions", "--tasks", "dpmesh_facts", "--include_path", "."),
        *("--model_args", f"model={MODEL},base_url={url}/v1/completions,num_concurrent=2,max_retries=1"),
        *("--log_samples", "--output_path", results),
        cwd=HERE / "task",
        HF_DATASETS_CACHE=str(results / "cache"),
    )
    (summary,), (samples,) = results.glob("*/results_*.json"), results.glob("*/samples_*.jsonl")
    scores = json.loads(summary.read_text())["results"]["dpmesh_facts"]
    rows = sorted(map(json.loads, samples.read_text().splitlines()), key=lambda row: row["doc_id"])
    likelihoods = [float(choice[0]) for row in rows for choice in row["filtered_resps"]]
    return {name: scores[f"{name},none"] for name in ("acc", "acc_norm")}, likelihoods


def lm_eval(servers: Servers, folder: Path) -> str:
    scores, likelihoods = _evaluate(servers.shim, folder / "lm-eval-shim")
    plain_scores, plain_likelihoods = _evaluate(servers.plain, folder / "lm-eval-plain")
    _expect("choices without logprobs", sum(likelihood >= 0 for likelihood in likelihoods), 0)
    _expect("scores", scores, plain_scores)
    gap = max(abs(ours - plain) for ours, plain in zip(likelihoods, plain_likelihoods, strict=True))
    if not gap <= _LOGPROB_TOLERANCE:
        raise Mismatch(f"a log-likelihood differs from plain vLLM's by {gap}")
    return f"{scores}, as plain vLLM; {len(likelihoods)} log-likelihoods differ by at most {gap:.1g}"


def lm_eval_offline(folder: Path) -> str:
    """It needs no server, and runs one engine at a time."""
    (packages,), found = BIN.parent.glob("lib/*/site-packages"), {}
    for library in ("vllm", "dpmesh"):
        output = folder / f"lm-eval-{library}.json"
        _run(
            *(real_bin() / "python", HERE / "evaluate.py", library, MODEL, packages, output),
            cwd=HERE / "task",
            HF_DATASETS_CACHE=str(folder / "lm-eval-cache"),
            **vllm_environment(folder),
        )
        found[library] = json.loads(output.read_text())
    ours, plain = (
        {name: round(score, 4) for name, score in found[library]["scores"].items()}
        for library in ("dpmesh", "vllm")
    )
    _expect("scores", ours, plain)
    pairs = list(zip(found["dpmesh"]["responses"], found["vllm"]["responses"], strict=True))
    texts = [pair for pair in pairs if isinstance(pair[1], str)]
    _expect("texts that differ", [pair for pair in texts if pair[0] != pair[1]], [])
    gap = max(abs(one - other) for one, other in pairs if not isinstance(other, str))
    if not gap <= _LOGPROB_TOLERANCE:
        raise Mismatch(f"a log-likelihood differs from vllm.LLM's by {gap}")
    likelihoods = f"{len(pairs) - len(texts)} log-likelihoods differ by at most {gap:.1g}"
    return f"{ours}, as vllm.LLM; {len(texts)} texts are equal; {likelihoods}"


def langchain(servers: Servers, folder: Path) -> str:
    ours, plain = (
        json.loads(_run(BIN / "python", HERE / "langchain_app.py", f"{url}/v1", MODEL, cwd=folder))
        for url in (servers.shim, servers.plain)
    )
    _expect("answers", ours, plain)
    _expect("empty answers", [name for name, answer in ours.items() if not answer], [])
    return f"{', '.join(ours)}: each as plain vLLM's"


def node(servers: Servers, folder: Path) -> str:
    project = shutil.copytree(HERE / "node", folder / "node")
    shutil.copytree(ROOT / "protos", project / "protos")
    _run("npm", "install", "--no-audit", "--no-fund", cwd=project)
    _run("npm", "run", "build", cwd=project)
    prompt = "Once upon a time"
    lines = _run("node", "dist/client.js", servers.shim_grpc, prompt, cwd=project).splitlines()
    body = json.dumps({"model": MODEL, "prompt": prompt, "max_tokens": 16, "temperature": 0}).encode()
    ask = urllib.request.Request(
        f"{servers.plain}/v1/completions", body, {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(ask) as reply:
        _expect("the text", "".join(map(json.loads, lines)), json.load(reply)["choices"][0]["text"])
    _expect("streamed in parts", len(lines) > 1, True)
    return f"plain vLLM's text, in {len(lines)} gRPC messages"


CHECKS = {
    "guidellm": guidellm,
    "vllm-bench-serve": vllm_bench_serve,
    "lm-eval": lm_eval,
    "langchain": langchain,
    "node": node,
}
OFFLINE_CHECKS = {"lm-eval-offline": lm_eval_offline}
