"""Everything that a supervisor needs in order to run a mesh, whether flags, a file or Python gave it."""
# ruff: noqa: RUF009  (`setting` gives a field)

import json
import logging
from argparse import ArgumentError, ArgumentParser, ArgumentTypeError
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from dpmesh._config.engine import ENGINES
from dpmesh._config.model import ModelConfig
from dpmesh._config.scheduler import SchedulerSettings
from dpmesh._config.serve_flags import with_config
from dpmesh._config.setting import add_settings, flag_name, number, read_settings, setting, settings_of, text
from dpmesh._config.shim import ShimSettings
from dpmesh._config.slo import SloSettings
from dpmesh._errors import UsageError
from dpmesh._limits import MAX_WAIT_S, STALL_TIMEOUT_S
from dpmesh._net.address import DEFAULT_SCHEDULER, Address, Schedulers, parse_schedulers
from dpmesh._net.credentials import Credentials

_log = logging.getLogger(__name__)
MAX_SHIM_WORKERS = 64
_MAX_RAY_AMOUNT = 10**15
_MIN_RAY_AMOUNT = 0.0001  # the finest that Ray counts
_PRIVATE_STALL_TIMEOUT_S = 300  # a first use of a feature can compile for a minute, and no caller is waiting


def address(text: str) -> Address:
    try:
        return Address.parse(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def schedulers(text: str) -> Schedulers:
    try:
        return parse_schedulers(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def _ray_resources(given: str) -> dict[str, float]:
    try:
        found = json.loads(given)
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise ArgumentTypeError("""must be a JSON object, such as '{"accelerator_type:H100": 0.001}'""")
    for name, amount in found.items():
        if name in ("", "bundle") or not name.isprintable():
            raise ArgumentTypeError(f"{name[:100]!r} is not the name of a resource")
        if type(amount) not in (int, float) or not (
            _MIN_RAY_AMOUNT <= amount < 1 or (0 <= amount <= _MAX_RAY_AMOUNT and not amount % 1)
        ):
            raise ArgumentTypeError(
                f"{name[:100]} must be a whole number, or a fraction from {_MIN_RAY_AMOUNT} to 1"
            )
    return found


@dataclass(frozen=True)
class MeshConfig:
    """A whole mesh: its models, its servers' settings, its credentials and where its replicas run."""

    models: Sequence[ModelConfig]
    scheduler: SchedulerSettings = SchedulerSettings()
    shim: ShimSettings | None = None  # None in a private mesh, which only its owner's client calls
    credentials: Credentials = Credentials()
    api_keys: Sequence[str] = field(default=(), repr=False)  # each as a line of a key file
    api_key_file: str | None = None
    insecure: bool = setting(False, "allow listening beyond loopback with no token", action="store_true")
    # None leaves it to the supervisor, which chooses an address that the replicas can reach.
    listen: Address | None = setting(
        Address.parse(DEFAULT_SCHEDULER), "the scheduler's address", address, metavar="HOST:PORT"
    )
    join: Schedulers | None = setting(
        None,
        "start only replicas, for that scheduler; standbys follow, with commas",
        schedulers,
        metavar="HOST:PORT",
    )
    advertise: str | None = setting(
        None,
        "where other hosts reach these replicas; default: the interface that reaches the scheduler",
        lambda host: address(f"[{host.strip('[]')}]:0" if ":" in host else f"{host}:0").host,
        metavar="HOST",
    )
    log_dir: str | None = setting(None, "default: a new temporary folder", metavar="DIR")
    state_dir: str | None = setting(
        None, "keep changes made by scale, rollout, slo and lora here, across restarts", text, metavar="DIR"
    )
    drain_timeout_s: float = setting(
        30, "how long open requests get after SIGTERM or Ctrl-C", number(float, 0, MAX_WAIT_S)
    )
    stall_timeout_s: float = setting(
        STALL_TIMEOUT_S,
        "how long a busy engine may go without a step, unless it is known to be slow",
        number(float, 1, MAX_WAIT_S),
    )
    shim_workers: int | None = setting(
        None,
        "processes that share the shim's ports, each using up to one core (default: 1 for 3 replicas)",
        number(int, 1, MAX_SHIM_WORKERS),
    )
    # None runs the replicas on this host.
    ray_address: str | None = setting(
        None,
        "the cluster's head; default: RAY_ADDRESS, or the cluster that this node is in",
        text,
        metavar="HOST:PORT",
    )
    ray_resources: Mapping[str, float] | None = setting(
        None,
        'what else to ask Ray for, on each node of a replica, such as {"CPU": 8}; "GPU" overrides',
        _ray_resources,
        metavar="JSON",
    )

    def __post_init__(self) -> None:
        if self.ray_resources is not None and not self.ray_address:
            raise UsageError("Ray's resources need a Ray address, such as auto")

    @classmethod
    def read(cls, values: Mapping[str, Any], **others: Any) -> Self:
        """From parsed flags. A mesh file gives `values` its "models"; without one, there is one model."""
        slo = read_settings(SloSettings, values)
        models = [model.with_default_slo(slo) for model in values.get("models") or [ModelConfig.read(values)]]
        scheduler = read_settings(SchedulerSettings, values)
        return read_settings(cls, values, models=models, scheduler=scheduler, **others)

    @classmethod
    def private(cls, engine_flags: Sequence[str], **given: object) -> Self:
        """A mesh of one model, for `LLM` or `dpctl batch --model`. `given` has the keys of a mesh file.

        The values get the same checks as on a command line, and as there, settings may be among the flags.
        """
        parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        for kind in (ModelConfig, SloSettings, SchedulerSettings, ShimSettings, cls):
            add_settings(parser, kind)
        for flag in ("--model", "--name", "--api-key", "--api-key-file"):
            parser.add_argument(flag, type=text)
        parser.add_argument("--engine", choices=ENGINES)
        parser.set_defaults(listen=None, stall_timeout=_PRIVATE_STALL_TIMEOUT_S)
        own = [
            f"{flag_name(key)}={json.dumps(dict(value)) if isinstance(value, Mapping) else value}"
            for key, value in given.items()
            if value is not None
        ]
        try:
            args, engine_flags = parser.parse_known_args([*with_config(engine_flags), *own])
        except ArgumentError as error:
            raise UsageError(str(error)) from None
        unused = ["role", "state_dir", "api_key", "api_key_file", "shim_workers", *settings_of(ShimSettings)]
        for key in unused if args.ray_address else [*unused, "listen"]:  # only Ray's nodes must reach it
            if getattr(args, key) != parser.get_default(key):
                _log.warning("%s has no effect, since only this process calls these replicas", flag_name(key))
                setattr(args, key, parser.get_default(key))
        return cls.read(vars(args) | {"engine_flags": engine_flags}, drain_timeout_s=0)
