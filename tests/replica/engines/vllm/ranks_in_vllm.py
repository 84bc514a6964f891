"""Run in vLLM's environment with a MoE and a dense model: prints what vLLM makes of each rank's arguments."""

import json
import os
import sys
from dataclasses import replace

from vllm.engine.arg_utils import AsyncEngineArgs

from dpmesh._errors import UsageError
from dpmesh._net.address import Address
from dpmesh._supervisor.local.placement import Machine, place
from dpmesh.replica._engines.engine import EngineSpec
from dpmesh.replica._engines.ranks import read_ranks
from dpmesh.replica._engines.vllm import flags

moe, dense, *given = sys.argv[1:]
spec = EngineSpec("vllm", moe, flags=given)
footprint = replace(flags.footprint(spec), device="gpu")
(group,), _ = place(footprint, None, Machine(["4", "5", "6", "7"], 16, 1.0, os.environ))
found = {"ranks": []}
for rank in group.processes("g").values():
    own = read_ranks([*given, *rank.flags]).engine_flags(Address("127.0.0.1", 12345))
    config = AsyncEngineArgs.from_cli_args(flags.parse(replace(spec, flags=own))).create_engine_config()
    found["ranks"].append({"env": rank.env, **vars(config.parallel_config)})
try:
    flags.footprint(replace(spec, model=dense))
except UsageError as error:
    found["dense"] = str(error)
print(json.dumps(found, default=str))
