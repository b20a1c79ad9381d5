"""The start-up collectives, on real gloo groups whose ranks are threads."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _world
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.distributed.utils import init_gloo_process_group

from vllm_ascend_sfa.device.connections import (
    connect_collectives,
    connect_groups,
    connect_pipeline,
)

pytestmark = pytest.mark.usefixtures("one_rank")

CPU = torch.device("cpu")


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            self.names.append(operator._opname.strip("_"))
        return operator(*args, **(kwargs or {}))


@pytest.fixture
def collectives_by_rank(monkeypatch):
    store, timeout, size = dist.HashStore(), timedelta(seconds=20), 3

    def run(rank, connect, num_groups):
        groups = [
            init_gloo_process_group(dist.PrefixStore(str(index), store), rank, size, timeout)
            for index in range(num_groups)
        ]
        for group in groups:
            monkeypatch.setitem(_world.pg_group_ranks, group, {each: each for each in range(size)})
        with Collectives() as collectives:
            connect(*groups, CPU)
        return collectives.names

    with ThreadPoolExecutor(size) as ranks:
        yield lambda *args: list(ranks.map(lambda rank: run(rank, *args), range(size)))


def test_every_rank_joins_each_kind_of_collective(collectives_by_rank):
    expected = ["allreduce", "allgather_base", "alltoall_base", "broadcast"]
    assert collectives_by_rank(connect_collectives, 1) == [expected] * 3


def test_a_pipeline_links_its_neighbours_and_the_way_back(collectives_by_rank):
    assert collectives_by_rank(connect_pipeline, 2) == [
        ["send", "broadcast"],
        ["recv", "send", "broadcast"],
        ["recv", "broadcast"],
    ]


def test_a_group_of_one_takes_no_buffer():
    with Collectives() as collectives:
        connect_groups(CPU, None)
    assert collectives.names == []
