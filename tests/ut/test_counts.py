"""What a step asks of the device. The counts are exact, so a rise is a change to explain."""

import pytest
import torch

from benchmarks.counting import Work
from benchmarks.layer_counts import REQUESTS, count_layers
from benchmarks.steps import host_tensors
from tests.ut.ranks import Rank
from tests.ut.steps import Step, shuffled_table

GLM_HIDDEN, GLM_HEADS, TP = 6144, 64, 16


def test_the_counter_sees_each_kind_of_work():
    device, host = torch.arange(4), torch.arange(4)
    with Work([host]).counting() as work:
        device.add_(1)[1:].tolist()
        device.sum().item()
        (host + 1).tolist()
    assert (work.launches["add_"], work.allocations, len(work.syncs)) == (1, 1, 2)


def builders_work(make_config, requests, dcp_size, padding=0):
    rank = Rank(make_config(max_num_seqs=256, max_num_batched_tokens=2048), 32, dcp_size=dcp_size)
    common = rank.prepare(Step(requests, shuffled_table(len(requests), 32), padding))

    def build():
        return rank.attention.build(0, common), rank.indexer.build(0, common)

    build()
    with Work(host_tensors(common)).counting() as work:
        build()
    return work


@pytest.mark.parametrize("dcp_size", [4, 16])
@pytest.mark.parametrize(
    ("requests", "padding"),
    [([(1, 4096)], 0), ([(1, 16384)] * 256, 0), ([(1, 4096)] * 3 + [(0, 0)], 1)],
    ids=["one", "many", "padded"],
)
def test_decode_metadata_needs_no_allocation_or_sync(make_config, requests, padding, dcp_size):
    work = builders_work(make_config, requests, dcp_size, padding)
    assert 0 < work.launches.total() <= 16
    assert (work.allocations, work.syncs) == (0, [])


def test_prefill_metadata_needs_no_sync(make_config):
    work = builders_work(make_config, [(1, 4096), (2000, 8192)], dcp_size=4)
    assert work.launches and not work.syncs


@pytest.mark.parametrize(("dcp_size", "most_launches"), [(1, (69, 47)), (16, (106, 60))])
def test_a_decode_layer_on_the_ascend_path(dcp_size, most_launches):
    picks, reuses = count_layers(dcp_size).values()
    others = (dcp_size - 1) * REQUESTS * GLM_HEADS // TP
    dcp = [("gather", others * 576 * 2), ("exchange", others * (512 * 2 + 4))] * (dcp_size > 1)
    sums = [("sum", 2 * REQUESTS * GLM_HIDDEN * 2 * (TP - 1) // TP)] * 2
    for layer, most in zip((picks, reuses), most_launches, strict=True):
        assert layer.collectives == dcp + sums
        assert layer.work.launches["npu_sparse_flash_attention"] == 1
        assert layer.work.launches.total() <= most
        assert not layer.work.syncs
    # One cumulative sum packs the picks that a rank owns.
    assert picks.work.launches["cumsum"] == (dcp_size > 1)
    assert reuses.work.launches["cumsum"] == 0
