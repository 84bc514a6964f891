"""Says what becomes of the flags of `vllm serve` that no engine can honour, and reads its --config file."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from dpmesh._config.flags import SHIM_FLAGS, last_flag, merge_flags, read_flags, without_flags
from dpmesh._errors import UsageError

_JSON_LISTS = ("allowed-origins", "allowed-methods", "allowed-headers")
_NO_SUPERVISOR = "dpmesh supervises the ranks itself, and serves them all on one port"

REFUSED = {
    "headless": "a replica needs vLLM's front end; add a host with --join",
    "headless-client-handshake-address": "a replica needs vLLM's front end; add a host with --join",
    "grpc": "dpmesh serves its own gRPC API, on --grpc-port",
    "data-parallel-multi-port-external-lb": _NO_SUPERVISOR,
}
WITHOUT_EFFECT = {
    "api-server-count": "each replica has its own front end, and --shim-workers adds processes to the shim",
    "data-parallel-supervisor-port": _NO_SUPERVISOR,
    "dp-supervisor-probe-failure-threshold": _NO_SUPERVISOR,
    "dp-supervisor-probe-interval-s": _NO_SUPERVISOR,
    "dp-supervisor-probe-timeout-s": _NO_SUPERVISOR,
}
_GUARDS = ("api-key", "ssl-certfile", "ssl-keyfile")  # to go on without one would leave a door open
_OF_THE_SHIM = "it is the shim's, so give it to `dpctl up` or `dpctl shim`, or at the top of a mesh file"
_UNSEEN = (
    "--middleware does not see gRPC calls, CORS preflights, the mesh's own refusals, or the routes that "
    "the shim answers itself: /v1/models, /health, /ping, /load, /metrics and /dashboard"
)


def warnings_about(engine_flags: Sequence[str]) -> list[str]:
    """What to tell the user about a replica's flags. It raises for a flag that must not be passed over."""
    warnings = []
    for name in dict.fromkeys(flag.name for flag in read_flags(engine_flags) if not flag.negated):
        if name in REFUSED or name in _GUARDS:
            raise UsageError(f"--{name} cannot take effect: {REFUSED.get(name, _OF_THE_SHIM)}")
        if name in WITHOUT_EFFECT or name in SHIM_FLAGS:
            warnings.append(f"--{name} has no effect: {WITHOUT_EFFECT.get(name, _OF_THE_SHIM)}")
        elif name == "middleware":
            warnings.append(_UNSEEN)
    return warnings


def with_config(words: Sequence[str]) -> list[str]:
    """Replaces --config FILE with the flags that the file holds. As in vLLM, those in `words` win."""
    if not (flag := last_flag(words, "config")):
        return list(words)
    if not flag.values or sum(each.name == "config" for each in read_flags(words)) > 1:
        raise UsageError("give --config once, with a YAML file")
    given = [word for each in read_flags(words) for word in (each.values[1:] if each == flag else each.words)]
    merged = merge_flags(without_flags(list(_flags_in(flag.values[0])), "config"), given, ())
    return [*given, *merged[: len(merged) - len(given)]]  # last, so that they take no operand for a value


def _flags_in(path: str) -> Iterator[str]:
    for key, value in _read_yaml(path).items():
        name = str(key).lower().lstrip("-").replace("_", "-")
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        elif isinstance(value, dict) or (isinstance(value, list) and name in _JSON_LISTS):
            yield f"--{name}={json.dumps(value, default=str)}"
        elif isinstance(value, list):
            yield from [f"--{name}", *map(str, value)] if value else []
        elif value is not None:
            yield f"--{name}={value}"


def _read_yaml(path: str) -> dict[object, object]:
    from dpmesh._config.yaml_file import loading_yaml  # slow to import

    with loading_yaml(Path(path)) as loader:
        found = loader.get_single_data()
    if not isinstance(found, dict):
        raise UsageError(f"{path} must have a 'flag: value' on each line, as for `vllm serve --config`")
    return found
