"""The flags of `dpctl attach`."""

from argparse import SUPPRESS, ArgumentTypeError

from dpmesh._cli.arguments.kinds import Commands, command
from dpmesh._config.engine import ServerLimits
from dpmesh._config.mesh import MeshConfig, address
from dpmesh._config.setting import add_settings


def _refuse(_: str) -> None:
    raise ArgumentTypeError("dpmesh cannot set up KV transfer in a server that already runs; use `dpctl up`")


def add(commands: Commands) -> None:
    attach = command(
        commands,
        "attach",
        "attach:attach",
        "put `vllm serve` servers that already run behind the scheduler",
        "dpctl attach http://gpu-1:8000 http://gpu-2:8000",
        "dpctl attach http://gpu-1:8000 --api-key-file vllm-key --scheduler head:7070 --token-file token",
    )
    attach.set_defaults(serves=True)
    attach.add_argument("urls", nargs="+", metavar="URL", help="where a server listens")
    key = attach.add_mutually_exclusive_group()
    key.add_argument("--api-key", metavar="KEY", help="the servers' own key; default: VLLM_API_KEY")
    key.add_argument("--api-key-file", metavar="FILE", help="holds that key, out of sight of `ps`")
    add_settings(attach, ServerLimits)
    for flag in ("--kv-share", "--role"):
        attach.add_argument(flag, type=_refuse, help=SUPPRESS)
    add_settings(attach, MeshConfig, "insecure", "drain_timeout", "stall_timeout")
    attach.add_argument(
        "--listen",
        type=address,
        metavar="HOST:PORT",
        help="for the first server's replica, and the next ports for the others; "
        "default: any free ports, on the interface that reaches the scheduler",
    )
    attach.add_argument(
        "--advertise",
        type=address,
        metavar="HOST:PORT",
        help="where clients reach that replica, if not where it listens",
    )
