"""What the host model counts: bytes, copies, and how the work is spread."""

import pytest
import torch

from tests.kernels.cases import INDEXER, KERNELS, MAIN, make_arguments
from tests.kernels.host_library import host_kernel
from tests.kernels.traffic import DCP_PREFILL, DECODE, PREFILL, PREFILLS, count_traffic

pytestmark = pytest.mark.parametrize("kernel", KERNELS)


def copies(counts) -> tuple[int, int]:
    """Those that read, the slots aside, and those that write."""
    reads = sum(each.reads for each in counts.tensors) - counts["slots"].reads
    return reads, sum(each.writes for each in counts.tensors)


def test_the_counters_on_a_case_small_enough_to_count_by_hand(kernel):
    # Four live tokens in two runs of slots, and two runs of evenly spaced tokens.
    slots = torch.tensor([4, -1, 5, -1, 6, 9], dtype=torch.int32)
    counts = host_kernel(kernel)(*make_arguments(kernel, slots, 16), cores=3)

    assert counts["slots"].read_bytes == 3 * 6 * 4
    assert (counts.moved_bytes("slots"), counts.output_bytes, *copies(counts)) == {
        INDEXER: (4 * 386, 4 * 130, 2, 4),
        MAIN: (4 * 1808, 4 * 656, 4, 2),
    }[kernel]
    assert counts.writing_cores == 1


@pytest.mark.parametrize("workload", PREFILLS, ids=str)
@pytest.mark.parametrize("cores", [1, 48])
def test_a_prefill_moves_the_least_bytes_in_few_copies(kernel, workload, cores):
    traffic = count_traffic(kernel, workload, cores)
    assert 1 <= traffic.byte_ratio <= 1.05
    assert traffic.copies_per_token <= 0.1


def test_a_ragged_start_does_not_split_every_later_run(kernel):
    # Five stray tokens, then runs of 16 that no batch boundary may cut.
    starts = [32 * run for run in range(1, 21)]
    slots = torch.cat([torch.arange(5), *(torch.arange(start, start + 16) for start in starts)])
    counts = host_kernel(kernel)(*make_arguments(kernel, slots, 700), cores=1)
    assert copies(counts)[1] == 21 * {INDEXER: 2, MAIN: 1}[kernel]


def test_a_decode_moves_the_least_bytes(kernel):
    assert 1 <= count_traffic(kernel, DECODE).byte_ratio <= 1.05


def test_a_prefill_is_double_buffered_and_spread_over_all_cores(kernel):
    traffic = count_traffic(kernel, PREFILL, cores=48)
    assert traffic.counts.serial_allocations == 0
    assert traffic.counts.writing_cores == 48
    assert traffic.busiest_core_tokens <= 1.5 * 8192 / 48


def test_other_ranks_tokens_cost_no_copies_and_no_scalar_work(kernel):
    traffic = count_traffic(kernel, DCP_PREFILL, cores=48)
    assert copies(traffic.counts)[0] <= 0.2 * traffic.live_tokens
    # A bit for each of the 16,384 words, 64 at a time, and both words of each of its own slots.
    assert (
        traffic.counts.busiest_core_scalar_accesses
        <= 16384 // 64 + 64 + 2 * traffic.busiest_core_tokens
    )
