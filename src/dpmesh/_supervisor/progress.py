"""What `dpctl up` prints."""

import asyncio
import json
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from dpmesh._config.shim import ShimSettings
from dpmesh._errors import one_line, printable
from dpmesh._lifecycle import CRASH_LOOP, FAILED, PENDING, READY, RESTARTING, STARTING
from dpmesh._net.address import DEFAULT_SCHEDULER, Address, Schedulers
from dpmesh._net.credentials import Credentials
from dpmesh._process.slot import Slot
from dpmesh._supervisor.launcher import Launcher
from dpmesh._supervisor.reconciler import Reconciler, Unit

_LOADING_INTERVAL_S = 10.0
_LOG_LINE_CHARS = 110


class Progress:
    """The lines that a supervisor prints as its processes start, fail and stop."""

    def __init__(self) -> None:
        self.scheduler: Schedulers = Address.parse(DEFAULT_SCHEDULER)
        self.endpoints: tuple[Address, Address] | None = None  # the shim's, for HTTP and gRPC
        self.shim = ShimSettings()
        self.credentials = Credentials()
        self._models: list[str | None] = []
        self._placed: set[Unit] = set()
        self._serving = False

    def say(self, text: str, file: TextIO | None = None) -> None:
        with suppress(OSError):  # a closed terminal is no reason to stop serving
            print(printable(text), file=file, flush=True)

    def tell(self, text: str) -> None:
        """Says something that happens in every good start, which a private mesh keeps to itself."""
        self.say(text)

    def starting(self, launchers: Sequence[Launcher], logs: Path) -> None:
        self._models = [each.spec.name for each in launchers]
        counts = ", ".join(f"{each.replicas} replica(s) of {each.spec.name}" for each in launchers)
        self.tell(f"Starting {counts}. Logs are in {logs}")
        if any(each.spec.engine == "sim" for each in launchers):
            self.tell("The engine is sim: no model is loaded, and the answers are made up.")
        for each in launchers:
            if (low := each.scaling.min_replicas) < (high := each.scaling.max_replicas):
                self.tell(f"{each.spec.name} will have from {low} to {high} replica(s), as its load needs.")
            if gib := each.spec.kv_share_gib:
                self.tell(f"Each replica of {each.spec.name} keeps up to {gib:g} GiB of KV in host memory.")

    def unit_changed(self, model: Reconciler, unit: Unit, slots: Sequence[Slot]) -> None:
        slot, which = unit.slot, f" {model.name}" if len(self._models) > 1 else ""
        if unit not in model.units:
            self._placed.discard(unit)
            self.tell(f"{slot.name}: removed")
        elif unit.leaving.is_set():
            self.tell(f"{slot.name}: leaving once its requests finish")
        elif slot.state == PENDING:
            self._placed.discard(unit)
            self.say(f"{slot.name}: waiting for {slot.waiting_for}")
        elif unit not in self._placed:
            self._placed.add(unit)
            self.tell(f"{slot.name}: starting{which}" + (f" on {unit.job.label}" if unit.job.label else ""))
        else:
            self.process_changed(slot)
        self.replica_changed(slot, slots)

    async def show_loading(self, slots: Callable[[], Sequence[Slot]]) -> None:
        while True:
            await asyncio.sleep(_LOADING_INTERVAL_S)
            for slot in slots():
                if slot.state == STARTING:
                    latest = "".join(slot.log.tail()[-1:]).rpartition("] ")[2]
                    doing = "loading" if slot.log.path.exists() else "waiting for its turn on a shared GPU"
                    line = f"{slot.name}: {doing}, {_age(slot)}: {one_line(latest)[:_LOG_LINE_CHARS]}"
                    self.say(line.rstrip(": "))

    def process_changed(self, slot: Slot) -> None:
        if slot.state == READY:
            self.tell(f"{slot.name}: ready after {_age(slot)}")
        elif slot.state == RESTARTING:
            self.say(f"{slot.name}: will restart: {slot.cause}")
        elif slot.state == CRASH_LOOP:
            exits = f"has exited {slot.exits_in_a_row} times in a row"
            self.say(f"{slot.name}: {exits}. The first time: {slot.cause}")
        elif slot.state == FAILED:
            self.say(f"{slot.name}: failed. The end of {slot.log.path}:\n{slot.last_lines}", sys.stderr)

    def replica_changed(self, slot: Slot, slots: Sequence[Slot]) -> None:
        states = [other.state for other in slots]
        if not self._serving and READY in states and set(states) <= {READY, FAILED}:
            self._serving = True
            self.tell(f"\n{states.count(READY)} of {len(slots)} replica(s) ready. Ctrl-C stops them.")
            self.show_usage()

    def stopping(self) -> None:
        if self._serving:
            self.tell("Stopping once the open requests finish. Ctrl-C again stops at once.")

    def show_usage(self) -> None:
        """Shows the shim's addresses and how to call it, only once."""
        if not self.endpoints:
            return
        scheduler, (http, grpc), self.endpoints = self.scheduler, self.endpoints, None
        body = json.dumps({"model": self._models[0], "messages": [{"role": "user", "content": "Hello"}]})
        flag = "" if str(scheduler) == DEFAULT_SCHEDULER else f" --scheduler {shlex.quote(str(scheduler))}"
        uds = self.shim.uds
        scheme = "https" if self.shim.tls(self.credentials.tls) else "http"
        base = f"{scheme}://{'localhost' if uds else http}/v1"
        url = shlex.join([*(("--unix-socket", uds) if uds else ()), f"{base}/chat/completions"])
        key = ' -H "Authorization: Bearer $API_KEY"' if self.credentials.token else ""
        self.say(f"  OpenAI API  {base}\n  gRPC        {grpc}\n  Scheduler   {scheduler}")
        self.say(f"  Dashboard   {base.removesuffix('/v1')}/dashboard\n")
        self.say(f"  curl {url}{key} -H 'Content-Type: application/json' -d {shlex.quote(body)}")
        self.say(f"  dpctl status{flag}\n")


def _age(slot: Slot) -> str:
    return f"{time.monotonic() - slot.started_at:.0f} s"
