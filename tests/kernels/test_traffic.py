"""What the host model counts: bytes, copies, and how the work is spread."""

import pytest
import torch

from tests.kernels.cases import INDEXER, KERNELS, MAIN, make_arguments, paged_slots, plain_write
from tests.kernels.host_library import host_kernel
from tests.kernels.traffic import (
    DCP_DECODE,
    DCP_PREFILL,
    DECODE,
    DRAFT_DECODE,
    PREFILL,
    QUERIES,
    SLOTS,
    UNALIGNED_PREFILL,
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
    counts = host_kernel(kernel)(*plain_write(kernel, make_arguments(kernel, slots, 16)), cores=1)

    assert counts["slots"].read_bytes == 6 * 4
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


each_cache = pytest.mark.parametrize(("kernel", "cache"), WRITES)
each_slot_dtype = pytest.mark.parametrize("slot_dtype", [torch.int32, torch.int64], ids=str)


@each_cache
@pytest.mark.parametrize("workload", [PREFILL, UNALIGNED_PREFILL])
def test_a_prefill_uses_every_core_and_few_copies(kernel, cache, workload):
    traffic = count_write(kernel, cache, workload)
    planes = 1 if (kernel, cache) in ((MAIN, "int8"), (INDEXER, "bf16")) else 2
    run = 16 if kernel == MAIN else 32
    # An unaligned prefill's runs are also cut where its blocks of 128 end.
    assert traffic.copies_per_token <= planes * (1 / run + (workload != PREFILL) * 2 / 128)
    assert traffic.writing_cores == 48
    assert traffic.busiest_core_tokens <= 1.5 * 8192 / 48
    if (kernel, cache) == (INDEXER, "int8"):
        # Scales share blocks, so each core reads all the slots.
        moved = 8192 * (traffic.least_read + traffic.least_written) + 48 * traffic.read_once
        assert traffic.launches[0].moved_bytes() == moved
    else:
        assert 1 <= traffic.ratio <= 1.02
    if workload == PREFILL:
        assert not any(counts.serial_allocations for counts in traffic.launches)
        instructions = sum(counts.busiest_core_instructions for counts in traffic.launches)
        assert instructions <= 12 * traffic.busiest_core_tokens


@each_slot_dtype
@pytest.mark.parametrize("cache", ["int8", "bf16"])
@pytest.mark.parametrize("workload", [each for each in SLOTS if "interleave" in each])
def test_a_dcp_prefill_moves_little_more_than_the_least_and_is_spread(cache, workload, slot_dtype):
    traffic = count_write(MAIN, cache, workload, slot_dtype)
    assert 1 <= traffic.ratio <= 1.1
    assert traffic.busiest_core_tokens <= max(1.5 * traffic.live_tokens / 48, 32)
    # Both words of each slot in its six turns of 32 tokens.
    assert all(each.busiest_core_scalar_accesses <= 2 * 6 * 32 for each in traffic.launches)


@each_cache
@each_slot_dtype
@pytest.mark.parametrize("workload", [DECODE, DRAFT_DECODE])
def test_a_decode_takes_the_cores_that_a_tenth_more_bytes_pay_for(
    kernel, cache, workload, slot_dtype
):
    traffic = count_write(kernel, cache, workload, slot_dtype)
    assert 1 <= traffic.ratio <= 1.1
    assert traffic.writing_cores >= (8 if kernel == MAIN else 3)
    assert traffic.busiest_core_tokens <= min(
        traffic.live_tokens / (4 if kernel == MAIN else 2), 64
    )


@each_slot_dtype
def test_the_longest_step_of_one_launch_stays_within_a_tenth(slot_dtype):
    traffic = count_write(MAIN, "int8", "prefill of 1,024", slot_dtype)
    assert len(traffic.launches) == 1 and traffic.ratio <= 1.1 and traffic.writing_cores >= 22


@pytest.mark.parametrize("cache", ["int8", "bf16"])
def test_a_dcp_decode_reads_no_more_than_the_decode_of_all_its_tokens(cache):
    def excess(workload: str) -> int:
        traffic = count_write(MAIN, cache, workload)
        rows = traffic.live_tokens * (traffic.least_read + traffic.least_written)
        return traffic.launches[0].moved_bytes() - rows

    assert excess(DCP_DECODE) <= excess(DECODE) <= 14 * 1024


@each_kernel
def test_other_ranks_tokens_cost_a_scanning_core_no_copies_and_no_scalar_work(kernel):
    slots, capacity = paged_slots(*SLOTS[DCP_PREFILL])
    counts = host_kernel(kernel)(*plain_write(kernel, make_arguments(kernel, slots, capacity)))
    assert copies(counts)[0] <= 0.15 * 4096
    # A bit for each of 16,384 words, 64 at a time, and both words of each of its own slots.
    own = counts.busiest_core_output_bytes / WRITES[kernel, "int8"][1]
    assert counts.busiest_core_scalar_accesses <= 16384 // 64 + 2 * own


@pytest.mark.parametrize(("kernel", "form"), QUERIES)
def test_a_query_kernel_shares_its_tokens_evenly_and_reads_none_by_scalar(kernel, form):
    traffic = count_query(kernel, form, tokens=384)
    assert 1 <= traffic.ratio <= 1.1
    assert (traffic.writing_cores, traffic.busiest_core_tokens) == (48, 8)
    (counts,) = traffic.launches
    assert counts.serial_allocations == 0
    assert counts.busiest_core_scalar_accesses <= 2  # a step and a zero point
