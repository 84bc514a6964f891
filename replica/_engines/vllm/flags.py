"""Reads `vllm serve` flags with vLLM's own parser."""

import logging
import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from dpmesh._config.serve_flags import warnings_about, with_config
from dpmesh._errors import UsageError
from dpmesh._net.address import Address
from dpmesh.replica._engines.engine import EngineSpec, Footprint
from dpmesh.replica._engines.ranks import read_ranks
from dpmesh.replica._engines.vllm import adapters
from dpmesh.replica._engines.vllm.compat import cli_args
from dpmesh.replica._engines.vllm.devices import on_platform
from dpmesh.replica._engines.vllm.kv import sharing

_log = logging.getLogger(__name__)

_ANY_RENDEZVOUS = Address("127.0.0.1", 29550)


class _VllmParser(FlexibleArgumentParser):
    """vLLM's own parser, made to raise where it would exit."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"vLLM: {message}")


def parse(spec: EngineSpec) -> Namespace:
    """`seed` and `gpu_memory_utilization` are absent unless they were given."""
    if current_platform.is_unspecified():
        raise UsageError(
            "vLLM found no GPU: check the driver, install a CPU build of vLLM, or try --engine sim"
        )
    flags = with_config(spec.flags)
    for warning in warnings_about(flags):
        _log.warning("%s", warning)
    parser = cli_args.make_arg_parser(_VllmParser(prog="vllm serve", add_help=False))
    parser.set_defaults(seed=None, gpu_memory_utilization=None)
    try:
        args: Namespace = parser.parse_args([spec.model, *_without_idle_negations(flags, parser)])
        args.model = args.model_tag
        cli_args.validate_parsed_serve_args(args)
    except (ValueError, TypeError, OSError) as error:
        raise UsageError(f"vLLM: {error}") from error
    for name in ("seed", "gpu_memory_utilization"):
        if getattr(args, name) is None:
            delattr(args, name)

    if os.environ.get("VLLM_API_KEY"):
        raise UsageError("VLLM_API_KEY cannot take effect: set it for `dpctl up`, `scheduler` or `shim`")
    if spec.kv_share_gib:
        sharing.check_flags(args)
    args.root_path, args.allowed_origins, args.allow_credentials = None, [], False  # they are the shim's
    if spec.name:
        args.served_model_name = list(dict.fromkeys([spec.name, *(args.served_model_name or ())]))
    # vLLM reads an empty list as "any domain". The reserved name below matches none.
    args.allowed_media_domains = args.allowed_media_domains or ["none-listed.invalid"]
    if os.environ.get("DPMESH_ADAPTER_PATHS") and args.enable_lora:  # `dpmesh.LLM` sets it for its own mesh
        adapters.allow_paths()
    return args


def _without_idle_negations(flags: Sequence[str], parser: _VllmParser) -> list[str]:
    """An engine argument that is False arrives as --no-NAME, which vLLM lacks for its plain switches."""
    known = parser._option_string_actions
    plain = {f"--no-{flag[2:]}" for flag, action in known.items() if action.const is True}
    return [flag for flag in flags if flag in known or flag not in plain]


def check_experts(args: Namespace) -> None:
    """Refuses a rank of a dense model. vLLM has the same check, in words that are about its own servers."""
    is_a_rank = args.data_parallel_size > 1 and args.data_parallel_rank is not None
    if is_a_rank and not AsyncEngineArgs.from_cli_args(args).create_model_config().is_moe:
        raise UsageError(
            f"{args.model} is a dense model, with no experts for a group of ranks to share: "
            "leave out --enable-expert-parallel and the --data-parallel flags, and give --replicas"
        )


def footprint(spec: EngineSpec) -> Footprint:
    if group := read_ranks(spec.flags):
        spec = replace(spec, flags=group.engine_flags(_ANY_RENDEZVOUS))
    args = parse(spec)
    workers = args.tensor_parallel_size * args.pipeline_parallel_size * args.prefill_context_parallel_size
    devices = workers * (args.data_parallel_size_local or args.data_parallel_size) // args.nnodes
    found = Footprint(
        model_name=(args.served_model_name or [spec.model])[0],
        device="none",
        devices_per_replica=min(devices, workers) if group else devices,
        seed=getattr(args, "seed", None),
        memory_is_set="gpu_memory_utilization" in args or bool(args.kv_cache_memory_bytes),
        takes_device_ids="device_ids" in args and args.distributed_executor_backend != "ray",
    )
    found = on_platform(found, current_platform, os.environ)
    if not group:
        return found
    check_experts(args)
    if getattr(args, "device_ids", None):
        raise UsageError("each rank gets its own --device-ids; choose the group's GPUs with --gpus")
    return group.footprint(found)
