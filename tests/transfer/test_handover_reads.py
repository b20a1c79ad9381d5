"""A decode rank's reads through Mooncake, from a prefill that is no more than memory and leases."""

import multiprocessing
import os
import signal
import threading
import time
from contextlib import closing

import numpy as np
import pytest

from tests.servers import wait_for
from vllm_ascend_sfa.transfer.pair.leases import Leases
from vllm_ascend_sfa.transfer.pair.link import Link
from vllm_ascend_sfa.transfer.pair.messages import Engine, HandoverError, PlaneAddress, RankMemory
from vllm_ascend_sfa.transfer.pair.metrics import Recorder
from vllm_ascend_sfa.transfer.pair.orders import Load
from vllm_ascend_sfa.transfer.pair.reader import Reader
from vllm_ascend_sfa.transfer.pair.routes import Batch
from vllm_ascend_sfa.transfer.pair.runs import Placement
from vllm_ascend_sfa.transfer.pair.server import LeaseServer
from vllm_ascend_sfa.transfer.pair.ticket import Ticket

IDENTITY = {"--dtype": "float32"}
PAGE = 128 * 64


class Memory:
    """One plane of four blocks."""

    def __init__(self, fill):
        self.blocks = np.full((4, PAGE), fill, np.uint8)
        self.address = self.blocks.ctypes.data
        self.link = Link("tcp", self.address, self.blocks.nbytes)
        self.planes = {"plane": PlaneAddress(0, Placement(128, 1, 128), 0, self.address, 64)}


def in_child(test):
    """Mooncake's threads would not survive the forks of later tests' engines."""

    def run():
        child = multiprocessing.get_context("fork").Process(target=test)
        child.start()
        child.join(90)
        child.kill()
        assert child.exitcode == 0

    return run


class Prefill(Memory):
    def __init__(self, fill, port=0, identity=IDENTITY):
        super().__init__(fill)
        self.leases = Leases(480)
        engine = Engine(str(fill), identity, [RankMemory(self.link.session, self.planes)])
        self.server = LeaseServer("127.0.0.1", port, self.leases, engine)

    def load(self, name="request"):
        ticket = Ticket(*self.server.address, self.leases.grant(name, name, b"p", [[1]]).name)
        return Load(name, ticket, b"p", ([2],), range(128))


class Decode(Memory):
    def __init__(self):
        super().__init__(0)
        self.recorder = Recorder()
        self.reader = Reader(self.link, self.planes, IDENTITY, 0, self.recorder)

    def results(self):
        results = {}
        assert wait_for(lambda: results.update(self.reader.results()) or results, 30)
        return results

    def read(self, load, before_reading=lambda: None):
        self.reader.start(load, before_reading)
        return self.results()[load.request]


@in_child
def test_a_lease_that_ends_during_the_read_fails_the_load():
    prefill, decode = Prefill(7), Decode()
    load = prefill.load()
    assert not decode.read(load, lambda: prefill.leases.release(load.ticket.remote_lease, None))
    assert decode.recorder.take().data == {"bytes": PAGE, "descriptors": 1, "failed_lease": 1}


@in_child
def test_a_prefill_that_restarts_on_its_port_is_looked_at_afresh():
    decode, first = Decode(), Prefill(7)
    port, stale = first.server.address[1], first.load("stale")
    with closing(first.server):
        assert decode.read(first.load())
    assert not decode.read(stale)
    second = Prefill(8, port)
    with closing(second.server):
        assert not decode.read(stale)
        assert decode.read(second.load())
    assert not decode.read(Prefill(9, port, {"--dtype": "bfloat16"}).load())
    assert [set(block) for block in decode.blocks] == [{0}, {0}, {8}, {0}]
    failures = {"failed_unreachable": 1, "failed_lease": 1, "failed_mismatch": 1}
    assert failures.items() <= decode.recorder.take().data.items()


@in_child
def test_a_load_that_waits_holds_up_no_other():
    prefill, decode, go_on = Prefill(7), Decode(), threading.Event()
    decode.reader.start(prefill.load("slow"), go_on.wait)
    assert decode.read(prefill.load("quick"))
    go_on.set()
    assert decode.results() == {"slow": True}


def offer_memory(pipe):
    memory = Memory(7)
    pipe.send((memory.link.session, memory.address))
    time.sleep(90)


@in_child
def test_nothing_arrives_after_a_read_has_failed():
    """The prefill hangs for longer than Mooncake waits, and then recovers."""
    os.environ["MC_TRANSFER_TIMEOUT"] = "5"  # the least that it takes
    ours, theirs = multiprocessing.Pipe()
    prefill = multiprocessing.get_context("fork").Process(target=offer_memory, args=(theirs,))
    prefill.start()
    try:
        (session, source), decode = ours.recv(), Memory(0)
        first, second, third = (
            Batch(session, [decode.address + block * PAGE], [source], [PAGE]) for block in range(3)
        )
        decode.link.read(first)
        os.kill(prefill.pid, signal.SIGSTOP)
        os.waitpid(prefill.pid, os.WUNTRACED)
        with pytest.raises(HandoverError, match="failed to read"):
            decode.link.read(second)
        os.kill(prefill.pid, signal.SIGCONT)
        decode.link.read(third)
        assert not wait_for(decode.blocks[1].any, 0.5)
        assert set(decode.blocks[0]) == set(decode.blocks[2]) == {7}
    finally:
        prefill.kill()
