"""The sim engine's settings, and its adapters."""

from dataclasses import dataclass, field

from dpmesh.replica._engines.sim.hardware import Hardware


@dataclass(frozen=True)
class SimSettings:
    """What the sim engine's flags have set."""

    model: str
    aliases: tuple[str, ...] = ()
    weights: int = 1
    quantization: str | None = None
    max_loras: int = 1
    hardware: Hardware = field(default_factory=Hardware)
    max_model_len: int = 131_072
    seed: int = 0
    crash_on: str | None = None
    freeze_on: str | None = None


@dataclass
class SimAdapter:
    """A LoRA adapter on the sim engine, where it only changes which tokens are made up."""

    offered: dict[str, int]
    name: str
    version: int

    def serve(self) -> None:
        self.offered[self.name] = self.version

    def withdraw(self) -> None:
        del self.offered[self.name]

    async def unload(self) -> None:
        """It holds nothing."""
