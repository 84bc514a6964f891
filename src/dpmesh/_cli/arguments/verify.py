"""The flags of `dpctl verify`, which are those of `dpctl up`."""

from dpmesh._cli.arguments.kinds import Commands, add_credentials, add_output, command
from dpmesh._cli.arguments.servers import add_up
from dpmesh._config.mesh import MeshConfig
from dpmesh._config.setting import add_settings, number
from dpmesh._limits import MAX_WAIT_S, READY_TIMEOUT_S


def add(commands: Commands) -> None:
    parser = command(
        commands,
        "verify",
        "verify:verify",
        "try a model on this host's GPUs against plain vLLM, and measure its engine",
        "dpctl verify Qwen/Qwen3-8B --max-model-len 8192",
        "dpctl verify Qwen/Qwen3-32B -tp 2 -o json > report.json",
        uses_mesh=False,
    )
    add_output(parser)
    parser.add_argument(
        "--ready-timeout",
        type=number(float, 1, MAX_WAIT_S),
        default=READY_TIMEOUT_S,
        metavar="SECONDS",
        help="how long the replicas may take to load (default: %(default)s)",
    )
    add_up(parser)
    add_settings(parser, MeshConfig, "insecure")
    add_credentials(parser)
