"""The flags of `dpctl usage`."""

from dpmesh._cli.arguments.kinds import Commands, add_output, command
from dpmesh._config.mesh import address
from dpmesh._config.shim import ShimSettings
from dpmesh._net.address import Address


def add(commands: Commands) -> None:
    summary = "show the requests and tokens of each tenant"
    examples = ["dpctl usage", "dpctl usage 10.0.0.1:7071 10.0.0.2:7071 -o json"]
    parser = command(commands, "usage", "operate:usage", summary, *examples)
    parser.epilog = "The scheduler is not asked. Its address only finds a token that `dpctl up` made."
    own = Address(ShimSettings.host, ShimSettings.grpc_port)
    explained = f"the gRPC port of each shim to add up (default: {own})"
    parser.add_argument("shims", type=address, nargs="*", default=[own], metavar="HOST:PORT", help=explained)
    add_output(parser)
