"""The flags of `dpctl lora`."""

from dpmesh._cli.arguments.kinds import Commands, add_output, command, group, weights
from dpmesh._config.setting import text


def add(commands: Commands) -> None:
    verbs = group(commands, "lora", "add, remove or list LoRA adapters")
    adding = command(
        verbs,
        "add",
        "loaded.lora:add",
        "serve an adapter on every replica of a model, or replace one",
        "dpctl lora add sql /models/sql-lora  # requests then give sql as their model",
        "dpctl lora add sql my-org/sql-lora --model Qwen/Qwen3-8B -o json",
    )
    removing = command(
        verbs, "remove", "loaded.lora:remove", "stop serving an adapter", "dpctl lora remove sql"
    )
    for parser in (adding, removing):
        parser.add_argument("name", type=text, metavar="NAME", help="what requests give as their model")
    adding.add_argument(
        "source",
        type=weights,
        metavar="SOURCE",
        help="a folder on the replicas' hosts, or a Hugging Face name",
    )
    adding.add_argument(
        "--model", type=text, help="the one that it adapts; needed when the mesh serves several"
    )
    listing = command(
        verbs,
        "list",
        "loaded.lora:list_adapters",
        "show each adapter, and the replicas that serve it",
        "dpctl lora list",
        "dpctl lora list -o json",
    )
    for parser in (adding, removing, listing):
        add_output(parser)
