"""The devices through which a replica moves KV."""

import socket
from types import SimpleNamespace

import psutil
import pytest

from dpmesh.replica._engines.vllm.kv.interfaces import transfer_devices


@pytest.mark.parametrize(
    ("host", "interface"),
    [("127.0.0.1", "lo"), ("127.0.0.9", "lo"), ("10.0.0.5", "eth0"), ("10.1.0.5", "eth1")],
)
def test_ucx_gets_the_hosts_one_interface_and_every_rdma_port(tmp_path, monkeypatch, host, interface):
    own = {"lo": "127.0.0.1", "eth0": "10.0.0.5", "eth1:2": "10.1.0.5"}
    listed = {
        name: [SimpleNamespace(family=socket.AF_INET, address=address, netmask="255.0.0.0")]
        for name, address in own.items()
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: listed)
    assert transfer_devices(host, tmp_path) == interface
    for port in ("mlx5_0/ports/1", "mlx5_1/ports/2"):
        (tmp_path / port).mkdir(parents=True)
    assert transfer_devices(host, tmp_path) == f"{interface},mlx5_0:1,mlx5_1:2"
    assert transfer_devices("10.0.0.6", tmp_path) is transfer_devices("::1", tmp_path) is None
