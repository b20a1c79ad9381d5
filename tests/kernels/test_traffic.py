"""What the host model counts: bytes, copies, and how the work is spread."""

import pytest
import torch

from tests.kernels.cases import INDEXER, KERNELS, MAIN, make_arguments, plain_write
from tests.kernels.host_library import host_kernel
from tests.kernels.traffic import (
    DCP_PREFILL,
    DECODE,
    PREFILL,
    QUERIES,
    SLOTS,
    WRITES,
    count_query,
    count_write,
)

each_kernel = pytest.mark.parametrize("kernel", KERNELS)


def copies(counts) -> tuple[int, int]:
    """Those that read, the slots aside, and those that write."""
    reads = sum(each.reads for each in counts.tensors) - counts["slots"].reads
    return reads, sum(each.writes for each in counts.tensors)


@each_kernel
def test_the_counters_on_a_case_small_enough_to_count_by_hand(kernel):
    # Four live tokens in two runs of slots, and two runs of evenly spaced tokens.
    slots = torch.tensor([4, -1, 5, -1, 6, 9], dtype=torch.int32)
    counts = host_kernel(kernel)(*plain_write(kernel, make_arguments(kernel, slots, 16)), cores=3)

    assert counts["slots"].read_bytes == 3 * 6 * 4
    assert (counts.moved_bytes("slots"), counts.output_bytes, *copies(counts)) == {
        INDEXER: (4 * 386, 4 * 130, 2, 4),
        MAIN: (4 * 1808, 4 * 656, 4, 2),
    }[kernel]
    assert counts.writing_cores == 1


@each_kernel
def test_a_ragged_start_does_not_split_every_later_run(kernel):
    # Five stray tokens, then runs of 16 that no batch boundary may cut.
    starts = [32 * run for run in range(1, 21)]
    slots = torch.cat([torch.arange(5), *(torch.arange(start, start + 16) for start in starts)])
    counts = host_kernel(kernel)(*plain_write(kernel, make_arguments(kernel, slots, 700)), cores=1)
    assert copies(counts)[1] == 21 * {INDEXER: 2, MAIN: 1}[kernel]


@pytest.mark.parametrize(("kernel", "cache"), WRITES)
@pytest.mark.parametrize("workload", [each for each in SLOTS if each != DECODE])
def test_a_prefill_moves_the_least_bytes_in_few_copies(kernel, cache, workload):
    traffic = count_write(kernel, cache, workload)
    # Each core that writes also reads the norm's 1,024 bytes of weights.
    weights = 1024 * traffic.counts.writing_cores
    least = traffic.live_tokens * (traffic.least_read + traffic.least_written)
    assert traffic.counts.moved_bytes("slots") == least + weights <= 1.1 * least
    planes = 1 if (kernel, cache) in ((MAIN, "int8"), (INDEXER, "bf16")) else 2
    assert traffic.copies_per_token <= planes * (0.065 if kernel == MAIN else 0.033)
    if workload == PREFILL:
        assert traffic.counts.serial_allocations == 0
        assert traffic.counts.writing_cores == 48
        assert traffic.busiest_core_tokens <= 1.5 * 8192 / 48
        assert traffic.counts.busiest_core_instructions <= 12 * traffic.busiest_core_tokens


@each_kernel
def test_a_decode_moves_the_least_bytes_but_for_weights_and_slots(kernel):
    weights = ["weight"] + ["bias"] * (kernel == INDEXER)
    assert count_write(kernel, "int8", DECODE).ratio("slots", *weights) == 1


@each_kernel
def test_other_ranks_tokens_cost_no_copies_and_no_scalar_work(kernel):
    traffic = count_write(kernel, "int8", DCP_PREFILL)
    assert copies(traffic.counts)[0] <= 0.3 * traffic.live_tokens
    # A bit for each of up to 16,384 words, 64 at a time, and both words of each of its own slots.
    most = 16384 // 64 + 2 * traffic.busiest_core_tokens
    assert traffic.counts.busiest_core_scalar_accesses <= most


@pytest.mark.parametrize(("kernel", "form"), QUERIES)
def test_a_query_kernel_shares_its_tokens_evenly_and_reads_none_by_scalar(kernel, form):
    traffic = count_query(kernel, form, tokens=384)
    assert 1 <= traffic.ratio() <= 1.1
    assert (traffic.counts.writing_cores, traffic.busiest_core_tokens) == (48, 8)
    assert traffic.counts.serial_allocations == 0
    assert traffic.counts.busiest_core_scalar_accesses <= 2  # a step and a zero point
