"""A short form of `make soak`, and then Ctrl-C in the middle of a request."""

import os
import signal
from contextlib import closing

import pytest

from tests.e2e.engines import ON_CPU
from tests.servers import serve
from tests.soak.load import CLIENTS, ENGINE_ARGS, run_load
from tests.soak.workloads import RandomPrompts

pytestmark = pytest.mark.skipif(not ON_CPU, reason="only the CPU runs in fp32")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("soak")
    model = RandomPrompts.model.write(folder / "model")
    # With so few requests, only a smaller cache makes preemption likely.
    smaller = {"max_model_len": 1024, "num_gpu_blocks_override": 36}
    with serve(model, folder / "server.log", ENGINE_ARGS | smaller) as running:
        running.wait_until_ready()
        yield running


def test_answers_under_load_are_those_given_alone(server):
    cases = RandomPrompts().cases(server, per_prefix=2)
    # These fill the cache with a block each, and need a second one while they decode.
    crowd = cases[:2] * (CLIENTS // 2)
    for _ in range(3):  # whether a request is preempted depends on when the others arrive
        result = run_load(server, cases, 96, once=crowd)
        if result.problems() != ["no request was preempted"]:
            break
    assert result.problems() == [], result
    assert "Traceback" not in server.log


def test_ctrl_c_ends_every_process(server):
    with closing(server.stream([7] * 200, 800)) as stream:
        next(stream)
        os.killpg(server.leader.pid, signal.SIGINT)  # a terminal signals the whole group
        server.assert_ends()
    assert "shutdown triggered" in server.log
