"""The supervisor of a private mesh: `dpctl up` without a shim, which reports to the process that owns it."""

import json
from argparse import Namespace
from collections.abc import Sequence

from dpmesh._cli.commands.up import supervise
from dpmesh._cli.progress import Progress, say
from dpmesh._lifecycle import FAILED, READY
from dpmesh._process.slot import Slot
from dpmesh.client._offline.private import EVENT_PREFIX


class Events(Progress):
    def tell(self, text: str) -> None:
        pass

    def replica_changed(self, slot: Slot, slots: Sequence[Slot]) -> None:
        super().replica_changed(slot, slots)
        states = [other.state for other in slots]
        event = {
            "scheduler": str(self.scheduler),
            "ready": READY in states,
            "settled": READY in states and set(states) <= {READY, FAILED},
            "troubled": bool(slot.exits_in_a_row),
        }
        say(EVENT_PREFIX + json.dumps(event))


async def private(args: Namespace) -> None:
    await supervise(args, Events(), with_shim=False)
