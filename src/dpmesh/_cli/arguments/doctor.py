"""The flags of `dpctl doctor`."""

from dpmesh._cli.arguments.kinds import Commands, add_output, address, command, number


def add(commands: Commands) -> None:
    summary = "check this host and the mesh, and say how to fix each fault"
    examples = [
        "dpctl doctor --port 9000  # before `dpctl up --port 9000`",
        "dpctl doctor --scheduler 10.0.0.1:7070 --engine none  # from a host that only calls the mesh",
    ]
    parser = command(commands, "doctor", "doctor.command:doctor", summary, examples=examples)
    parser.add_argument(
        "--engine",
        choices=["vllm", "sim", "none"],
        help="what this host is to run; default: vllm, unless the running mesh is all sim",
    )
    ports = parser.add_argument_group("ports", "As for `dpctl up`. They are checked when no mesh runs.")
    ports.add_argument("--listen", type=address, metavar="HOST:PORT", help="default: --scheduler")
    ports.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    port = number(int, 0, 65535)
    ports.add_argument("--port", type=port, default=8000, help="default: %(default)s")
    ports.add_argument("--grpc-port", type=port, default=7071, metavar="PORT", help="default: %(default)s")
    add_output(parser)
