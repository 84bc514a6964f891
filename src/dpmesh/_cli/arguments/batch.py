"""The flags of `dpctl batch`."""

import json
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dpmesh._cli.arguments.kinds import Commands, Parser, command
from dpmesh._cli.arguments.servers import add_engine
from dpmesh._config.mesh import MeshConfig
from dpmesh._config.model import ModelConfig
from dpmesh._config.setting import add_settings, flag_name, number, text

# By the field of a request that each sets: its flag's type, and what stands for its value in the help.
SAMPLING: dict[str, tuple[Callable[[str], float], str]] = {
    "max_tokens": (number(int, 1, 2**32 - 1), "N"),
    "temperature": (number(float, 0, 1e9), "T"),
    "top_p": (number(float, 0, 1), "P"),
    "top_k": (number(int, -1), "K"),
    "min_p": (number(float, 0, 1), "P"),
    "presence_penalty": (number(float, -2, 2), "X"),
    "frequency_penalty": (number(float, -2, 2), "X"),
    "repetition_penalty": (number(float, 0, 1e9), "X"),
    "n": (number(int, 1), "SAMPLES"),
}


def _output_file(name: str) -> Path:
    if name in ("json", "table"):  # what -o takes in other commands
        raise ArgumentTypeError(
            f"here it names the file for the results; for one called {name}, write ./{name}"
        )
    return Path(name).absolute() if name == "./-" else Path(name)  # which Path would shorten to stdout's name


def _columns(given: str) -> list[str]:
    names = {name.strip() for name in given.split(",")} - {"", "none"}
    if names & {"prompt", "messages", "custom_id"}:
        raise ArgumentTypeError("prompt, messages and custom_id are not settings")
    return sorted(names)


def _fields(given: str) -> dict[str, Any]:
    try:
        fields = json.loads(given)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or fields.keys() & {"prompt", "messages", "model", "stream"}:
        raise ArgumentTypeError('must be a JSON object of sampling fields, such as {"logprobs": 1}')
    return fields


def add(commands: Commands) -> None:
    batch = command(
        commands,
        "batch",
        "batch:batch",
        "answer a file of requests; run it again to resume",
        "dpctl batch in.jsonl -o out.jsonl  # on the running mesh",
        "dpctl batch in.jsonl -o out.jsonl --model Qwen/Qwen3-8B --max-tokens 500",
        "dpctl batch test.parquet -o out.parquet --chat --prompt-template 'Solve: {question}'",
    )
    batch.epilog = "With --model, any other flag goes to the engine, as for `dpctl up`."
    batch.add_argument(
        "input",
        type=Path,
        metavar="INPUT",
        help="JSON lines, Parquet, CSV or text, or gzip of one; - is stdin",
    )
    batch.add_argument(
        "-o",
        "--output",
        type=_output_file,
        required=True,
        metavar="OUTPUT",
        help="JSON lines, unless its name ends in .gz or .parquet; - is stdout",
    )
    batch.add_argument(
        "--input-format", choices=("jsonl", "parquet", "csv", "text"), help="if the file's name does not tell"
    )
    batch.add_argument(
        "--redo-errors", action="store_true", help="in a resume, try the rows that failed again"
    )
    batch.add_argument(
        "--model", type=text, help="start replicas of this model; default: use the running mesh"
    )
    batch.add_argument(
        "--name",
        type=text,
        metavar="ALIAS",
        help="the model for rows that name none; with --model, also the name to serve it under",
    )
    batch.add_argument(
        "--override-model", type=text, metavar="NAME", help="the model for every row, whatever the row names"
    )
    _add_columns(batch)
    _add_sampling(batch)
    batch.add_argument(
        "--api-key", dest="caller_key", metavar="KEY", help="enter the running mesh with this key"
    )
    add_engine(batch, default=None)
    add_settings(batch, ModelConfig, "replicas", "gpus")
    _, ray_address, _ = add_settings(batch, MeshConfig, "log_dir", "ray_address", "ray_resources")
    ray_address.help = "with --model, run the replicas on this Ray cluster; auto is this node's own"


def _add_columns(batch: Parser) -> None:
    group = batch.add_argument_group("from a row to a request")
    prompt = group.add_mutually_exclusive_group()
    prompt.add_argument(
        "--prompt-column",
        type=text,
        metavar="NAME",
        help="text or a conversation; default: prompt or messages",
    )
    prompt.add_argument(
        "--prompt-template",
        type=text,
        metavar="TEXT",
        help="the prompt, with columns in braces: 'Q: {question}'",
    )
    group.add_argument(
        "--chat", action="store_true", help="send text as a user's message, in the chat template"
    )
    group.add_argument(
        "--system",
        type=text,
        metavar="TEXT",
        help="a system message, for rows that have none; implies --chat",
    )
    group.add_argument(
        "--setting-columns",
        type=_columns,
        metavar="A,B",
        help="the only columns that are fields of the request, or none; default: those named like vLLM's "
        "fields, but none with --prompt-column or --prompt-template",
    )


def _add_sampling(batch: Parser) -> None:
    group = batch.add_argument_group("sampling, for rows that do not set their own")
    for name, (kind, metavar) in SAMPLING.items():
        group.add_argument(flag_name(name), type=kind, metavar=metavar)
    group.add_argument(
        "--stop", type=text, action="append", metavar="TEXT", help="may be given several times"
    )
    group.add_argument(
        "--request-seed", type=int, metavar="N", help="each request's seed; --seed is a flag of the engine"
    )
    group.add_argument("--extra-body", type=_fields, default={}, metavar="JSON", help="any other fields")
