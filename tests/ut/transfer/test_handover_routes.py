"""The rows that a decode rank reads, against a position-by-position model of the two caches."""

import random
from itertools import pairwise

import numpy as np
import pytest

from vllm_ascend_sfa.cache.layouts import ReplicatedLayout, ShardedLayout
from vllm_ascend_sfa.transfer.pair.messages import HandoverError, PlaneAddress, RankMemory
from vllm_ascend_sfa.transfer.pair.routes import Route
from vllm_ascend_sfa.transfer.pair.runs import Placement, Side, plan_runs


def place(layout, blocks, position):
    """(shard, row), as docs/architecture.md draws them."""
    span = layout.block_size * layout.dcp_size
    block, offset = blocks[position // span], position % span
    if isinstance(layout, ReplicatedLayout):
        return 0, block * span + offset

    def owner(each):
        return each // layout.interleave % layout.dcp_size

    earlier = sum(owner(each) == owner(offset) for each in range(offset))
    return owner(offset), block * layout.block_size + earlier


def random_side(generator, sharded, positions):
    block_size, dcp = generator.choice([4, 6, 8, 16]), generator.randint(1, 4)
    interleave = generator.choice([size for size in range(1, 17) if block_size % size == 0])
    layout = ShardedLayout(block_size, dcp, interleave)
    count = positions // (block_size * dcp) + 1
    blocks = generator.sample(range(1, 2 * count + 1), count)
    if generator.random() < 0.5:
        blocks.sort()
    return layout if sharded else layout.gathered, blocks


@pytest.mark.parametrize("seed", range(4))
def test_runs_cover_exactly_the_rows_of_a_shard_and_cannot_be_merged(seed):
    generator = random.Random(seed)
    for _ in range(150):
        end, sharded = generator.randint(0, 150), generator.random() < 0.7
        span = range(generator.randint(0, end), end)
        source, target = (random_side(generator, sharded, end) for _ in range(2))
        freed = generator.choice([0, 0, 2])
        target[1][:freed] = [0] * len(target[1][:freed])
        sides = [Side(Placement.of(layout), blocks) for layout, blocks in (source, target)]
        shard = generator.randrange(sides[1].placement.shards)

        expected = []
        for position in span:
            owner, row = place(*target, position)
            if owner == shard and row >= target[0].rows_per_page:
                expected.append((*place(*source, position), row))
        planned = []
        for origin, runs in plan_runs(*sides, shard, span).items():
            runs = list(zip(*runs, strict=True))
            planned += [(origin, a + row, b + row) for a, b, rows in runs for row in range(rows)]
            assert all((a + n, b + n) != following[:2] for (a, b, n), following in pairwise(runs))
        assert sorted(planned) == sorted(expected)


def test_a_row_that_the_source_has_freed_is_an_error():
    placement = Placement(4, 1, 4)
    source = Side(placement, [0, 5])
    assert plan_runs(source, Side(placement, [0, 2]), 0, range(7))
    with pytest.raises(LookupError, match="position 0"):
        plan_runs(source, Side(placement, [1, 2]), 0, range(7))


def planes(names, shards=1, shard=0, interleave=128, row_bytes=1024):
    placement = Placement(128, shards, interleave)
    return {
        name: PlaneAddress(0, placement, shard, (1 + ord(name)) << 32, row_bytes) for name in names
    }


def read(own, ranks, positions, reader=0, stride=2):
    blocks = [list(range(1, 1 + stride * (positions // 128 + 1), stride))]
    return list(Route(own, ranks, reader).batches(blocks, blocks, range(positions)))


@pytest.mark.parametrize(("interleave", "descriptors"), [(128, 256), (1, 32768)])
def test_a_long_prompt_moves_once_in_batches_that_mooncake_takes(interleave, descriptors):
    ranks = [RankMemory(str(each), planes("ab", 8, each, interleave)) for each in range(8)]
    batches = read(planes("ab"), ranks, 32768)
    targets = np.concatenate([batch.targets for batch in batches])
    assert len(set(targets)) == len(targets) == 2 * descriptors
    assert sum(sum(batch.sizes) for batch in batches) == 2 * 32768 * 1024
    assert max(len(batch.sizes) for batch in batches) <= 1024


def test_adjacent_blocks_are_one_descriptor_and_batches_are_limited_in_bytes():
    own = planes("abcdefghijkl")
    batches = read(own, [RankMemory("p", own)], 32768, stride=1)
    assert [batch.sizes for batch in batches] == [[2**25] * 8, [2**25] * 4]


def test_decode_ranks_spread_over_the_copies_in_each_stage():
    ranks = [RankMemory(f"{stage}{tp}", planes(stage)) for stage in "ab" for tp in range(2)]
    sessions = [[each.session for each in read(planes("ab"), ranks, 9, rank)] for rank in range(2)]
    assert sessions == [["a0", "b0"], ["b1", "a1"]]


@pytest.mark.parametrize(
    ("theirs", "complaint"),
    [
        (planes("a"), "has no b"),
        (planes("ab", row_bytes=656), "another size"),
        (planes("ab", shards=2), "shard 1"),
        (planes("ab", interleave=0), "no valid layout"),
    ],
)
def test_a_prefill_that_lacks_rows_is_refused(theirs, complaint):
    with pytest.raises(HandoverError, match=complaint):
        Route(planes("ab"), [RankMemory("p", theirs)], 0)
