"""The vendor's dispatch and combine, and HCCL's uneven exchanges, between ranks of the dry NPU."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests.dispatching import HIDDEN, TOP_K, Step, check_eagerly_and_in_a_graph, on_ranks
from tests.dry_npu import card
from tests.vendor.rules import VendorRefusal
from vllm_ascend_sfa.device.npu.device import NpuDevice
from vllm_ascend_sfa.ops.dispatch import DISPATCH_AND_COMBINE, limits
from vllm_ascend_sfa.ops.peers import Peers
from vllm_ascend_sfa.ops.selection import Selector
from vllm_ascend_sfa.ops.shapes import OperatorShapes, Routing

NPU = torch.device("npu")
DISPATCH, COMBINE = "npu_moe_distribute_dispatch_v2", "npu_moe_distribute_combine_v2"


def shapes_of(ranks, local_experts, tokens):
    return replace(
        OperatorShapes.typical(),
        hidden_size=HIDDEN,
        routing=Routing(TOP_K, 1, 1, True),
        ep_size=ranks,
        local_experts=local_experts,
        dispatched_tokens=tokens,
    )


def connect(buffer_mb):
    ranks = list(range(dist.get_world_size()))
    return Peers(dist.group.WORLD, NpuDevice().new_communicator(ranks, buffer_mb))


def agree(shapes, peers):
    def pool(probe):
        by_rank = [None] * peers.size
        dist.all_gather_object(by_rank, probe(), group=host)
        return by_rank

    host, use = dist.new_group(backend="gloo"), (DISPATCH_AND_COMBINE.name, shapes)
    return Selector(NpuDevice().chip(), NPU).agree([use], None, pool, peers)[0]


def serve(shapes, buffer_mb, rank):
    peers, device = connect(buffer_mb), NpuDevice()
    candidate, reason = agree(shapes, peers)
    assert (candidate.source, reason) == ("ascend", "")
    tokens = [shapes.dispatched_tokens, 0, *[2] * (peers.size - 2)]
    with card.watching() as launches:
        for int8 in (False, True):
            step = Step(peers, shapes.local_experts, tokens, int8, NPU)
            check_eagerly_and_in_a_graph(candidate.run, step, device.new_graph())
    assert card.faults(launches, [device.chip()]) == []


@pytest.mark.parametrize(
    ("chip", "ranks", "local_experts", "tokens"),
    [("A3", 3, 4, 70), ("950", 3, 1, 70), ("A2", 16, 2, 3)],
)
def test_tokens_reach_their_experts_in_the_least_buffer_that_we_ask_for(
    chip, ranks, local_experts, tokens, monkeypatch, tmp_path
):
    shapes = shapes_of(ranks, local_experts, tokens)
    needed = limits.buffer_megabytes(shapes, chip, tokens)
    monkeypatch.setenv("HCCL_BUFFSIZE", "1" if chip == "A3" else str(needed))
    monkeypatch.setenv("DRY_NPU_CHIP", chip)
    monkeypatch.setenv("DRY_NPU_TRACE", str(tmp_path / "trace"))
    on_ranks(ranks, "hccl", partial(serve, shapes, needed))

    traces = "".join(each.read_text() for each in tmp_path.iterdir())
    for name, row in (("Dispatch", HIDDEN + 4), ("Combine", 2 * HIDDEN)):
        assert f"captured hccl Moe{name} sent={tokens * TOP_K * row} " in traces


def spoil_calls(rank):
    peers = connect(2)

    def ids(*rows):
        return torch.tensor(rows, dtype=torch.int32, device=NPU)

    def tokens(count, hidden=HIDDEN):
        x = torch.ones(count, hidden, dtype=torch.bfloat16, device=NPU)
        return {"x": x, "expert_ids": ids(*[[0, 5]] * count)}

    common = {"group_ep": peers.communicator, "ep_world_size": 2, "ep_rank_id": rank}
    common["moe_expert_num"] = 8
    dispatch = partial(getattr(torch.ops.npu, DISPATCH), **common, **tokens(2))
    mask = partial(torch.tensor, device=NPU)
    for message, changes in (
        ("must be distinct", {"expert_ids": ids([0, 5], [3, 3])}),
        ("out of range", {"expert_ids": ids([0, 5], [3, 8])}),
        ("out of range", {"expert_ids": ids([0, 5], [3, -1])}),
        ("H must be", tokens(2, 512)),
        ("BS must be", tokens(513)),
        ("too SMALL: 3 MB needed, 2 given", tokens(40)),
        ("global_bs must be", {"global_bs": 2}),
        ("ranks disagree", tokens(2 + rank)),
        ("must come first", {"x_active_mask": mask([False, True])}),
        ("same BS", {"x_active_mask": mask([True, False]), "global_bs": 6}),
        ("must name a communicator", {"group_ep": "another"}),
        ("ep_rank_id", {"ep_rank_id": 1 - rank}),
    ):
        with pytest.raises(VendorRefusal, match=message):
            dispatch(**changes)
    with pytest.raises(RuntimeError, match="is refused on A3; float32"):
        dispatch(x=tokens(2)["x"].float())

    assert dispatch(x_active_mask=mask([True, False]))[3].sum().item() == 2
    rows, _, sources, counts, ends, *_ = dispatch()
    assert counts.tolist() == [[4, 0, 0, 0], [0, 4, 0, 0]][rank]
    assert (rows.cpu()[:4] == 1).all() and len(rows) == 8 and rows.cpu()[4:].isnan().all()
    with pytest.raises(VendorRefusal, match="wait for ever"):
        weights = torch.ones(2, 2, device=NPU)
        getattr(torch.ops.npu, COMBINE)(rows, ids([5, 0], [5, 0]), sources, ends, weights, **common)

    dist.all_reduce(weights)
    in_use = peers.group._get_backend(NPU).get_hccl_comm_name(rank)
    with pytest.raises(VendorRefusal, match="no other operator"):
        dispatch(group_ep=in_use)


def test_the_stand_ins_refuse_what_a_card_would():
    on_ranks(2, "hccl", spoil_calls)


def exchange_unevenly(rank):
    """Rank s sends s * r rows to rank r, so rank 0 sends and receives none."""
    splits = [rank * other for other in range(3)]
    for dtype in (torch.int8, torch.int32, torch.bfloat16):
        sent = torch.tensor([[10 * rank + to] * 8 for to in range(3)], dtype=dtype)
        sent = sent.repeat_interleave(torch.tensor(splits), 0).to(NPU)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, splits, splits)
        expected = [[10 * by + rank] * 8 for by in range(3) for _ in range(splits[by])]
        assert received.tolist() == expected

    if rank:  # a batch need not involve every rank, and may list its receives first
        rows = torch.tensor([[0] * 8, [rank] * 8], dtype=torch.uint8).to(NPU)
        batch = [
            dist.P2POp(dist.irecv, rows[0], 3 - rank),
            dist.P2POp(dist.isend, rows[1], 3 - rank),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        assert rows.tolist() == [[3 - rank] * 8, [rank] * 8]


@pytest.mark.parametrize("chip", ["A3", "950"])
def test_uneven_all_to_alls_and_batches_of_sends(chip, monkeypatch, tmp_path):
    monkeypatch.setenv("DRY_NPU_CHIP", chip)
    monkeypatch.setenv("DRY_NPU_TRACE", str(tmp_path / "trace"))
    on_ranks(3, "hccl", exchange_unevenly)
    traces = "".join(each.read_text() for each in tmp_path.iterdir())
    assert "hccl AlltoAllV sent=48 received=48 ranks=3" in traces
    assert len(re.findall("hccl Send sent=8 ", traces)) == 2
