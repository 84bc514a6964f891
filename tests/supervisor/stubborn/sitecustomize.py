"""Gives each sim engine a grandchild that ignores SIGTERM, in a session of its own."""

import os
import sys

if sys.orig_argv[5:6] == ["replica"]:
    import asyncio
    import subprocess
    from contextlib import asynccontextmanager

    from dpmesh.replica._engines.sim import launch

    plain = launch.open_engine

    @asynccontextmanager
    async def open_engine(*args):
        subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 999 & wait"], start_new_session=True)  # noqa: ASYNC220
        await asyncio.sleep(float(os.environ.get("STUBBORN_LOAD_S", 0)))
        async with plain(*args) as engine:
            yield engine

    launch.open_engine = open_engine
