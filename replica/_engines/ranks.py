"""Reads from the engine's flags whether they ask for an expert-parallel group, without importing vLLM."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dpmesh._config.engine import flag_value
from dpmesh._config.flags import is_on, without_flags
from dpmesh._errors import UsageError
from dpmesh._net.address import Address
from dpmesh.replica._engines.engine import Footprint

MAX_RANKS = 1024
GROUP_FLAG = "--data-parallel-group"  # the only one of these that vLLM does not have
# The flags --data-parallel-NAME that dpmesh reads, and replaces with its own for each rank.
_TAKEN = ("size", "rank", "start-rank", "size-local", "address", "rpc-port", "external-lb", "group")


@dataclass(frozen=True)
class Ranks:
    """The size of an expert-parallel group, and which of its data-parallel ranks run here."""

    size: int
    local: range  # the ranks to run on this host
    is_one: bool  # the flags name a rank, so one process can run them
    group: str | None
    host: str | None
    port: int | None
    other_flags: Sequence[str]

    def footprint(self, of_one: Footprint) -> Footprint:
        devices = of_one.devices_per_replica * len(self.local)
        return replace(of_one, devices_per_replica=devices, ranks=list(self.local), group_size=self.size)

    def engine_flags(self, rendezvous: Address) -> list[str]:
        """The flags that start the first of the local ranks."""
        return [
            *self.other_flags,
            f"--data-parallel-size={self.size}",
            f"--data-parallel-rank={self.local[0]}",
            f"--data-parallel-address={rendezvous.host}",
            f"--data-parallel-rpc-port={rendezvous.port}",
        ]


def read_ranks(flags: Sequence[str]) -> Ranks | None:
    """None if the flags leave data parallelism to vLLM, within one replica."""
    size = flag_value(flags, "data-parallel-size", int, 1)
    rank = flag_value(flags, "data-parallel-rank", int, None)
    first = flag_value(flags, "data-parallel-start-rank", int, 0)
    count = flag_value(flags, "data-parallel-size-local", int, size - first)
    host = flag_value(flags, "data-parallel-address", str, None)
    port = flag_value(flags, "data-parallel-rpc-port", int, None)
    group = flag_value(flags, "data-parallel-group", str, None)
    if rank is not None:
        first, count = rank, 1
    if size < 2 or (rank is None and not _asks_for_a_group(flags)):
        if group is not None:
            raise UsageError(f"{GROUP_FLAG} needs --data-parallel-size above 1 and --enable-expert-parallel")
        return None
    if size > MAX_RANKS:
        raise UsageError(f"--data-parallel-size is {size}; the limit is {MAX_RANKS}")
    if not 0 <= first < first + count <= size:
        raise UsageError(
            f"--data-parallel-size {size} has the ranks 0 to {size - 1}, "
            f"but the flags ask for {count} from rank {first}"
        )
    if not 0 <= (port or 0) <= 65535:
        raise UsageError("--data-parallel-rpc-port must be from 0 to 65535")
    if group is not None and not (0 < len(group) <= 256 and group.isprintable()):
        raise UsageError(f"{GROUP_FLAG} must be from 1 to 256 printable characters")
    other_flags = without_flags(flags, *(f"data-parallel-{name}" for name in _TAKEN))
    return Ranks(size, range(first, first + count), rank is not None, group, host, port, other_flags)


def _asks_for_a_group(flags: Sequence[str]) -> bool:
    """False also when the flags choose one of vLLM's own ways to start the ranks."""
    return (
        (is_on(flags, "enable-expert-parallel") or is_on(flags, "data-parallel-external-lb"))
        and not is_on(flags, "data-parallel-hybrid-lb")
        and flag_value(flags, "data-parallel-backend", str, "mp") == "mp"
        and flag_value(flags, "nnodes", str, "1") == "1"
    )
