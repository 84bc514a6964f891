"""Asks the engine about its flags in a child process, which keeps torch out of the supervisor."""

import json
import sys
from dataclasses import asdict

from dpmesh._errors import ERROR_PREFIX, StartError, UsageError
from dpmesh._process.child import Command, running
from dpmesh._process.liveness import Liveness
from dpmesh._process.log import Log
from dpmesh.replica._engines.engine import EngineSpec, Footprint, engine_module


async def find_footprint(spec: EngineSpec, log: Log) -> Footprint:
    async with running(Command(__name__, [json.dumps(asdict(spec))]), log) as child:
        if answer := await child.announcement():
            return Footprint(**json.loads(answer))
        exit_code = await child.wait()
    if exit_code == UsageError.exit_code:
        raise UsageError(log.cause(exit_code))
    raise StartError(f"the {spec.engine} engine cannot start: {log.cause(exit_code)} (see {log.path})")


def _main() -> None:
    liveness, spec = Liveness(), EngineSpec(**json.loads(sys.argv[1]))
    try:
        liveness.announce(json.dumps(asdict(engine_module(spec.engine).footprint(spec))))
    except UsageError as error:
        print(f"{ERROR_PREFIX}{error}")
        sys.exit(error.exit_code)


if __name__ == "__main__":
    _main()
