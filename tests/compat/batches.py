"""These are the batches whose outputs are kept as each release wrote them."""

from pathlib import Path

from tests.compat.facts import RELEASED

FILES = Path(__file__).parent / "files"
OUTPUTS = RELEASED / "batch"  # with a folder for each release
OWN = "--model m --engine sim"

# Each did half of rows.jsonl, and was cut off in the middle of a line.
HALF_DONE = {
    "own-replicas": f"{OWN} --max-tokens 3 -ep -q x -tp 1 --no-enable-lora --max-model-len 4096",
    "running-mesh": "--max-tokens 3 --temperature 0",
}
# Each finished row.jsonl, so a resume checks the ids and starts no replica.
FINISHED = {
    "plain": OWN,
    "sampling": f"{OWN} --name alias --max-tokens 2 --temperature 0.5",
    "ep": f"{OWN} -ep",
    "enable-expert-parallel": f"{OWN} --enable-expert-parallel",
    "q": f"{OWN} -q x",
    "quantization": f"{OWN} --quantization=x",
    "tp": f"{OWN} -tp 1",
    "enable-lora": f"{OWN} --enable-lora",
    "no-enable-lora": f"{OWN} --no-enable-lora",
    "max-model-len": f"{OWN} --max-model-len 4096 --seed -1",
    "running-mesh-adapter": "--name sql",
}
# The release also resumes these outputs with the flags written so.
RESPELLED = {
    "plain": f"{OWN} --replicas 2 -pp 2 --max-num-seqs 8 --gpu_memory_utilization=0.5 --no-enforce-eager",
    "quantization": f"{OWN} --quantization x",
    "max-model-len": f"{OWN} --seed=-1 --max_model_len=4096",
}


def command(name, flags, output, scheduler):
    source = FILES / ("rows.jsonl" if name in HALF_DONE else "row.jsonl")
    return ["batch", source, "-o", output, "--scheduler", scheduler, *flags.split()]
