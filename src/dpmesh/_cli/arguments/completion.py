"""The flags of `dpctl completion`."""

from argparse import SUPPRESS

from dpmesh._cli.arguments.kinds import Commands, command
from dpmesh._net.address import default_scheduler


def add(commands: Commands) -> None:
    examples = [
        "source <(dpctl completion bash)  # in ~/.bashrc",
        'eval "$(dpctl completion zsh)"   # in ~/.zshrc, after compinit',
        "dpctl completion fish > ~/.config/fish/completions/dpctl.fish",
    ]
    summary = "print a script that completes dpctl's words in a shell"
    parser = command(
        commands, "completion", "completion:completion", summary, examples=examples, uses_mesh=False
    )
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])
    parser.add_argument("--names", choices=["replicas", "models"], help=SUPPRESS)  # the script asks for these
    parser.set_defaults(scheduler=default_scheduler())
