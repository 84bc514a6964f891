"""Desired state comes out the same in whatever order its copies are reported."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpmesh.scheduler._scaling.store import SpecStore
from dpmesh.v1.adapters_pb2 import AdapterSet
from dpmesh.v1.spec_pb2 import ModelSpec


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 9), st.integers(0, 9))))
def test_the_highest_version_of_each_kind_and_model_is_kept(offers):
    store = SpecStore()
    for model, version, serial in offers:
        is_news = version > store.get(ModelSpec, model).version
        assert store.offer(ModelSpec(name=model, version=version)) == is_news
        store.offer(AdapterSet(model=model, serial=serial))
    for model in "ab":
        _, versions, serials = zip((model, 0, 0), *(o for o in offers if o[0] == model), strict=True)
        assert store.get(ModelSpec, model) == ModelSpec(name=model, version=max(versions))
        assert store.get(AdapterSet, model) == AdapterSet(model=model, serial=max(serials))


@pytest.mark.parametrize(("time_ns", "version", "serial"), [(9_000_000, 9000, 9_000_000), (0, 6, 6)])
def test_a_draft_is_ahead_of_the_clock_and_of_what_is_held_in_the_units_on_the_wire(time_ns, version, serial):
    store = SpecStore()
    store.offer(ModelSpec(name="m", version=5))
    store.offer(AdapterSet(model="m", serial=5))
    assert store.draft(ModelSpec, "m", time_ns).version == version
    assert store.draft(AdapterSet, "m", time_ns).serial == serial
    assert store.get(ModelSpec, "m").version == 5


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 2), st.sampled_from(["", "failed"])), min_size=2))
def test_holders_of_rival_specs_come_to_hold_one(rivals):
    held = [ModelSpec(name="m", version=v, revision={"id": r}, rollout_error=e) for v, r, e in rivals]
    store = SpecStore()
    for _ in range(2):  # each reports its own, and takes the answer only if that has a higher version
        for spec in held:
            store.offer(spec)
        answer = store.get(ModelSpec, "m")
        held = [answer if answer.version > spec.version else spec for spec in held]
    assert all(spec == answer for spec in held)


def test_a_rollout_that_failed_on_one_side_of_a_partition_has_failed():
    failed, done = (
        ModelSpec(name="m", version=2, rollout_error="no"),
        ModelSpec(name="m", version=2, revision={"id": 1}),
    )
    for order in ([failed, done], [done, failed]):
        store = SpecStore()
        assert all(map(store.offer, order))
        assert store.get(ModelSpec, "m").rollout_error == "no"
