"""Finds the devices through which a replica should move KV. It does not import vLLM."""

import socket
from ipaddress import ip_address, ip_network
from pathlib import Path

import psutil

_RDMA_DEVICES = Path("/sys/class/infiniband")


def transfer_devices(host: str, rdma: Path = _RDMA_DEVICES) -> str | None:
    """UCX's names for the interface that has this IPv4 address, and for each RDMA port."""
    own, near = [], []
    for name, addresses in psutil.net_if_addrs().items():
        for each in (address for address in addresses if address.family == socket.AF_INET):
            network = ip_network(f"{each.address}/{each.netmask or 32}", strict=False)
            if each.address == host:
                own.append(name.partition(":")[0])  # without the label of a second address
            elif network.is_loopback and ip_address(host) in network:
                near.append(name)
    ports = sorted(f"{port.parents[1].name}:{port.name}" for port in rdma.glob("*/ports/*"))
    return ",".join([(own or near)[0], *ports]) if own or near else None
