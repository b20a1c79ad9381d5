import pytest
import torch

from tests.ut.data.vectors import upstream_cases
from tests.ut.ranks import Rank, gathered_blocks, pcp_ranks
from tests.ut.steps import OPS, Step, poisoned_cache, randn, row_bytes, written_slots
from vllm_ascend_sfa.cache.formats import main_format
from vllm_ascend_sfa.ops.cache_write import write_main


@pytest.fixture(scope="module")
def config(make_config):
    return make_config()


@upstream_cases("builder")
def test_decodes_are_counted_as_upstream_does_and_only_prefills_are_gathered(
    config, inputs, outputs
):
    step = Step.recorded(inputs)
    rank = Rank(config, 2, 128, inputs["dcp_size"], 128, inputs["dcp_rank"])
    built, _ = rank.build(step)
    if outputs["kv_gather_block_ids"] is None:
        assert built.prefill is None
        return
    assert built.num_decode_tokens == outputs["num_decode_tokens"]
    # Upstream also moves the blocks of the decodes.
    of_decodes = {block for blocks in step.table[: built.num_decode_tokens] for block in blocks}
    gathered = [block for blocks in gathered_blocks(built) for block in blocks]
    assert sorted(gathered) == sorted(set(outputs["kv_gather_block_ids"]) - of_decodes)


def test_without_pcp_a_one_token_chunk_is_a_decode_as_in_a_graph(config):
    step = Step([(1, 300), (1, 65)], [[3, 1], [2, 4]], prefilling=[False, True])
    built, _ = Rank(config, 2, dcp_size=2).build(step)
    assert (built.num_decode_tokens, built.prefill) == (2, None)


@pytest.mark.parametrize("pcp_size", [1, 2])
@pytest.mark.parametrize(
    ("interleave", "slots_by_rank"),
    [
        (128, [{126: 382, 127: 383}, {128: 256, 129: 257, 130: 258}]),
        (1, [{126: 319, 128: 320, 130: 321}, {127: 319, 129: 320}]),
    ],
)
def test_one_rank_writes_each_position(make_config, pcp_size, interleave, slots_by_rank):
    """DCP 2, C8, positions 126 to 130 as decodes and as one step: no other byte changes."""
    config = make_config(prefill_context_parallel_size=pcp_size)
    rows = randn(131, 576, dtype=torch.bfloat16)
    unsharded = poisoned_cache(main_format(torch.int8), 3, 128)
    write_main(OPS, *rows.split(512, -1), torch.arange(131) + 128, unsharded)
    paths = [
        [Step([(1, length)], [[2]]) for length in range(127, 132)],
        [Step([(5, 131)], [[2]], prefilling=[False])],
        [Step([(4, 130)], [[2]], prefilling=[True]), Step([(1, 131)], [[2]], prefilling=[True])],
    ]
    for steps in paths:
        if pcp_size == 1:
            ranks = [Rank(config, 1, 128, 2, interleave, rank) for rank in range(2)]
        else:
            ranks = pcp_ranks(config, steps[0], 128, 2, interleave)
        caches = [poisoned_cache(main_format(torch.int8), 4, 128) for _ in ranks]
        for step in steps:
            slots = [rank.build(step)[0].slots for rank in ranks]
            senders = ranks if pcp_size > 1 and step.prefilling[0] else ranks[:1]
            new_rows = rows[[step.tokens[token][1] for rank in senders for token in rank.held]]
            for own_slots, cache in zip(slots, caches, strict=True):
                write_main(OPS, *new_rows.split(512, -1), own_slots, cache)

        for cache, slot_of in zip(caches, slots_by_rank, strict=True):
            assert written_slots(cache) == list(slot_of.values())
            expected = row_bytes(unsharded)[[128 + position for position in slot_of]]
            assert torch.equal(row_bytes(cache)[written_slots(cache)], expected)
