"""The faults. Each lasts for a while, and then undoes itself."""

import asyncio
import random
import signal
from collections.abc import Awaitable, Callable

from bench.chaos.hosts import Service, send

Fault = Callable[[Service, float, random.Random], Awaitable[None]]


async def kill_replica(host: Service, lasts_s: float, rng: random.Random) -> None:
    send(rng.choice(host.replicas()), signal.SIGKILL)


async def stop_replica(host: Service, lasts_s: float, rng: random.Random) -> None:
    await _stop(rng.choice(host.replicas()), lasts_s)


async def kill(service: Service, lasts_s: float, rng: random.Random) -> None:
    service.kill()
    await asyncio.sleep(lasts_s / 4)
    service.start()


async def stop(service: Service, lasts_s: float, rng: random.Random) -> None:
    await _stop(service.process.pid, lasts_s)


def partition(match: str) -> Fault:
    async def partition(service: Service, lasts_s: float, rng: random.Random) -> None:
        service.drop(match)
        await asyncio.sleep(lasts_s)
        service.heal()

    return partition


async def _stop(pid: int, lasts_s: float) -> None:
    send(pid, signal.SIGSTOP)
    await asyncio.sleep(lasts_s)
    send(pid, signal.SIGCONT)


ON_HOSTS: dict[str, Fault] = {
    "kill a replica": kill_replica,
    "stop a replica": stop_replica,
    "kill a supervisor": kill,
    "stop a supervisor": stop,
    "cut off a host": partition("iifname eth0"),
    "cut off a host, but for its heartbeats": partition("iifname eth0 tcp sport != { 7070, 7072 }"),
}
ON_SCHEDULERS: dict[str, Fault] = {
    "kill a scheduler": kill,
    "stop a scheduler": stop,
    "cut off a scheduler": partition("tcp dport $port"),
    "cut off a scheduler from the hosts": partition("iifname mesh tcp dport $port"),
    "cut off a scheduler from one host": partition("ip saddr 10.77.0.1 tcp dport $port"),
    "cut off a scheduler from the clients": partition("iifname lo tcp dport $port"),
}
