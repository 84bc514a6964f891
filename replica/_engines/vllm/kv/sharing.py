"""Sets up vLLM's offloading connector and its peer tier for --kv-share."""

import logging
import os
from argparse import Namespace
from importlib import import_module
from typing import Any

from vllm.config import KVTransferConfig
from vllm.distributed import nixl_utils
from vllm.platforms import current_platform

from dpmesh._errors import UsageError
from dpmesh.replica._engines.engine import EngineSpec
from dpmesh.replica._engines.vllm.kv.fetching import SHARES_KEY
from dpmesh.replica._engines.vllm.kv.interfaces import transfer_devices

_log = logging.getLogger(__name__)
_POLL_INTERVAL_S = 0.004  # with vLLM's 1 ms, an idle replica takes a tenth of a core
_NEEDS_NIXL = "--kv-share needs NIXL to move KV: install dpmesh with its [kv] extra"
_NEEDS_CACHING = "--kv-share keeps the prefix cache in host memory, and"


def check_flags(args: Namespace) -> None:
    for name in ("kv_transfer_config", "kv_offloading_size"):
        if getattr(args, name):
            flag = f"--{name.replace('_', '-')}"
            raise UsageError(f"--kv-share sets up vLLM's KV connector itself: leave out either it or {flag}")
    if args.enable_prefix_caching is False:
        raise UsageError(f"{_NEEDS_CACHING} --no-enable-prefix-caching turns that off: leave out one of them")
    if current_platform.is_cpu():
        raise UsageError("--kv-share needs a GPU: a CPU build of vLLM already has its KV in host memory")
    if _has_peer_tier() and not nixl_utils.is_nixl_available():
        raise UsageError(_NEEDS_NIXL)


def connector(spec: EngineSpec, engine_id: str) -> Any:
    """For host memory alone. vLLM fits the rest of its config to this, and `add_peers` comes after that."""
    return KVTransferConfig(
        kv_connector="OffloadingConnector",
        kv_role="kv_both",
        engine_id=engine_id,
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={
            SHARES_KEY: True,
            "cpu_bytes_to_use": round(spec.kv_share_gib * 2**30),
            "offload_prompt_only": False,  # a next turn and a moved stream begin with an answer
        },
    )


def add_peers(config: Any, host: str, is_extended: bool) -> str:
    """Returns `Capacity.kv_address`. The replica must have taken its ports."""
    if not config.cache_config.enable_prefix_caching:
        raise UsageError(f"{_NEEDS_CACHING} vLLM has none for this model: leave it out")
    parallel, extra = config.parallel_config, config.kv_transfer_config.kv_connector_extra_config
    extra["cpu_bytes_to_use"] //= parallel.data_parallel_size_local or 1  # each core takes this much
    devices = transfer_devices(host)
    obstacles = {
        "this version of vLLM cannot pull KV safely": not _has_peer_tier(),
        "its --scheduler-cls does not derive from vLLM's": not is_extended,
        "it has several engine cores": parallel.data_parallel_size > 1
        and not parallel.data_parallel_external_lb,
        "its workers span several hosts": parallel.nnodes_within_dp > 1,
        f"{host} is not an IPv4 address of this host": not devices,
    }
    if obstacle := next(filter(obstacles.get, obstacles), None):
        _log.warning("this replica keeps KV in host memory, but shares none with others: %s", obstacle)
        return ""
    if not nixl_utils.NixlWrapper:  # it is installed, but for another version of CUDA
        raise UsageError(_NEEDS_NIXL)
    # A peer that was frozen drops the greeting that it got meanwhile, and vLLM would try again after 30 s.
    os.environ.setdefault("VLLM_P2P_HANDSHAKE_TIMEOUT_S", "8")
    port = int(os.environ["VLLM_P2P_SIDE_CHANNEL_PORT"])
    tier = {"type": "PeerTier", "module_path": f"{__package__}.peers", "host": host, "port": port}
    extra |= {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [tier | {"devices": devices}]}
    extra["tier_poll_interval_s"] = _POLL_INTERVAL_S
    return f"{host}:{port + parallel.data_parallel_index}"


def _has_peer_tier() -> bool:
    """That of 0.32 answers only between steps, and reuses memory that a late peer may still write to."""
    base = import_module("vllm.v1.kv_offload.tiering.base")
    return hasattr(base.SecondaryTierManager, "tolerates_off_thread_polling")
