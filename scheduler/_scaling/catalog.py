"""Knows which LoRA adapters each model should have, and which replicas have them."""

from collections.abc import Iterator

from dpmesh.scheduler._fleet.datastore import Datastore
from dpmesh.scheduler._scaling.store import SpecStore
from dpmesh.v1 import adapters_pb2 as pb


class Catalog:
    """Compares each model's desired adapters with what its replicas report."""

    def __init__(self, datastore: Datastore, store: SpecStore) -> None:
        self._datastore, self._store = datastore, store
        self.reports: dict[str, dict[str, pb.AdapterReport]] = {}  # by model, then replica id

    def desired(self, model: str) -> pb.AdapterSet:
        return self._store.get(pb.AdapterSet, model)

    def take(self, offered: pb.AdapterSet) -> bool:
        """Stores a set of adapters if it is newer than the one held, and returns whether it was."""
        before = self.desired(offered.model)
        if not self._store.offer(offered):
            return False
        kept = self.desired(offered.model).adapters
        self._datastore.forget({a.name for a in before.adapters} - {a.name for a in kept})
        self._datastore.bases = {a.name: s.model for s in self._store.all(pb.AdapterSet) for a in s.adapters}
        self._review(offered.model)
        return True

    def change(self, model: str, name: str, adapter: pb.Adapter | None, time_ns: int) -> None:
        """Adds or replaces an adapter, or with None removes it."""
        draft = self._store.draft(pb.AdapterSet, model, time_ns)
        adapters = [other for other in draft.adapters if other.name != name] + ([adapter] if adapter else [])
        self.take(pb.AdapterSet(model=model, serial=draft.serial, adapters=adapters))

    def hear(self, report: pb.AdapterReport) -> bool:
        """Takes in a report, and returns whether the set of adapters that it holds is news."""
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
        desired, failed = self.desired(model), None
        for report in self.reports.get(model, {}).values():
            errors = set(report.errors) if report.held.serial == desired.serial else set()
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
        for desired in self._store.all(pb.AdapterSet):
            for adapter in desired.adapters:
                if name in (None, adapter.name):
                    added.add(adapter.name)
                    yield self._status(desired, adapter)
        from_flags: dict[tuple[str, str], list[str]] = {}
        for replica_id, endpoint in sorted(self._datastore.endpoints.items()):
            for other in endpoint.info.adapters:
                if name in (None, other) and other not in added:
                    from_flags.setdefault((endpoint.model, other), []).append(replica_id)
        for (model, other), serving in from_flags.items():
            yield pb.AdapterStatus(adapter=pb.Adapter(name=other), model=model, serving=serving)

    def _status(self, desired: pb.AdapterSet, adapter: pb.Adapter) -> pb.AdapterStatus:
        status = pb.AdapterStatus(adapter=adapter, model=desired.model)
        reports = self.reports.get(desired.model, {})
        for replica_id, endpoint in sorted(self._datastore.endpoints_of(desired.model).items()):
            report = reports.get(replica_id) or pb.AdapterReport()
            if adapter.version in report.serving and adapter.name in endpoint.info.adapters:
                status.serving.append(replica_id)
            elif report.held.serial == desired.serial and adapter.name in report.errors:
                status.errors[replica_id] = report.errors[adapter.name]
            else:
                status.loading.append(replica_id)
        return status
