"""A Ray node aborts if its agents take 15 s to report their ports, as they can on a busy machine.

So they are reported before any import. The dashboard's agent, which no test needs, stops there.
"""

import os
import socket
import sys
import time


def _report(**ports):
    flags = dict(word.split("=", 1) for word in sys.argv if "=" in word)
    for name, port in ports.items():
        path = f"{flags['--session-dir']}/{name}_{flags.get('--node-id')}"
        with open(f"{path}.new", "w") as file:
            file.write(str(port))
        os.replace(f"{path}.new", path)


if sys.argv[0].endswith("/dashboard/agent.py"):
    _report(metrics_agent_port=-1, metrics_export_port=-1, dashboard_agent_listen_port=-1)
    node = os.getppid()
    while os.getppid() == node:
        time.sleep(1)
    os._exit(0)
elif sys.argv[0].endswith("/runtime_env/agent/main.py") and "--runtime-env-agent-port=0" in sys.argv:
    # Bound and not listening, it keeps the port for the agent, whose own socket may then share it.
    _kept = socket.socket()
    _kept.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    _kept.bind(("", 0))
    sys.argv.append(f"--runtime-env-agent-port={_kept.getsockname()[1]}")
    _report(runtime_env_agent_port=_kept.getsockname()[1])
