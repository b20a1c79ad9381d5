"""Offload's copies: how many there are, and what they wait for."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch
import torch_npu

from tests.dry_npu import card
from tests.ut.transfer.offload_ranks import BF16_MAIN, INT8_INDEXER, Rank


@pytest.fixture
def rank():
    """DeepSeek-V3.2's 244 planes with an int8 indexer."""
    return Rank([BF16_MAIN] * 61 + [INT8_INDEXER] * 61, blocks=18, chunks=8, device="npu")


def test_a_job_takes_one_launch_and_one_copy_for_each_format(rank):
    expected = rank.blocks()
    expected[9:17] = expected[[8, 1, 7, 2, 6, 3, 5, 4]]
    copy, copied = torch.Tensor.copy_, []

    def counted(target, source, non_blocking=False):
        if target.is_cpu != source.is_cpu:
            copied.append(((target if target.is_cpu else source).is_pinned(), non_blocking))
        return copy(target, source, non_blocking)

    with card.watching() as launches, patch.object(torch.Tensor, "copy_", counted):
        rank.store(1, [[8, 1, 7, 2, 6, 3, 5, 4]], list(range(8))[::-1])
        rank.offload.wait({1})
        rank.load(2, [list(range(9, 17))], list(range(8))[::-1])
        rank.offload.wait({2})

    kernels = Counter(call.kernel for call in launches.elements())
    assert kernels == {"IndexSelect": 2, "InplaceIndexCopy": 2}
    assert not card.faults(launches)
    assert copied == [(True, True)] * 4
    assert torch.equal(rank.blocks(), expected)


@pytest.mark.parametrize("direction", ["store", "load"])
def test_copies_follow_the_steps_in_flight_and_hold_up_no_later_one(rank, direction):
    start = getattr(rank, direction)
    rank.memory.zero_()
    with (
        patch.object(torch_npu.npu.Stream, "wait_stream", lambda *_: None),
        pytest.raises(RuntimeError, match="no event between"),
    ):
        start(1, [[1]], [0])
    start(2, [[1]], [0])
    rank.memory.zero_()
    assert rank.offload.get_finished() == []
    torch.npu.current_stream().synchronize()
    assert rank.offload.get_finished() == [], "the step's stream has waited for the copies"
    rank.offload.wait({2})
    assert [each.job_id for each in rank.offload.get_finished()] == [2]
