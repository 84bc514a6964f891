"""Asks the engine about its flags in a child process, which keeps torch out of the supervisor."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict

from dpmesh._errors import ERROR_PREFIX, StartError, UsageError
from dpmesh._process.child import Command, running
from dpmesh._process.liveness import Liveness
from dpmesh._process.log import Log
from dpmesh._supervisor.local.gpus import VISIBLE
from dpmesh.replica._engines.engine import EngineSpec, Footprint, engine_module


async def find_footprint(spec: EngineSpec, gpus: Sequence[str], log: Log) -> Footprint:
    """The engine is also shown any GPUs that are named by UUID, since it may not know them all."""
    by_uuid = [name for name in dict.fromkeys(gpus) if name.startswith(("GPU-", "MIG-"))]
    env = {VISIBLE: ",".join(by_uuid)} if by_uuid else {}
    async with running(Command(__name__, [json.dumps(asdict(spec))], env), log) as child:
        if answer := await child.announcement():
            return Footprint(**json.loads(answer))
        exit_code = await child.wait()
    if exit_code == UsageError.exit_code:
        raise UsageError(log.cause(exit_code))
    where = f" on {by_uuid[0]}" if by_uuid else ""
    raise StartError(f"the {spec.engine} engine cannot start{where}: {log.cause(exit_code)} (see {log.path})")


def _main() -> None:
    liveness, spec = Liveness(), EngineSpec(**json.loads(sys.argv[1]))
    try:
        liveness.announce(json.dumps(asdict(engine_module(spec.engine).footprint(spec))))
    except UsageError as error:
        print(f"{ERROR_PREFIX}{error}")
        sys.exit(error.exit_code)


if __name__ == "__main__":
    _main()
