"""Capture, update and replay of NPUGraphs, through the graph package."""

import gc
import weakref
from contextlib import suppress

import pytest
import torch
import torch_npu

from tests.dry_npu import card
from vllm_ascend_sfa.device.npu.device import NpuDevice
from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.graph.full_graph import FullGraph
from vllm_ascend_sfa.graph.updates import launch_updatable, launch_within_context


class Backend:
    def __init__(self, **updates):
        self.updates = updates

    def graph_updates(self):
        return self.updates


@pytest.fixture
def device():
    device = NpuDevice()
    device.activate(0)
    yield device
    device.synchronize()


def scale(x, out, *, factor):
    """One launch that takes a value from the host."""
    torch.mul(x, factor, out=out)


@pytest.fixture
def two_tasks(device):
    """A graph that adds up a task of each of two backends, the backends, and the running total."""
    target, draft = Backend(factor=1), Backend(factor=1)
    one, total = torch.ones(1, device="npu"), torch.zeros(1, device="npu")

    def forward():
        first, second = torch.empty_like(one), torch.empty_like(one)
        launch_updatable(target, scale, one, first, factor=0)
        launch_updatable(draft, scale, first, second, factor=0)
        total.mul_(100).add_(second)

    return FullGraph(device.new_graph, forward, 4096), target, draft, total


def test_each_replay_gets_its_own_arguments_while_the_host_runs_ahead(two_tasks):
    graph, target, draft, total = two_tasks
    for step in (1, 2, 3):
        target.updates, draft.updates = {"factor": step}, {"factor": step + 10}
        graph.replay()
    assert total.item() == 11_24_39


@pytest.mark.parametrize(
    ("owner", "method", "symptom"),
    [
        (torch_npu.npu.Stream, "wait_stream", "an earlier replay may still be running"),
        (torch_npu.npu.ExternalEvent, "record", "an external event that nobody has recorded"),
    ],
)
def test_the_dry_npu_catches_a_skipped_step(two_tasks, monkeypatch, owner, method, symptom):
    graph, *_ = two_tasks
    monkeypatch.setattr(owner, method, lambda self, stream: None)
    graph.replay()
    with pytest.raises(RuntimeError, match=symptom):
        graph.replay()


def test_the_dry_npu_catches_a_wait_that_follows_the_replay(device, two_tasks, monkeypatch):
    replay = torch_npu.npu.NPUGraph.replay

    def replay_then_wait(graph):
        replay(graph)
        device._graph_resources.update_stream.wait_stream(torch_npu.npu.current_stream())

    monkeypatch.setattr(torch_npu.npu.NPUGraph, "replay", replay_then_wait)
    with pytest.raises(RuntimeError, match="deadlock"):
        two_tasks[0].replay()


def test_an_update_cannot_change_the_kernel(device):
    graph, x = device.new_graph(), torch.ones(4, device="npu")
    with graph.capture():
        graph.add_task(lambda x, kernel: kernel(x), [x], {"kernel": torch.neg_})
    with pytest.raises(RuntimeError, match="the same kernels"):
        graph.replay([{"kernel": torch.exp_}])


def test_a_failed_update_does_not_hang_the_device(two_tasks):
    graph, target, _, total = two_tasks
    target.updates = {"misspelt": 1}
    with pytest.raises((TypeError, RuntimeError)) as failure:
        graph.replay()
    assert "misspelt" in f"{failure.value} {failure.value.__context__}"
    assert (total + 1).item() == 1


def test_too_few_updates_are_refused_before_anything_is_queued(device):
    graph, x = device.new_graph(), torch.ones(4, device="npu")
    with graph.capture():
        graph.add_task(scale, [x, x], {"factor": 2})
    with card.watching() as launches, pytest.raises(ValueError, match="1 tasks got 0 updates"):
        graph.replay([])
    assert not launches


def test_a_task_does_not_keep_its_tensors_alive(device):
    graph, temporary = device.new_graph(), torch.ones(4, device="npu")
    alive = weakref.ref(temporary)
    with graph.capture():
        graph.add_task(scale, [temporary, temporary], {"factor": 2})
    del temporary
    assert alive() is None


@pytest.mark.parametrize(
    ("context", "bucket"), [(1, 1024), (1024, 1024), (1025, 4096), (4097, 16384), (16384, 16384)]
)
def test_a_chain_replays_in_the_smallest_bucket_that_holds_the_context(device, context, bucket):
    indexer, attention = Backend(context_bounds=[context]), Backend(factor=7)
    keys, scored = torch.ones(16384, device="npu"), torch.zeros(1, device="npu")

    def score(keys, out, context_bounds):
        out.copy_(keys[: context_bounds[0]].sum(0, keepdim=True))

    def forward():
        launch_within_context(indexer, score, keys, scored, context_bounds=[1])
        launch_updatable(attention, scale, scored, scored, factor=0)

    FullGraph(device.new_graph, forward, 16384).replay()
    assert scored.item() == 7 * bucket


@pytest.mark.parametrize("first_fails", [False, True])
def test_graphs_share_a_pool_that_outlives_each(device, first_fails):
    addresses = []
    for fails in (first_fails, False, False):
        with suppress(ZeroDivisionError), device.new_graph().capture():
            addresses.append(torch.ones(1 << 20, device="npu").data_ptr())
            if fails:
                raise ZeroDivisionError
        gc.collect(0)
    assert len(set(addresses)) == 1


@pytest.mark.parametrize(
    ("in_launch", "at_end", "remedy"),
    [
        (None, "AclmdlRICaptureEnd, error code is 207008", "--cudagraph-capture-sizes"),
        ("Stream resources are insufficient.", "error 507903", "--cudagraph-capture-sizes"),
        ("207008: Alloc sq cq fail", None, "HDK 25.5.1"),
    ],
)
def test_exhausted_streams_are_explained(device, monkeypatch, in_launch, at_end, remedy):
    end, stream = torch_npu.npu.NPUGraph.capture_end, torch_npu.npu.current_stream()

    def end_and_fail(graph):
        end(graph)
        raise RuntimeError(at_end)

    if at_end:
        monkeypatch.setattr(torch_npu.npu.NPUGraph, "capture_end", end_and_fail)
    with pytest.raises(ConfigurationError, match=remedy), device.new_graph().capture():
        if in_launch:
            raise RuntimeError(in_launch)
    assert torch_npu.npu.current_stream() == stream


def test_other_capture_errors_pass_unchanged(device):
    with pytest.raises(RuntimeError, match="aclnnArange"), device.new_graph().capture():
        torch.arange(8, dtype=torch.uint8, device="npu")
