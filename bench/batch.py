"""Measures `dpctl batch` on the sim engine: scaling, a batch with shared prefixes, and memory.

python -m bench.batch [TRACES] [--only scaling|prefixes|memory|parquet] [--speed FACTOR]
"""

import argparse
import json
import os
import random
import re
import string
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

from dpmesh._simulator.fleet import NEVER, Clock, ClockedEngine, SimRequest
from dpmesh._simulator.traffic import BLOCK_TOKENS, pieces
from dpmesh.replica._engines.sim.hardware import Hardware

DPCTL = Path(sys.executable).with_name("dpctl")
REPLICAS = 8
ROWS_PER_REPLICA = 500
WORDS = [" " + "".join(letters) for letters in product(string.ascii_lowercase, repeat=3)]  # a token each


class Row(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    blocks: list[int]  # equal ids stand for equal text

    def to_json(self) -> dict[str, object]:
        text = "".join(map(block_text, self.blocks))[: 4 * self.prompt_tokens]
        return {"prompt": text, "max_tokens": self.output_tokens, "temperature": 0}


class Run(NamedTuple):
    seconds: float  # from the first row sent to the finished file
    peak_mb: float  # of the `dpctl batch` process
    cached_share: float


@lru_cache(4096)
def block_text(block: int) -> str:
    return "".join(random.Random(block).choices(WORDS, k=BLOCK_TOKENS))


def to_parquet(source: Path) -> Path:
    """As one row group, which is the hardest to read in pieces."""
    import pyarrow.json
    import pyarrow.parquet

    table = pyarrow.json.read_json(source)
    pyarrow.parquet.write_table(table, path := source.with_suffix(".parquet"), row_group_size=len(table))
    return path


def cached_share(output: Path) -> float:
    if output.suffix == ".parquet":
        import pyarrow.parquet

        batches = pyarrow.parquet.ParquetFile(output).iter_batches(columns=["response"])
        responses = (json.loads(text) for batch in batches for text in batch[0].to_pylist())
    else:
        responses = (json.loads(line)["response"] for line in output.open())
    cached = prompt = 0
    for response in responses:
        tokens = response["body"]["usage"]
        cached += tokens["prompt_tokens_details"]["cached_tokens"]
        prompt += tokens["prompt_tokens"]
    return cached / prompt


def run_batch(rows: Iterable[dict[str, object]], replicas: int, speed: float, suffix: str = ".jsonl") -> Run:
    """On a mesh that is already up, so that no figure includes the start of Python."""
    # A child's peak memory starts from its parent's, so another process does what needs much.
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as apart:
        source, output = Path(folder, "in.jsonl"), Path(folder, f"out{suffix}")
        with source.open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
        if suffix == ".parquet":
            source = apart.submit(to_parquet, source).result()
        up = [DPCTL, "up", "m", "--engine=sim", f"--replicas={replicas}", f"--sim-speed={speed}"]
        up += [
            "--listen=127.0.0.1:0",
            "--port=0",
            "--grpc-port=0",
            f"--log-dir={folder}",
            "--max-model-len=262144",
        ]
        with subprocess.Popen(up, stdout=subprocess.PIPE, text=True) as mesh:
            try:
                scheduler = next(line for line in mesh.stdout if line.startswith("  Scheduler")).split()[-1]
                command = [DPCTL, "batch", source, "-o", output, "--scheduler", scheduler]
                with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as batch:
                    said = batch.stderr.read()
                    _, status, usage = os.wait4(batch.pid, 0)
            finally:
                mesh.terminate()
        if status:
            sys.exit(said)
        share = apart.submit(cached_share, output).result()
    seconds = float(re.search(r" in ([\d,.]+) s:", said)[1].replace(",", ""))
    return Run(seconds, usage.ru_maxrss * 1024 / 1e6, share)


def static_split_s(rows: list[Row], replica_of: Callable[[int, int], int], speed: float) -> float:
    """Each engine has its whole share from the start. The clock is virtual, so it pays for no transport."""
    clock = Clock()
    engines = [ClockedEngine(clock, Hardware(speed=speed), plans_ahead=False) for _ in range(REPLICAS)]
    jobs = [SimRequest(size, output, pieces(blocks, size, BLOCK_TOKENS)) for size, output, blocks in rows]
    for index, job in enumerate(jobs):
        engines[replica_of(index, len(jobs))].submit(job)
    clock.run_until(NEVER)
    return max(job.ended_at for job in jobs)


def unrelated_rows(replicas: int) -> list[Row]:
    """The same sizes for each replica, and no two prompts alike."""
    rng = random.Random(0)
    sizes = [(rng.randint(200, 2000), rng.randint(20, 300)) for _ in range(ROWS_PER_REPLICA)] * replicas
    return [Row(*size, list(range(4 * index, 4 * index + 4))) for index, size in enumerate(sizes)]


def conversation_rows(count: int) -> list[Row]:
    """Stands in for the traces: turns that extend their conversation's prompt, mixed together."""
    rng, rows = random.Random(0), []
    while len(rows) < count:
        blocks = [0, *range(1000 * len(rows) + 1, 1000 * len(rows) + 200)]
        size = rng.randint(2000, 20_000)
        for _ in range(rng.randint(1, 4)):
            size += rng.randint(200, 2000)
            rows.append(Row(size, rng.randint(20, 600), blocks[: -(-size // BLOCK_TOKENS)]))
    return rng.sample(rows, count)


def scaling(traces: Path, speed: float) -> None:
    print(f"Scaling, with {ROWS_PER_REPLICA} unrelated rows for each replica. Target: 0.95 N.")
    alone = 0.0
    for replicas in (1, 2, 4, REPLICAS):
        rows = unrelated_rows(replicas)
        rate = len(rows) / run_batch(map(Row.to_json, rows), replicas, speed).seconds
        alone = alone or rate
        print(f"  {replicas} replica(s): {rate:6.1f} rows/s, {rate / alone / replicas:.3f} N", flush=True)


def prefixes(traces: Path, speed: float) -> None:
    print(f"One batch on {REPLICAS} replicas, against the faster of two even splits. Target: 1.3x.")
    batches = {}
    for path in sorted(traces.glob("mooncake_*.jsonl")):
        parsed = map(json.loads, path.read_text().splitlines())
        batches[path.stem] = [
            Row(r["input_length"], max(1, r["output_length"]), r["hash_ids"]) for r in parsed
        ]
    if not batches:
        print(f"  {traces} holds no mooncake_*.jsonl, so the rows are made up.")
    for name, rows in (batches or {"made-up conversations": conversation_rows(3000)}).items():
        in_turn = static_split_s(rows, lambda index, count: index % REPLICAS, speed)
        in_parts = static_split_s(rows, lambda index, count: index * REPLICAS // count, speed)
        run = run_batch(map(Row.to_json, rows), REPLICAS, speed)
        print(
            f"  {name}: {run.seconds:.1f} s, with {run.cached_share:.0%} of prompts cached; split in turn "
            f"{in_turn:.1f} s, in parts {in_parts:.1f} s: {min(in_turn, in_parts) / run.seconds:.2f}x",
            flush=True,
        )


def memory(traces: Path, speed: float) -> None:
    print("Peak memory of `dpctl batch`. Target at 1,000,000 rows: under 300 MB, and at most 1.5x the first.")
    print_peaks(
        lambda n: {"custom_id": f"row-{n}", "prompt": f"Say the number {n}.", "max_tokens": 1}, ".jsonl"
    )


def parquet(traces: Path, speed: float) -> None:
    print("Peak memory from Parquet to Parquet. Target at 1,000,000 rows: at most 2x the first.")

    def row(n: int) -> dict[str, object]:
        answer = random.Random(n).randbytes(200).hex()  # it does not compress, so the file has 400 MB
        return {"id": n, "prompt": f"Say the number {n}.", "answer": answer, "max_tokens": 1}

    print_peaks(row, ".parquet")


def print_peaks(row: Callable[[int], dict[str, object]], suffix: str) -> None:
    first = 0.0
    for count in (100_000, 1_000_000):
        run = run_batch(map(row, range(count)), 1, 100, suffix)
        first = first or run.peak_mb
        rate = count / run.seconds
        print(
            f"  {count:9,} rows: {run.peak_mb:.0f} MB, {run.peak_mb / first:.2f}x, {rate:.0f} rows/s",
            flush=True,
        )


def main() -> None:
    parts = {part.__name__: part for part in (scaling, prefixes, memory, parquet)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs="?", default=Path("traces"), metavar="TRACES")
    parser.add_argument("--only", choices=parts)
    parser.add_argument(
        "--speed", type=float, default=0.4, help="of the sim; lower it if the CPU is the limit"
    )
    args = parser.parse_args()
    print(f"ClockedEngine: sim, at speed {args.speed:g}, on {os.cpu_count()} cores.")
    for name, part in parts.items():
        if args.only in (None, name):
            part(args.traces, args.speed)


if __name__ == "__main__":
    main()
