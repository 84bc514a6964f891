"""The flags of the commands that help to set up a host: doctor and completion."""

from argparse import SUPPRESS

from dpmesh._cli.arguments.kinds import Commands, add_output, command
from dpmesh._config.mesh import address
from dpmesh._config.setting import add_settings
from dpmesh._config.shim import ShimSettings
from dpmesh._net.address import default_scheduler


def add(commands: Commands) -> None:
    _doctor(commands)
    _completion(commands)


def _doctor(commands: Commands) -> None:
    summary = "check this host and the mesh, and say how to fix each fault"
    examples = [
        "dpctl doctor --port 9000  # before `dpctl up --port 9000`",
        "dpctl doctor --scheduler 10.0.0.1:7070 --engine none  # from a host that only calls the mesh",
    ]
    parser = command(commands, "doctor", "doctor.command:doctor", summary, *examples)
    parser.add_argument(
        "--engine",
        choices=["vllm", "sim", "none"],
        help="what this host is to run; default: vllm, unless the running mesh is all sim",
    )
    ports = parser.add_argument_group("ports", "As for `dpctl up`. They are checked when no mesh runs.")
    ports.add_argument("--listen", type=address, metavar="HOST:PORT", help="default: --scheduler")
    add_settings(ports, ShimSettings, "host", "port", "grpc_port")
    add_output(parser)


def _completion(commands: Commands) -> None:
    examples = [
        "source <(dpctl completion bash)  # in ~/.bashrc",
        'eval "$(dpctl completion zsh)"   # in ~/.zshrc, after compinit',
        "dpctl completion fish > ~/.config/fish/completions/dpctl.fish",
    ]
    summary = "print a script that completes dpctl's words in a shell"
    parser = command(commands, "completion", "completion:completion", summary, *examples, uses_mesh=False)
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])
    parser.add_argument("--names", choices=["replicas", "models"], help=SUPPRESS)  # the script asks for these
    parser.set_defaults(scheduler=default_scheduler())
