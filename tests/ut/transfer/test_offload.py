"""Every byte of a block comes back, and no other block changes."""

import random

import pytest
import torch

from tests.ut.settings.refusal import refused
from tests.ut.transfer.offload_ranks import BF16_MAIN, INT8_INDEXER, INT8_MAIN, Rank
from vllm_ascend_sfa.settings.offload import check_room
from vllm_ascend_sfa.transfer.offload import copies, rank, strips

LAYERS = [BF16_MAIN] * 3 + [INT8_MAIN] + [INT8_INDEXER] * 4


@pytest.mark.parametrize("seed", range(20))
def test_blocks_come_back_into_other_blocks(seed, monkeypatch):
    """With limits so small that strips, batches and slabs all end inside a job."""
    draw = random.Random(seed)
    monkeypatch.setattr(rank, "BUFFER_BYTES", draw.choice([4096, 40_000, 200_000, 2**20]))
    monkeypatch.setattr(copies, "_SLAB_BYTES", draw.choice([1, 120_000, 2**20]))
    monkeypatch.setattr(strips, "_LONGEST_STRIP_BYTES", draw.choice([100_000, 2**30]))
    one = Rank(draw.choice([LAYERS, draw.sample(LAYERS, 5)]), blocks=13, chunks=9)
    count = draw.randint(1, 9)
    sources, targets, slots = (draw.sample(range(end), count) for end in (13, 13, 9))
    expected = torch.full_like(original := one.blocks(), 7)
    expected[targets] = original[sources]

    one.store(1, [sources], slots)
    one.memory.fill_(7)
    one.load(2, [targets], slots)

    assert torch.equal(one.blocks(), expected)
    sizes = {each.job_id: each.transfer_size for each in one.offload.get_finished()}
    assert sizes == dict.fromkeys((1, 2), original[sources].numel())
    assert one.offload.get_finished() == []


def test_a_load_may_start_inside_a_chunk_in_each_group():
    one = Rank(LAYERS, blocks=16, chunks=4, blocks_per_chunk=3)
    expected = one.blocks()
    one.store(1, [[1, 2, 3, 4, 5, 6], [], [7, 8, 9]], chunks=[2, 0, 3])
    one.load(2, [[10, 11, 12, 13], [], [14, 15]], chunks=[2, 0, 3], starts=[2, 0, 4])
    expected[10:] = expected[[3, 4, 5, 6, 8, 9]]
    assert torch.equal(one.blocks(), expected)


def test_layers_that_lie_over_each_other_move_once():
    one = Rank([BF16_MAIN], blocks=4, chunks=1)
    planes = [plane.pages for plane in one.planes]
    (strip,) = strips.strips_of([planes, planes], 2**20)
    assert strip.block_words * 4 == sum(BF16_MAIN)


def test_too_little_host_memory_is_refused():
    with refused("--kv-offloading-size", "takes 0.25 GiB", "Raise it"):
        check_room(0, 2**28)
