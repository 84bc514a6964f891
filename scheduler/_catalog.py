"""Which LoRA adapters each model should have, and which replicas have them. It has no network or clock."""

from collections.abc import Iterator

from dpmesh.scheduler._roster import MAX_REMEMBERED_MODELS, Roster
from dpmesh.v1 import adapters_pb2 as pb


class Catalog:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._sets: dict[str, pb.AdapterSet] = {}  # by model; kept when its replicas leave
        self.reports: dict[str, pb.AdapterReport] = {}  # by replica id

    def wanted(self, model: str) -> pb.AdapterSet:
        return self._sets.get(model) or pb.AdapterSet(model=model)

    def take(self, offered: pb.AdapterSet) -> bool:
        """Returns whether it is news."""
        before = self.wanted(offered.model)
        if offered.serial <= before.serial:
            return False
        self._sets.pop(offered.model, None)
        self._sets[offered.model] = offered
        if len(self._sets) > MAX_REMEMBERED_MODELS:
            del self._sets[next(iter(self._sets))]
        self._roster.forget({a.name for a in before.adapters} - {a.name for a in offered.adapters})
        return True

    def change(self, model: str, name: str, adapter: pb.Adapter | None, serial: int) -> None:
        """`serial` comes from a clock, so that it is above those of a set that has yet to be reported."""
        before = self.wanted(model)
        adapters = [other for other in before.adapters if other.name != name] + ([adapter] if adapter else [])
        self.take(pb.AdapterSet(model=model, serial=max(serial, before.serial + 1), adapters=adapters))

    def publish(self) -> None:
        """Tells the roster whose requests may wait for a replica to load them."""
        bases, unloadable = dict[str, str](), set[str]()
        for model, wanted in self._sets.items():
            bases |= {adapter.name: model for adapter in wanted.adapters}
            if reports := [report for report in self.reports.values() if report.held.model == model]:
                current = [set(r.errors) if r.held.serial == wanted.serial else set() for r in reports]
                unloadable |= set.intersection(*current)
        self._roster.bases, self._roster.unloadable = bases, unloadable

    def find(self, name: str) -> pb.AdapterStatus | None:
        return next(self._statuses(name), None)

    def statuses(self) -> list[pb.AdapterStatus]:
        return sorted(self._statuses(), key=lambda status: (status.model, status.adapter.name))

    def _statuses(self, name: str | None = None) -> Iterator[pb.AdapterStatus]:
        added = set()
        for wanted in self._sets.values():
            for adapter in wanted.adapters:
                if name in (None, adapter.name):
                    added.add(adapter.name)
                    yield self._status(wanted, adapter)
        from_flags: dict[tuple[str, str], list[str]] = {}
        for replica_id, member in sorted(self._roster.members.items()):
            for other in member.info.adapters:
                if name in (None, other) and other not in added:
                    from_flags.setdefault((member.info.models[0], other), []).append(replica_id)
        for (model, other), serving in from_flags.items():
            yield pb.AdapterStatus(adapter=pb.Adapter(name=other), model=model, serving=serving)

    def _status(self, wanted: pb.AdapterSet, adapter: pb.Adapter) -> pb.AdapterStatus:
        status = pb.AdapterStatus(adapter=adapter, model=wanted.model)
        for replica_id, member in sorted(self._roster.pool(wanted.model).members.items()):
            report = self.reports.get(replica_id) or pb.AdapterReport()
            if adapter.version in report.serving and adapter.name in member.info.adapters:
                status.serving.append(replica_id)
            elif report.held.serial == wanted.serial and adapter.name in report.errors:
                status.errors[replica_id] = report.errors[adapter.name]
            else:
                status.loading.append(replica_id)
        return status
