"""The workloads whose traffic is counted. `python -m tests.kernels.traffic` prints the table."""

from collections.abc import Iterator
from typing import NamedTuple

from tests.kernels import prolog
from tests.kernels.cases import paged_slots
from tests.kernels.host_library import host_kernel
from tests.kernels.protocol import Counts

_PROMPT = [range(8192)]
PREFILL, DECODE = "prefill of 8,192", "decode of 64"
DCP_PREFILL = "the same, DCP 2, interleave 1"
# Each request's positions, the DCP size and the interleave.
SLOTS = {
    PREFILL: (_PROMPT, 1, 1),
    DCP_PREFILL: (_PROMPT, 2, 1),
    "the same, DCP 8, interleave 128": (_PROMPT, 8, 128),
    "8 unaligned chunks of 1,024": ([range(n, n + 1024) for n in range(5, 300, 37)], 1, 1),
    DECODE: ([range(n, n + 1) for n in range(100, 548, 7)], 1, 1),
}
_TABLES = 2 * 32 * 2  # a token's cosines and sines
# For a live token, the bytes that must be read and those that must be written.
WRITES = {
    ("store_latent", "int8"): (576 * 2 + _TABLES, 656),
    ("store_latent", "bf16"): (576 * 2 + _TABLES, 576 * 2),
    ("store_indexer_key", "int8"): (128 * 2 + _TABLES, 128 + 2),
    ("store_indexer_key", "bf16"): (128 * 2 + _TABLES, 128 * 2),
}
# The same, after the call's maker and its arguments. The widths are V3.2's under TP 16.
QUERIES = {
    ("prepare_indexer_query", "int8"): (
        prolog.indexer_query_call, {"heads": 64}, 64 * 129 * 2 + _TABLES, 64 * (128 + 2 + 2),
    ),
    ("rotate_query", "packed"): (
        prolog.query_call, {"heads": 8}, 8 * 576 * 2 + _TABLES, 8 * 576 * 2,
    ),
    ("rms_norm_quantised", "static, residual"): (
        prolog.norm_call, {"width": 7168, "static": True, "residual": True}, 7168 * 4, 7168 * 5,
    ),
    ("rms_norm_quantised", "query with scales"): (
        prolog.norm_call, {"width": 1536}, 1536 * 2, 1536 * 3 + 4,
    ),
}  # fmt: skip


class Traffic(NamedTuple):
    counts: Counts
    live_tokens: int
    least_read: int
    least_written: int

    def ratio(self, *left_out: str) -> float:
        least = self.live_tokens * (self.least_read + self.least_written)
        return self.counts.moved_bytes(*left_out) / least

    @property
    def copies_per_token(self) -> float:
        return sum(each.writes for each in self.counts.tensors) / self.live_tokens

    @property
    def busiest_core_tokens(self) -> float:
        return self.counts.busiest_core_output_bytes / self.least_written


def count_write(kernel: str, cache: str, workload: str) -> Traffic:
    slots, capacity = paged_slots(*SLOTS[workload])
    # The runner's slots of the main cache are int64, and the indexer's int32.
    if kernel == "store_latent":
        call = prolog.latent_call(slots, capacity, int8=cache == "int8")
    else:
        call = prolog.key_call(slots.int(), capacity, int8=cache == "int8")
    return Traffic(host_kernel(kernel)(*call), int((slots >= 0).sum()), *WRITES[kernel, cache])


def count_query(kernel: str, form: str, tokens: int) -> Traffic:
    make_call, widths, *least = QUERIES[kernel, form]
    return Traffic(host_kernel(kernel)(*make_call(tokens, **widths)), tokens, *least)


def _rows() -> Iterator[tuple[str, str, str, Traffic]]:
    for kernel, cache in WRITES:
        for workload in SLOTS if cache == "int8" else (PREFILL, DECODE):
            yield kernel, cache, workload, count_write(kernel, cache, workload)
    for kernel, form in QUERIES:
        for workload, tokens in (("prefill of 1,024", 1024), (DECODE, 64)):
            yield kernel, form, workload, count_query(kernel, form, tokens)


if __name__ == "__main__":
    for kernel, form, workload, traffic in _rows():
        print(
            f"| `{kernel}`, {form} | {workload} | {traffic.ratio('slots'):.2f} "
            f"| {traffic.ratio():.2f} | {traffic.copies_per_token:.2f} "
            f"| {traffic.counts.writing_cores} | {traffic.busiest_core_tokens:.0f} |"
        )
