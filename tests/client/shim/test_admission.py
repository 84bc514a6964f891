"""The shim checks each request's headers, key and size, and takes none once it is stopping."""

import pytest
from opentelemetry import metrics

from dpmesh import MeshError
from dpmesh._net.gate import Gate
from dpmesh.client._shim.admission import ShimAdmission
from dpmesh.client._shim.counters import Counters
from dpmesh.client._shim.observer import Observer
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1.operations_pb2 import ApiKey
from dpmesh.v1.replica_pb2 import Start
from dpmesh.v1.scheduler_pb2 import PRIORITY_BATCH
from tests.client.calls.stage import staged
from tests.support.caller import COMPLETIONS
from tests.support.local import NO_TRACER


@pytest.fixture
async def stage():
    async with staged() as stage:
        yield stage


@pytest.fixture
def admission(stage):
    observer = Observer(None, NO_TRACER, metrics.NoOpMeter("tests"))
    return ShimAdmission(stage.router, Gate(), observer, Counters(), 1 << 20)


def refusal(admission, headers, key=None):
    with pytest.raises(MeshError) as failure, admission.admit(COMPLETIONS, headers, key):
        pass
    return failure.value.reason


@pytest.mark.parametrize("seconds", ["0", "-1", "1e9", "inf", "nan"])
def test_a_timeout_that_is_not_positive_or_is_endless_is_invalid(admission, seconds):
    assert refusal(admission, {"x-dpmesh-timeout": seconds}) == reasons.INVALID_REQUEST


def test_a_shim_that_is_draining_or_stopping_takes_no_new_request(admission):
    admission.counters.set_draining(True)
    assert refusal(admission, {}) == reasons.SHUTTING_DOWN
    admission.counters.set_draining(False)
    admission.stopping = True
    assert refusal(admission, {}) == reasons.SHUTTING_DOWN


def test_a_body_is_refused_with_the_piece_that_takes_it_over_the_limit(admission):
    with admission.admit(COMPLETIONS, {}, None) as admitted:
        admitted.hold(admission.max_request_bytes)
        with pytest.raises(MeshError) as failure:
            admitted.hold(1)
    assert failure.value.reason == reasons.TOO_LARGE


def test_a_key_at_its_limit_is_refused_until_one_of_its_requests_ends(admission):
    key = ApiKey(digest=b"digest", max_requests=1)
    for _ in range(2):
        with admission.admit(COMPLETIONS, {}, key):
            assert refusal(admission, {}, key) == reasons.TOO_MANY_REQUESTS


async def test_the_scheduler_is_told_the_keys_terms_whatever_the_headers_ask(admission, stage):
    key = ApiKey(digest=b"digest", tenant="bo", batch_only=True, max_requests=1)
    headers = {"x-dpmesh-priority": "interactive", "x-dpmesh-tenant": "ana", "x-dpmesh-timeout": "600"}
    with admission.admit(COMPLETIONS, headers, key) as admitted:
        async with admitted.call("m", Start()):
            (ask,) = stage.asks
    assert (ask.priority, ask.tenant, ask.timeout_s) == (PRIORITY_BATCH, "bo", 600)
