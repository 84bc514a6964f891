"""What the front end keeps of the core's news while no scheduler takes it."""

from unittest.mock import Mock

from dpmesh.replica._engines.holdings import GONE
from dpmesh.replica._engines.vllm.kv.cache import CoreCache
from dpmesh.replica._engines.vllm.kv.messages import KvNews


def test_a_long_outage_is_bounded_and_keeps_the_ends_of_reported_holdings():
    cache = CoreCache(Mock(), 0, is_extended=True, kv_address="")
    cache._hear(KvNews([(1, 0, 0), *((key, 16, 0) for key in range(2, 100_000)), (2, 0, 0)]))
    changes = cache.take_holdings()
    assert (changes[1], changes[2], len(changes)) == (GONE, GONE, 65_536)
