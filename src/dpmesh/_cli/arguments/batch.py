"""The flags of `dpctl batch`."""

from argparse import ArgumentTypeError
from pathlib import Path

from dpmesh._cli.arguments.kinds import Commands, command
from dpmesh._cli.arguments.servers import add_engine
from dpmesh._config.mesh import MeshConfig
from dpmesh._config.model import ModelConfig
from dpmesh._config.setting import add_settings, number, text


def _output_file(name: str) -> Path:
    if name in ("json", "table"):  # what -o takes in other commands
        raise ArgumentTypeError(
            f"here it names the file for the results; for one called {name}, write ./{name}"
        )
    return Path(name)


def add(commands: Commands) -> None:
    batch = command(
        commands,
        "batch",
        "batch:batch",
        "answer a file of requests; run it again to resume",
        "dpctl batch in.jsonl -o out.jsonl  # on the running mesh",
        "dpctl batch in.jsonl -o out.jsonl --model Qwen/Qwen3-8B --max-tokens 500",
    )
    batch.epilog = "With --model, any other flag goes to the engine, as for `dpctl up`."
    batch.add_argument(
        "input", type=Path, metavar="INPUT.jsonl", help='OpenAI batch rows, {"prompt": …} or {"messages": …}'
    )
    batch.add_argument("-o", "--output", type=_output_file, required=True, metavar="OUTPUT.jsonl")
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
        "--max-tokens", type=number(int, 1, 2**32 - 1), metavar="N", help="for rows that set none"
    )
    batch.add_argument("--temperature", type=number(float, 0), metavar="T", help="for rows that set none")
    batch.add_argument(
        "--api-key", dest="caller_key", metavar="KEY", help="enter the running mesh with this key"
    )
    add_engine(batch, default=None)
    add_settings(batch, ModelConfig, "replicas", "gpus")
    _, ray_address, _ = add_settings(batch, MeshConfig, "log_dir", "ray_address", "ray_resources")
    ray_address.help = "with --model, run the replicas on this Ray cluster; auto is this node's own"
