"""Three hosts and a control host, as network namespaces on one bridge, and what can be done to them."""

import os
import secrets
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

CONTROL = "10.77.0.254"
PORTS = (7070, 7072)  # of the scheduler and its standby
SCHEDULERS = ",".join(f"{CONTROL}:{port}" for port in PORTS)
TOKEN = secrets.token_hex(16)
REPLICAS_PER_HOST = 2
_DPCTL = str(Path(sys.executable).with_name("dpctl"))


def sh(*lines: str) -> None:
    subprocess.run(["sh", "-ec", "\n".join(lines)], check=True)


def build_network(hosts: int) -> None:
    """This process must be in network and mount namespaces of its own."""
    sh(
        "mount -t tmpfs none /run",
        "ip link set lo up",
        "ip link add mesh type bridge",
        f"ip addr add {CONTROL}/24 dev mesh",
        "ip link set mesh up",
    )
    for number in range(1, hosts + 1):
        sh(
            f"ip netns add host{number}",
            f"ip link add port{number} type veth peer name eth0 netns host{number}",
            f"ip link set port{number} master mesh up",
            f"ip -n host{number} addr add 10.77.0.{number}/24 dev eth0",
            f"ip -n host{number} link set eth0 up",
            f"ip -n host{number} link set lo up",
        )


class Service:
    """A dpctl command that is started again by hand, as systemd would."""

    def __init__(self, log: Path, words: list[str], namespace: str | None = None, port: int = 0) -> None:
        self._log, self._port, self._table = log, port, f"table ip {log.stem}"
        self._inside = ["ip", "netns", "exec", namespace] if namespace else []
        self._command = [*self._inside, _DPCTL, *words]
        self.start()

    def start(self) -> None:
        env = {**os.environ, "DPCTL_TOKEN": TOKEN, "DPCTL_SCHEDULER": SCHEDULERS}
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(self._command, env=env, stdout=log, stderr=log)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def drop(self, match: str) -> None:
        """Loses the arriving packets that the nftables expression matches, until `heal`."""
        match = match.replace("$port", str(self._port))
        rules = f"{self._table} {{ chain in {{ type filter hook input priority 0; {match} drop; }}; }}"
        subprocess.run([*self._inside, "nft", rules], check=True)

    def heal(self) -> None:
        subprocess.run([*self._inside, "nft", f"delete {self._table}"], check=True)

    def replicas(self) -> list[int]:
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                found += [child.pid] * ("replica" in child.cmdline())
        return found


def send(pid: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def start_mesh(logs: Path, hosts: int) -> tuple[list[Service], Service, dict[str, Service]]:
    """The schedulers, the shim, and each host's supervisor by its address."""
    schedulers = [
        Service(logs / f"scheduler{port}.log", ["scheduler", "--listen", f"{CONTROL}:{port}"], port=port)
        for port in PORTS
    ]
    shim = Service(logs / "shim.log", ["shim"])
    words = ["up", "m", "--engine", "sim", "--join", SCHEDULERS, "--replicas", str(REPLICAS_PER_HOST)]
    words += ["--log-dir", str(logs), "--sim-speed", "0.1", "--max-num-seqs", "64"]
    supervisors = {
        f"10.77.0.{n}": Service(logs / f"host{n}.log", words, f"host{n}") for n in range(1, hosts + 1)
    }
    return schedulers, shim, supervisors
