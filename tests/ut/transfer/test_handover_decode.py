"""Whatever becomes of a request in the decode's scheduler, its lease ends, and not too soon."""

from contextlib import closing

import pytest
from vllm import SamplingParams
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from tests.servers import wait_for
from vllm_ascend_sfa.transfer.pair.decode import Decode
from vllm_ascend_sfa.transfer.pair.leases import Leases
from vllm_ascend_sfa.transfer.pair.messages import Engine
from vllm_ascend_sfa.transfer.pair.server import LeaseServer
from vllm_ascend_sfa.transfer.pair.ticket import Ticket

BLOCKS = KVCacheBlocks(([KVCacheBlock(3)],))


@pytest.fixture(scope="module")
def served():
    leases = Leases(480)
    with closing(LeaseServer("127.0.0.1", 0, leases, Engine("", {}, []))) as server:
        yield leases, server.address


class Scene:
    """One lease that was granted for some samples, and a decode."""

    def __init__(self, served, family, samples=1, may_load=True):
        self.leases, self.decode = served[0], Decode(may_load)
        for _ in range(samples):
            self.lease = self.leases.grant(family, family, b"", [[1]])
        self._params = Ticket(*served[1], self.lease.name).params("prefill")

    def add(self, name, **options):
        sampling = SamplingParams(extra_args={"kv_transfer_params": self._params})
        request = Request(name, [5] * 10, sampling, None, **options)
        self.decode.add(request)
        return request

    def load(self, request):
        self.decode.start(request, BLOCKS, self.decode.positions_to_load(request, 0))

    def is_released(self, seconds=10):
        return wait_for(lambda: self.lease.readers <= 0, seconds)


def test_an_abort_while_waiting_ends_the_lease(served):
    scene = Scene(served, "waiting")
    scene.decode.finish(scene.add("r"))
    assert scene.is_released() and not scene.decode.take_loads()


def test_an_abort_during_the_read_ends_the_lease_after_it(served):
    scene = Scene(served, "reading")
    scene.load(request := scene.add("r"))
    scene.decode.finish(request)
    assert not scene.is_released(0.2)
    scene.decode.loaded({"r", "another connector's"})
    assert scene.is_released()


def test_a_request_is_loaded_only_once(served):
    scene = Scene(served, "once")
    scene.load(request := scene.add("r"))
    assert [load.span for load in scene.decode.take_loads()] == [range(9)]
    assert scene.decode.positions_to_load(request, 0) == 0


@pytest.mark.parametrize("granted", [1, 2], ids=["prefilled once", "prefilled for each"])
def test_a_lease_outlasts_the_slower_of_two_samples(served, granted):
    scene = Scene(served, f"samples{granted}", granted)
    first, second = scene.add("0_r"), scene.add("1_r")
    scene.load(first)
    scene.decode.loaded({"0_r"})
    assert not scene.is_released(0.2)
    scene.decode.finish(second)
    assert scene.is_released()


def test_a_rejected_request_ends_the_lease_of_all_its_samples(served):
    scene = Scene(served, "rejected", samples=3)
    scene.decode.finish(scene.add("r", abort_immediately=True))
    assert scene.is_released()


def test_an_engine_that_only_prefills_fails_the_load(served):
    scene = Scene(served, "role", may_load=False)
    scene.load(scene.add("r"))
    assert "kv_producer" in scene.decode.take_loads()[0].ticket
