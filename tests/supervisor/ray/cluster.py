"""A Ray cluster with no GPUs and the real autoscaler, in namespaces that have no route to anything else."""

import json
import os
import secrets
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import ray

from tests.support.processes import ROOT, THIS_BIN, Up, environment, running
from tests.support.waiting import wait_until

HEAD = "10.77.0.1"
LIMIT_S = 300  # a node or an actor starts in seconds, unless the machine is overloaded
HOME = Path("/run/home")
LOGS = Path("/run/ray/session_latest/logs")
_OBJECT_STORE_BYTES = 80 << 20
_NEW_PIDS = ["--pid", "--fork", "--mount-proc", "--kill-child"]
_INIT = ["sh", "-c", '"$@"; exit $?', "sh"]  # the shell reaps orphans, as process 1 must
_ENV = {
    "HOME": str(HOME),
    "RAY_TMPDIR": "/run",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_FAKE_CLUSTER": "1",
    "RAY_enable_autoscaler_v2": "0",
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    "RAY_enable_worker_prestart": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    # A dead node refuses these checks at once, and a slow one has long to answer.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": str(LIMIT_S * 1000),
    "RAY_agent_register_timeout_ms": str(LIMIT_S * 1000),
    "RAY_raylet_start_wait_time_s": str(LIMIT_S),
    "RAY_worker_register_timeout_seconds": str(LIMIT_S),
    "AUTOSCALER_HEARTBEAT_TIMEOUT_S": "60",  # after which it replaces a node that failed to start
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": str(LIMIT_S),
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": str(LIMIT_S),
}
# Without a file of this name, Ray asks the clouds' metadata addresses where it runs.
_CONFIG = HOME / "ray_bootstrap_config.yaml"
_PATIENT_MINUTES = 60  # a node counts as idle while it starts, and a slow one would be removed unused
_ONE_GPU = {"CPU": 1, "GPU": 1, "object_store_memory": _OBJECT_STORE_BYTES}
_AUTOSCALER = {
    "cluster_name": "test",
    "max_workers": 2,
    "provider": {
        "type": "fake_multinode",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
        "gpu": {"resources": _ONE_GPU, "node_config": {}, "min_workers": 0, "max_workers": 2},
    },
    **{name: {} for name in ("auth", "file_mounts")},
    **{name: [] for name in ("worker_setup_commands", "worker_start_ray_commands", "cluster_synced_files")},
}


def run_isolated(cases, *options, **env):
    """Runs a file of tests in new namespaces, whose end is also the end of every process of Ray's."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    command = ["unshare", *as_root, "--net", "--uts", "--mount", *_NEW_PIDS, *_INIT, sys.executable]
    command += [
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        "-x",
        "--tb=short",
        "--disable-warnings",
        "--durations=0",
        cases,
        *options,
    ]
    path = f"{THIS_BIN}:{os.environ['PATH']}:/usr/sbin:/sbin"
    env = _with_quick_agents(environment(**_ENV, PATH=path, **env))
    return subprocess.run(command, cwd=ROOT, env=env).returncode


def _with_quick_agents(env):
    folders = [str(ROOT / "tests" / "ray" / "agents"), env.get("PYTHONPATH")]
    return {**env, "PYTHONPATH": ":".join(filter(None, folders))}


def _sh(*lines):
    subprocess.run(["sh", "-ec", "\n".join(lines)], check=True)


def _configure(idle_minutes):
    """The autoscaler reads it again in each round."""
    (new := HOME / "new").write_text(json.dumps({**_AUTOSCALER, "idle_timeout_minutes": idle_minutes}))
    new.replace(_CONFIG)


class Cluster:
    """The autoscaler may add two nodes of one GPU each. They share the head's address."""

    def __init__(self):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "start these cases with run_isolated"
        _sh(
            f"mount -t tmpfs none /run; mkdir {HOME}",
            f"printf '127.0.0.1 localhost\\n{HEAD} head\\n' > /run/hosts",
            "mount --bind /run/hosts /etc/hosts",
            "ip link set lo up",
            f"ip link add lan type bridge; ip addr add {HEAD}/24 dev lan; ip link set lan up",
        )
        socket.sethostname("head")
        _configure(_PATIENT_MINUTES)
        flags = (
            f"--num-cpus=1 --num-gpus=0 --object-store-memory={_OBJECT_STORE_BYTES} --node-ip-address={HEAD}"
        )
        _sh(f"ray start --head --include-dashboard=false --autoscaling-config={_CONFIG} {flags}")
        ray.init("auto", log_to_driver=False)
        self._hosts = 1

    @contextmanager
    def host(self, gpus, bin=THIS_BIN, env=None):
        """A node with its own address and processes, which gives its name. Leaving cuts its power."""
        self._hosts += 1
        name, ip = f"host{self._hosts}", f"10.77.0.{self._hosts}"
        _sh(
            f"ip netns add {name}; echo {ip} {name} >> /run/hosts",
            f"ip link add {name} type veth peer name eth0 netns {name}; ip link set {name} master lan up",
            f"ip -n {name} addr add {ip}/24 dev eth0; ip -n {name} link set eth0 up",
            f"ip -n {name} link set lo up",
        )
        command = ["ip", "netns", "exec", name, "unshare", "--uts", *_NEW_PIDS]
        command += ["sh", "-c", f'hostname {name}; "$@"; exit $?', "sh", bin / "ray", "start", "--block"]
        command += [f"--address={HEAD}:6379", f"--node-ip-address={ip}", f"--num-gpus={gpus}", "--num-cpus=0"]
        command += [f"--object-store-memory={_OBJECT_STORE_BYTES}"]

        def alive():
            return any(node["Alive"] and node["NodeManagerAddress"] == ip for node in ray.nodes())

        def joined():
            assert node.poll() is None, "the node failed to start"
            return alive()

        with subprocess.Popen(command, env=_with_quick_agents({**os.environ, **(env or {})})) as node:
            try:
                wait_until(joined, LIMIT_S)
                yield name
            finally:
                node.kill()
        wait_until(lambda: not alive(), LIMIT_S)

    def wait_for_no_gpus(self):
        """Has the autoscaler remove each node once it has been idle for a second."""
        _configure(1 / 60)
        wait_until(lambda: not self.gpus(), LIMIT_S)
        _configure(_PATIENT_MINUTES)

    def gpus(self):
        return ray.cluster_resources().get("GPU", 0)

    def replicas(self):
        """Their processes and guardians, on any node."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                words = " ".join(process.cmdline())
                if any(mark in words for mark in ("--replica-id", "EngineCore", "DPMESH_FAMILY")):
                    found.append(process)
        return found

    def groups(self):
        """The placement groups that hold resources, or wait for them."""
        return [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]


@contextmanager
def ray_up(*words, env=None):
    """Enters once the addresses are printed, which may be before there is any GPU."""
    with running(THIS_BIN / "dpctl", "ray", "up", *words, env=env, kind=Up) as up:
        pattern = r"OpenAI API +(\S+)/v1\n +gRPC +(\S+)\n +Scheduler +(\S+)\n"
        up.url, up.grpc, up.scheduler = up.expect(pattern, LIMIT_S).groups()
        up.token = Path(up.expect(r"will find in (\S+)")[1]).read_text()
        yield up
