"""A real Prometheus, and the queries of the Grafana dashboard that vLLM publishes."""

import json
import re
from contextlib import asynccontextmanager

import aiohttp

from tests.support.engines import require
from tests.support.processes import ROOT, running
from tests.support.waiting import until


def _vllms_queries():
    """Those of examples/observability/prometheus_grafana/grafana.json in vLLM's repository."""

    def over(function, name):
        return f'{function}(vllm:{name}{{model_name="$model_name"}}[$__rate_interval])'

    latencies = ("e2e_request_latency", "inter_token_latency", "request_time_per_output_token")
    for name in (f"{latency}_seconds" for latency in (*latencies, "time_to_first_token")):
        for quantile in (0.99, 0.95, 0.9, 0.5):
            yield f"histogram_quantile({quantile}, sum by(le) ({over('rate', f'{name}_bucket')}))"
        yield f"{over('rate', f'{name}_sum')} / {over('rate', f'{name}_count')}"
    for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
        yield f'vllm:{name}{{model_name="$model_name"}}'
    for kind in ("prompt", "generation"):
        yield over("rate", f"{kind}_tokens_total")
        yield f"sum by(le) ({over('increase', f'request_{kind}_tokens_bucket')})"
    yield f"sum by(finished_reason) ({over('increase', 'request_success_total')})"
    for phase in ("queue", "prefill", "decode"):
        yield over("rate", f"request_{phase}_time_seconds_sum")
    yield over("rate", "request_max_num_generation_tokens_sum")


VLLM_DASHBOARD = list(_vllms_queries())


def program(name):
    return require(ROOT / ".venv" / "prometheus" / "usr" / "bin" / name)


def scraping(folder, *urls):
    """The plainest configuration: these shims, and nothing else."""
    job = {"job_name": "vllm", "static_configs": [{"targets": [url.partition("//")[2] for url in urls]}]}
    job["scrape_timeout"] = job["scrape_interval"] = "1s"
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    return folder / "prometheus.yml"


@asynccontextmanager
async def prometheus(config):
    """Gives the function that answers a query with its series."""
    flags = [f"--config.file={config}", "--web.listen-address=127.0.0.1:0", "--storage.tsdb.path=data"]
    with running(program("prometheus"), *flags) as process:
        found = await until(lambda: re.search(r'"Listening on" address=(\S+)', process.output))
        async with aiohttp.ClientSession() as http:

            async def query(expression):
                for variable, value in {"$model_name": "m", "$model": ".*", "$__rate_interval": "5m"}.items():
                    expression = expression.replace(variable, value)
                async with http.get(f"http://{found[1]}/api/v1/query", params={"query": expression}) as reply:
                    assert reply.status in (200, 503), await reply.text()
                    return (await reply.json())["data"]["result"] if reply.ok else []

            yield query
