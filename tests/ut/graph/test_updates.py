import pytest
import torch

from vllm_ascend_sfa.device.cpu import CpuGraph
from vllm_ascend_sfa.graph.full_graph import FullGraph
from vllm_ascend_sfa.graph.updates import (
    CapturedGraph,
    launch_updatable,
    launch_within_context,
    update_full_graph_params,
)


class Owner:
    def __init__(self, **host):
        self.host = host
        self.asked = 0

    def graph_updates(self):
        self.asked += 1
        return self.host


class GraphWithoutChains(CpuGraph):
    """Like an NPU's graph, it cannot update a chain of operations."""

    updates_chains = False


def store(out, value):
    out.fill_(value)


def store_bound(out, context_bounds):
    out.fill_(max(context_bounds))


def test_each_owner_is_asked_once_and_each_task_gets_its_own_owners_arguments():
    target, draft, out = Owner(value=1), Owner(value=2), torch.zeros(4)
    graph = CapturedGraph(CpuGraph({}), context_bucket=4096)
    with graph.capture():
        for index, owner in enumerate([target, draft, draft, target]):
            launch_updatable(owner, store, out[index], value=0)

    device_graph, updates = update_full_graph_params([graph])
    assert (target.asked, draft.asked) == (1, 1)
    device_graph.replay(updates)
    assert out.tolist() == [1, 2, 2, 1]


def test_a_launch_after_a_failed_capture_runs_eagerly():
    graph, out = CapturedGraph(CpuGraph({}), 4096), torch.zeros(1)
    with pytest.raises(KeyError), graph.capture():
        raise KeyError
    launch_updatable(Owner(value=1), store, out, value=7)
    assert (out.item(), graph.task_owners) == (7, [])


@pytest.mark.parametrize(
    ("graph_class", "buckets", "captures", "bounds"),
    [
        (CpuGraph, True, 1, [16384, 128, 1024, 1152, 4096, 4224]),
        (GraphWithoutChains, True, 3, [16384, 1024, 1024, 4096, 4096, 16384]),
        (GraphWithoutChains, False, 1, [16384] * 6),
    ],
)
def test_a_chain_gets_the_next_multiple_of_128_or_the_smallest_bucket_above_it(
    graph_class, buckets, captures, bounds
):
    owner, out, forwards = Owner(), torch.zeros(1), []

    def forward():
        forwards.append(launch_within_context(owner, store_bound, out, context_bounds=[1]))

    graph = FullGraph(lambda: graph_class({}), forward, max_context=16384, buckets=buckets)
    for context, bound in zip([16384, 5, 1024, 1025, 4096, 4097], bounds, strict=True):
        owner.host = {"context_bounds": [context]}
        graph.replay()
        assert out.item() == bound
    assert (len(forwards), graph.replays) == (captures, 6)


@pytest.mark.parametrize(
    ("graph_class", "context", "bound"), [(CpuGraph, 9990, 10000), (GraphWithoutChains, 2499, 2500)]
)
def test_a_bound_is_not_rounded_past_a_bucket(graph_class, context, bound):
    owner, out = Owner(context_bounds=[context]), torch.zeros(1)

    def forward():
        launch_within_context(owner, store_bound, out, context_bounds=[1])

    FullGraph(lambda: graph_class({}), forward, max_context=10000).replay()
    assert out.item() == bound


def test_the_longest_context_among_owners_chooses_the_bucket():
    owners, out = [Owner(context_bounds=[10]), Owner(context_bounds=[2000])], torch.zeros(2)

    def forward():
        for owner, place in zip(owners, out, strict=True):
            launch_within_context(owner, store_bound, place, context_bounds=[1])

    FullGraph(lambda: GraphWithoutChains({}), forward, max_context=16384).replay()
    assert out.tolist() == [4096, 4096]


def test_a_forward_without_a_context_bound_is_captured_once():
    forwards = []
    FullGraph(lambda: GraphWithoutChains({}), lambda: forwards.append(1), max_context=16384)
    assert forwards == [1]
