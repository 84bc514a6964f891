"""Reads from the engine's flags whether they ask for an expert-parallel group, without importing vLLM."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from dpmesh._errors import UsageError
from dpmesh._net.address import Address
from dpmesh.replica._engines.engine import Footprint

MAX_RANKS = 1024
GROUP_FLAG = "--data-parallel-group"  # the only one of these that vLLM does not have


@dataclass(frozen=True)
class Ranks:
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
        """For the first of the local ranks."""
        return [
            *self.other_flags,
            f"--data-parallel-size={self.size}",
            f"--data-parallel-rank={self.local[0]}",
            f"--data-parallel-address={rendezvous.host}",
            f"--data-parallel-rpc-port={rendezvous.port}",
        ]


class _Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)

    def add(self, name: str, *short: str, **options: Any) -> None:
        self.add_argument(f"--{name}", f"--{name.replace('-', '_')}", *short, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def read_ranks(flags: Sequence[str]) -> Ranks | None:
    """None if the flags leave data parallelism to vLLM, within one replica."""
    taken, kept = _Parser(), _Parser()
    taken.add("data-parallel-size", "-dp", dest="size", type=int, default=1)
    taken.add("data-parallel-rank", "-dpn", dest="rank", type=int)
    taken.add("data-parallel-start-rank", "-dpr", dest="first", type=int, default=0)
    taken.add("data-parallel-size-local", "-dpl", dest="count", type=int)
    taken.add("data-parallel-address", "-dpa", dest="host")
    taken.add("data-parallel-rpc-port", "-dpp", dest="port", type=int)
    taken.add("data-parallel-external-lb", "-dpe", dest="external", action="store_true")
    taken.add(GROUP_FLAG[2:], dest="group")
    kept.add("enable-expert-parallel", "-ep", dest="experts", action=argparse.BooleanOptionalAction)
    kept.add("data-parallel-hybrid-lb", "-dph", dest="hybrid", action="store_true")
    kept.add("data-parallel-backend", "-dpb", dest="backend", default="mp")
    kept.add_argument("--nnodes", "-n", default="1")
    args, other_flags = taken.parse_known_args(flags)
    kept.parse_known_args(other_flags, args)

    has_own_way = args.hybrid or args.backend != "mp" or args.nnodes != "1"
    is_one = args.rank is not None
    if args.size < 2 or not (is_one or ((args.experts or args.external) and not has_own_way)):
        if args.group is not None:
            raise UsageError(f"{GROUP_FLAG} needs --data-parallel-size above 1 and --enable-expert-parallel")
        return None
    if args.size > MAX_RANKS:
        raise UsageError(f"--data-parallel-size is {args.size}; the limit is {MAX_RANKS}")
    first = args.rank if is_one else args.first
    count = 1 if is_one else args.size - first if args.count is None else args.count
    if not 0 <= first < first + count <= args.size:
        raise UsageError(
            f"--data-parallel-size {args.size} has the ranks 0 to {args.size - 1}, "
            f"but the flags ask for {count} from rank {first}"
        )
    if not 0 <= (args.port or 0) <= 65535:
        raise UsageError("--data-parallel-rpc-port must be from 0 to 65535")
    if args.group is not None and not (0 < len(args.group) <= 256 and args.group.isprintable()):
        raise UsageError(f"{GROUP_FLAG} must be from 1 to 256 printable characters")
    local = range(first, first + count)
    return Ranks(args.size, local, is_one, args.group, args.host, args.port, other_flags)
