"""Capture, update and replay on the stand-in runtime, through the graph package."""

import weakref
from contextlib import suppress

import pytest
import torch

from tests.ut.device.npu_stand_in import RuleBroken
from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.graph.full_graph import FullGraph
from vllm_ascend_sfa.graph.updates import launch_updatable, launch_within_context

UPDATE = ["begin update", "end update", "record"]


class Backend:
    def __init__(self, **updates):
        self.updates = updates

    def graph_updates(self):
        return self.updates


@pytest.fixture
def seen():
    """What `attend` computed, in the order in which the device ran it."""
    return []


@pytest.fixture
def attend(npu, seen):
    """One launch that takes a host list, as the vendor's dense attention does."""

    def attend(keys, *, lengths):
        frozen = list(lengths)
        npu.launch(lambda: seen.append([int(keys[:length].sum()) for length in frozen]))

    return attend


@pytest.fixture
def two_tasks(device, attend):
    """A graph with a task for each of two backends, and the backends."""
    target, draft = Backend(lengths=[1]), Backend(lengths=[1])
    ones = torch.ones(100)
    tens = ones * 10

    def forward():
        launch_updatable(target, attend, ones, lengths=[0])
        launch_updatable(draft, attend, tens, lengths=[0])

    return FullGraph(device.new_graph, forward, 4096), target, draft


def test_calls_come_in_the_vendors_order(npu, two_tasks):
    assert npu.log == ["wait", "reset", "begin group", "end group"] * 2
    npu.log.clear()
    two_tasks[0].replay()
    assert npu.log == ["wait for stream", "replay", *UPDATE, *UPDATE]
    assert npu.current is npu.default


def test_each_replay_gets_its_own_lengths_while_the_host_runs_ahead(device, two_tasks, seen):
    graph, target, draft = two_tasks
    for step in (1, 2, 3):
        target.updates, draft.updates = {"lengths": [step, 50]}, {"lengths": [step + 4]}
        graph.replay()
    device.synchronize()
    assert seen == [[1, 50], [50], [2, 50], [60], [3, 50], [70]]


@pytest.mark.parametrize(
    ("skipped_call", "symptom"),
    [
        ("Stream.wait_stream", "before the previous replay ended"),
        ("ExternalEvent.record", "deadlock"),
        ("ExternalEvent.reset", "recorded twice"),
    ],
)
def test_the_stand_in_catches_a_skipped_step(npu, device, request, skipped_call, symptom):
    owner, method = skipped_call.split(".")
    setattr(getattr(npu.api, owner), method, lambda self, stream: None)
    graph, _, _ = request.getfixturevalue("two_tasks")
    graph.replay()
    graph.replay()
    with pytest.raises(RuleBroken, match=symptom):
        device.synchronize()


def test_the_stand_in_catches_a_wait_that_follows_the_replay(npu, device, two_tasks):
    replay, update_stream = npu.api.NPUGraph.replay, npu.streams[-1]

    def replay_then_wait(graph):
        replay(graph)
        update_stream.wait_stream(npu.default)

    npu.api.NPUGraph.replay = replay_then_wait
    two_tasks[0].replay()
    with pytest.raises(RuleBroken, match="deadlock"):
        device.synchronize()


def test_a_failed_update_does_not_hang_the_device(device, two_tasks, seen):
    graph, target, _ = two_tasks
    target.updates = {"misspelt": [1]}
    with pytest.raises(TypeError, match="misspelt"):
        graph.replay()
    device.synchronize()
    assert seen == [[0], [0]]


def test_too_few_updates_are_refused_before_anything_is_queued(npu, device, attend):
    graph, keys = device.new_graph(), torch.ones(4)
    with graph.capture():
        graph.add_task(attend, [keys], {"lengths": [1]})
    with pytest.raises(ValueError, match="1 tasks got 0 updates"):
        graph.replay([])
    assert not any(stream.queue for stream in npu.streams)


def test_a_task_does_not_keep_its_tensors_alive(device):
    graph, temporary = device.new_graph(), torch.ones(4)
    alive = weakref.ref(temporary)
    with graph.capture():
        graph.add_task(lambda _: torch.zeros(1), [temporary], {})
    del temporary
    assert alive() is None


def test_a_graph_without_tasks_rereads_its_inputs_and_only_replays(npu, device):
    x, out = torch.zeros(3), torch.zeros(3)
    graph = FullGraph(device.new_graph, lambda: out.copy_(x * 2), 1 << 17)
    x.fill_(4)
    graph.replay()
    device.synchronize()
    assert out.tolist() == [8, 8, 8]
    assert npu.log == ["replay"]


@pytest.mark.parametrize(
    ("context", "bucket"), [(1, 1024), (1024, 1024), (1025, 4096), (4097, 16384), (16384, 16384)]
)
def test_a_chain_replays_in_the_smallest_bucket_that_holds_the_context(
    npu, device, attend, seen, context, bucket
):
    indexer, attention = Backend(context_bounds=[context]), Backend(lengths=[7])
    keys, scored = torch.ones(16384), torch.zeros(())

    def score(keys, out, context_bounds):
        out.copy_(keys[: context_bounds[0]].sum())

    def forward():
        launch_within_context(indexer, score, keys, scored, context_bounds=[1])
        launch_updatable(attention, attend, keys, lengths=[0])

    graph = FullGraph(device.new_graph, forward, 16384)
    scored.zero_()
    graph.replay()
    device.synchronize()
    assert (scored.item(), seen) == (bucket, [[7]])
    assert npu.log.count("begin group") == 3


def test_graphs_share_one_side_stream_and_a_pool_that_outlives_each(npu, device):
    captures = []
    for _ in range(2):
        with device.new_graph().capture():
            captures.append((npu.capturing.pool_used, npu.current))
    pool, stream = captures[0]
    assert captures[1] == captures[0]
    assert pool is not None and stream is not npu.default


def test_the_pool_outlives_a_first_graph_whose_launch_failed(npu, device):
    with suppress(ZeroDivisionError), device.new_graph().capture():
        raise ZeroDivisionError
    (holders,) = npu.graphs_by_pool.values()
    assert len(holders) == 1


@pytest.mark.parametrize(
    ("in_launch", "at_end", "remedy"),
    [
        (None, "AclmdlRICaptureEnd, error code is 207008", "--cudagraph-capture-sizes"),
        ("Stream resources are insufficient.", "error 507903", "--cudagraph-capture-sizes"),
        ("207008: Alloc sq cq fail", None, "HDK 25.5.1"),
    ],
)
def test_exhausted_streams_are_explained(npu, device, in_launch, at_end, remedy):
    npu.error_at_capture_end = at_end
    with pytest.raises(ConfigurationError, match=remedy), device.new_graph().capture():
        if in_launch:
            raise RuntimeError(in_launch)
    assert npu.current is npu.default


def test_other_capture_errors_pass_unchanged(device):
    with pytest.raises(RuntimeError, match="aclop"), device.new_graph().capture():
        raise RuntimeError("Cannot run aclop operators during NPU graph capture")
