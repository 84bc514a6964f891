"""Parses HOST:PORT addresses, and keeps servers on loopback unless they are told otherwise."""

import ipaddress
import os
import re
import socket
from typing import NamedTuple, TypeAlias

from dpmesh._errors import StartError, UsageError
from dpmesh._limits import MAX_SCHEDULERS

DEFAULT_SCHEDULER = "127.0.0.1:7070"


class Address(NamedTuple):
    """A host, by name or IP address, and a port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+)):(\d{1,5})", text.strip(), re.ASCII)
        if not match or int(match[3]) > 65535:
            raise ValueError(f"{text!r} is not HOST:PORT, such as {DEFAULT_SCHEDULER} or [::1]:7070")
        return cls(match[1] or match[2], int(match[3]))

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    def on_this_host(self) -> "Address":
        """Where a local client reaches a server that listens here."""
        return self._replace(host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host))


class AddressList(tuple[Address, ...]):
    """The addresses of a scheduler and its standbys, the most preferred first."""

    def __str__(self) -> str:
        return ",".join(map(str, self))


Schedulers: TypeAlias = Address | AddressList


def parse_schedulers(text: str) -> Schedulers:
    """Reads HOST:PORT, or several with commas between."""
    found = AddressList(dict.fromkeys(map(Address.parse, text.split(","))))
    if len(found) > MAX_SCHEDULERS:
        raise ValueError(f"there are {len(found)} schedulers' addresses; the limit is {MAX_SCHEDULERS}")
    return found if len(found) > 1 else found[0]


def addresses_of(schedulers: Schedulers) -> tuple[Address, ...]:
    return (schedulers,) if isinstance(schedulers, Address) else schedulers


def default_scheduler() -> str:
    return os.environ.get("DPCTL_SCHEDULER") or DEFAULT_SCHEDULER


def _resolve(address: Address) -> tuple[socket.AddressFamily, str]:
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise StartError(f"cannot resolve {address.host!r}: {error}") from error
    family, *_, socket_address = min(found, key=lambda entry: entry[0])  # IPv4 first
    return family, str(socket_address[0])


def local_host_towards(peers: Schedulers) -> str:
    """The address of the interface through which this machine reaches its peers. Sends nothing.

    Of several, it skips those that do not resolve, and prefers one that is not on loopback.
    """
    hosts, errors = [], []
    for peer in addresses_of(peers):
        try:
            hosts.append(_host_towards(peer))
        except StartError as error:
            errors.append(error)
    if not hosts:
        raise errors[0]
    return min(hosts, key=lambda host: ipaddress.ip_address(host).is_loopback)


def _host_towards(peer: Address) -> str:
    family, ip = _resolve(peer)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((ip, peer.port))
        except OSError as error:
            raise StartError(f"no route to {peer}: {error.strerror}") from error
        return str(probe.getsockname()[0])


def own_host(wildcard: Address) -> str:
    """This machine's first address of the wildcard's kind that another machine could use, or loopback."""
    import psutil

    family, states = _resolve(wildcard)[0], psutil.net_if_stats()
    for name, entries in psutil.net_if_addrs().items():
        for ip in (ipaddress.ip_address(entry.address) for entry in entries if entry.family == family):
            if name in states and states[name].isup and not (ip.is_loopback or ip.is_link_local):
                return str(ip)
    return wildcard.on_this_host().host


def own_ip(address: Address) -> str | None:
    """The IP address of its host, if that is one on which this machine can listen."""
    try:
        family, ip = _resolve(address)
        with socket.socket(family) as probe:
            probe.bind((ip, 0))
    except (StartError, OSError):
        return None
    return None if ipaddress.ip_address(ip).is_unspecified else ip


def is_loopback(address: Address) -> bool:
    return ipaddress.ip_address(_resolve(address)[1]).is_loopback


def is_exposed(text: str) -> bool:
    """Whether this is an IP address and a port that other hosts might reach. It resolves no names."""
    try:
        return not ipaddress.ip_address(text.rpartition(":")[0].strip("[]")).is_loopback
    except ValueError:
        return False


def check_exposure(address: Address, *, has_token: bool, insecure: bool) -> None:
    if not (has_token or insecure or is_loopback(address)):
        raise UsageError(
            f"listening on {address.host} would let anyone who can reach it use and change the mesh; "
            "give it a token (--token-file or DPCTL_TOKEN), or pass --insecure"
        )


def listening_socket(address: Address, *, shared: bool = False) -> socket.socket:
    """The kernel spreads connections over the `shared` sockets that have one address."""
    family, ip = _resolve(address)
    try:
        return socket.create_server((ip, address.port), family=family, backlog=4096, reuse_port=shared)
    except OSError as error:
        raise StartError(f"cannot listen on {address}: {os.strerror(error.errno or 0)}") from error
