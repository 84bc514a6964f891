"""The flags of `dpctl ray up` and `down`."""

from argparse import SUPPRESS

from dpmesh._cli.arguments.kinds import Commands, add_output, command, group
from dpmesh._cli.arguments.servers import add_up
from dpmesh._config.mesh import MeshConfig
from dpmesh._config.setting import add_settings, number, text


def add(commands: Commands) -> None:
    verbs = group(commands, "ray", "serve on a Ray cluster, even one that has no GPUs yet")
    up = command(
        verbs,
        "up",
        "ray:up",
        "start a scheduler and a shim here, and replicas wherever Ray finds or adds GPUs",
        "dpctl ray up Qwen/Qwen3-8B --min-replicas 0 --max-replicas 8",
        uses_mesh=False,
    )
    down = command(
        verbs,
        "down",
        "ray:down",
        "stop a `dpctl ray up` once its requests finish, from any node",
        "dpctl ray down",
        "dpctl ray down Qwen/Qwen3-8B  # when there are several",
        uses_mesh=False,
    )
    add_up(up)
    flags = up._option_string_actions
    flags["--gpus"].help = flags["--advertise"].help = SUPPRESS  # known, so that they are refused by name
    flags["--replicas"].help = "default: as many as the cluster's free GPUs hold, and at least 1"
    flags["--listen"].default = None
    flags["--listen"].help = "the scheduler's address, which every node must reach (default: 0.0.0.0:7070)"
    add_settings(up, MeshConfig, "ray_address", "ray_resources")

    add_settings(down, MeshConfig, "ray_address")
    down.add_argument("model", type=text, nargs="?", metavar="MODEL", help="stop those that serve this model")
    down.add_argument(
        "--timeout", type=number(float, 0), default=600, metavar="SECONDS", help="default: %(default)s"
    )
    add_output(down, "text")
