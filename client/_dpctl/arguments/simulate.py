"""The flags of `dpctl simulate`."""

from dpmesh.client._dpctl.arguments.kinds import Commands


def add(commands: Commands) -> None:
    pass
