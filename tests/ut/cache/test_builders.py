"""Rules that both metadata builders keep."""

from dataclasses import fields

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.ut import formulas
from tests.ut.ranks import Rank
from tests.ut.steps import Step, shuffled_table
from vllm_ascend_sfa.cache.padding import with_padding_requests

MIXED = Step([(1, 40), (9, 9), (21, 70)], shuffled_table(3, 5))


@pytest.fixture(scope="module", params=[1, 2], ids=["no PCP", "PCP"])
def config(make_config, request):
    return make_config(prefill_context_parallel_size=request.param)


def contents(metadata):
    names = (field.name for field in fields(metadata) if field.name not in ("owner", "source"))
    values = [getattr(metadata, name) for name in names]
    arrays = torch.Tensor | np.ndarray
    return [leaf.tolist() if isinstance(leaf, arrays) else leaf for leaf in tree_leaves(values)]


@pytest.mark.parametrize("dcp_size", [1, 2])
def test_input_is_unchanged_and_order_is_irrelevant(config, dcp_size):
    results = []
    for order in (("attention", "indexer"), ("indexer", "attention")):
        rank = Rank(config, 5, block_size=16, dcp_size=dcp_size)
        common = rank.prepare(MIXED)
        before = contents(common)
        built = {name: getattr(rank, name).build(0, common) for name in order}
        assert contents(common) == before
        results.append({name: contents(metadata) for name, metadata in built.items()})
    assert results[0] == results[1]


@pytest.mark.parametrize("dcp_size", [1, 2])
def test_what_a_graph_reads_keeps_its_address_between_decode_steps(config, dcp_size):
    rank = Rank(config, 5, block_size=16, dcp_size=dcp_size)

    def tensors(lengths):
        step = Step([(1, length) for length in lengths], shuffled_table(2, 5, seed=sum(lengths)))
        return [tensor for built in rank.build(step) for tensor in (built.slots, *built.batch)]

    captured = tensors([1, 1])
    rank.build(MIXED)
    for old, new in zip(captured, tensors([80, 33]), strict=True):
        assert (new.data_ptr(), new.shape, new.stride()) == (
            old.data_ptr(),
            old.shape,
            old.stride(),
        )


@pytest.mark.parametrize("dcp_rank", range(4))
def test_ids_stay_inside_the_cache_at_every_draft_step(make_config, dcp_rank):
    """DCP 4, MTP 3, eight blocks, and a request that fills the highest to its last row."""
    blocks = [2, 7]
    rank = Rank(make_config(), 2, block_size=16, dcp_size=4, dcp_rank=dcp_rank)
    for request in [(4, 126), (1, 127), (1, 128)]:
        step = Step([request], [blocks], prefilling=[False])
        common = rank.prepare(step)
        before = contents(common)
        indexer, attention = rank.indexer.build(0, common), rank.attention.build(0, common)
        assert contents(common) == before
        assert indexer.batch.block_table.tolist() == [[8, 9, 10, 11, 28, 29, 30, 31]]
        assert indexer.slots.tolist() == step.indexer_slots(16, 4)
        assert attention.batch.block_table.tolist() == [blocks]
        main = [formulas.main_slot(blocks, p, 16, 4, 1, dcp_rank) for _, p in step.tokens]
        assert attention.slots.tolist() == main
    assert indexer.slots.tolist() == [32 * 16 - 1]


@pytest.mark.parametrize("dcp_size", [1, 2])
@pytest.mark.parametrize(
    ("requests", "padding", "dummies"),
    [
        ([(1, 40), (0, 0), (0, 0)], 2, [1, 1]),
        ([(4, 40), (4, 9), (0, 0)], 4, [4]),
        ([(1, 40), (9, 9)], 3, [3]),
    ],
    ids=["a graph of decodes", "a graph with drafts", "an eager step"],
)
def test_padding_has_requests_with_keys_in_the_null_page(
    make_config, requests, padding, dummies, dcp_size
):
    step = Step(requests, shuffled_table(len(requests), 5), padding)
    real = [request for request in requests if request[0]]
    for built in Rank(make_config(), 5, block_size=16, dcp_size=dcp_size).build(step):
        assert built.slots[-padding:].tolist() == [-1] * padding
        plan = getattr(built, "prefill", None)
        if plan and plan.live_tokens == len(step.tokens):
            continue  # the padding's rows are then filled with zeros
        ends, lengths, table = built.batch
        assert np.diff(ends, prepend=0).tolist() == [queries for queries, _ in real] + dummies
        assert lengths.tolist() == [length for _, length in real] + dummies
        assert table[len(real) :].max() < dcp_size


def test_padding_longer_than_a_request_may_be_gets_several():
    batch, lengths = with_padding_requests(Step([(2, 5)], [[3, 1]]).batch, 2, 21, block_size=4)
    assert (batch.query_ends.tolist(), batch.key_lens.tolist()) == ([2, 10, 18, 21], [5, 8, 8, 3])
    assert (batch.block_table.tolist(), lengths.tolist()) == ([[3, 1]] + [[0, 0]] * 3, [8, 8, 3])
