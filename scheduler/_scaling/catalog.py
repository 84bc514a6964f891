"""Which LoRA adapters each model should have, and which replicas have them. It has no network or clock."""

from collections.abc import Iterator

from dpmesh.scheduler._fleet.datastore import MAX_REMEMBERED_MODELS, Datastore
from dpmesh.v1 import adapters_pb2 as pb


class Catalog:
    def __init__(self, datastore: Datastore) -> None:
        self._datastore = datastore
        self._sets: dict[str, pb.AdapterSet] = {}  # by model; kept when its replicas leave
        self.reports: dict[str, dict[str, pb.AdapterReport]] = {}  # by model, then replica id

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
        self._datastore.forget({a.name for a in before.adapters} - {a.name for a in offered.adapters})
        self._datastore.bases = {a.name: each.model for each in self._sets.values() for a in each.adapters}
        self._review(offered.model)
        return True

    def change(self, model: str, name: str, adapter: pb.Adapter | None, serial: int) -> None:
        """`serial` comes from a clock, so that it is above those of a set that has yet to be reported."""
        before = self.wanted(model)
        adapters = [other for other in before.adapters if other.name != name] + ([adapter] if adapter else [])
        self.take(pb.AdapterSet(model=model, serial=max(serial, before.serial + 1), adapters=adapters))

    def hear(self, report: pb.AdapterReport) -> bool:
        """Returns whether its set is news."""
        is_news = self.take(report.held)
        if report.replica_id:
            self.reports.setdefault(report.held.model, {})[report.replica_id] = report
            self._datastore.adapter_errors.pop(report.replica_id, None)
            for name, why in sorted(report.errors.items())[:1]:
                self._datastore.adapter_errors[report.replica_id] = f"it cannot load adapter {name!r}: {why}"
            self._review(report.held.model)
        return is_news

    def left(self, report: pb.AdapterReport) -> None:
        model = report.held.model
        if (reports := self.reports.get(model, {})).get(report.replica_id) is report:
            del reports[report.replica_id]
            self._datastore.adapter_errors.pop(report.replica_id, None)
            if not reports:
                del self.reports[model]
            self._review(model)

    def _review(self, model: str) -> None:
        """Tells the datastore which of the model's adapters every replica has failed to load."""
        wanted, failed = self.wanted(model), None
        for report in self.reports.get(model, {}).values():
            errors = set(report.errors) if report.held.serial == wanted.serial else set()
            if not (failed := errors if failed is None else failed & errors):
                break  # nearly always at the first
        datastore = self._datastore
        others = {name for name in datastore.unloadable if datastore.bases.get(name, model) != model}
        datastore.unloadable = others | (failed or set())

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
        for replica_id, endpoint in sorted(self._datastore.endpoints.items()):
            for other in endpoint.info.adapters:
                if name in (None, other) and other not in added:
                    from_flags.setdefault((endpoint.model, other), []).append(replica_id)
        for (model, other), serving in from_flags.items():
            yield pb.AdapterStatus(adapter=pb.Adapter(name=other), model=model, serving=serving)

    def _status(self, wanted: pb.AdapterSet, adapter: pb.Adapter) -> pb.AdapterStatus:
        status = pb.AdapterStatus(adapter=adapter, model=wanted.model)
        reports = self.reports.get(wanted.model, {})
        for replica_id, endpoint in sorted(self._datastore.endpoints_of(wanted.model).items()):
            report = reports.get(replica_id) or pb.AdapterReport()
            if adapter.version in report.serving and adapter.name in endpoint.info.adapters:
                status.serving.append(replica_id)
            elif report.held.serial == wanted.serial and adapter.name in report.errors:
                status.errors[replica_id] = report.errors[adapter.name]
            else:
                status.loading.append(replica_id)
        return status
