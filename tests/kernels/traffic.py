"""The workloads whose traffic is counted. `python -m tests.kernels.traffic` prints the table."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from tests.kernels import prolog
from tests.kernels.cases import MAIN, paged_slots
from tests.kernels.host_library import host_kernel
from tests.kernels.protocol import Counts
from vllm_ascend_sfa.ops.prolog.kernels import slot_parities


def _decode(requests: int, tokens: int = 1) -> list[range]:
    return [range(100 + 7 * n, 100 + 7 * n + tokens) for n in range(requests)]


_PROMPT = [range(8192)]
PREFILL, DECODE = "prefill of 8,192", "decode of 64"
UNALIGNED_PREFILL, DRAFT_DECODE = "8 unaligned prefills of 1,024", f"{DECODE} with 3 drafts"
DCP_PREFILL, DCP_DECODE = f"{PREFILL}, DCP 2, interleave 1", f"{DECODE}, DCP 8"
# Each request's positions, the DCP size and the interleave.
SLOTS = {
    PREFILL: (_PROMPT, 1, 1),
    DCP_PREFILL: (_PROMPT, 2, 1),
    f"{PREFILL}, DCP 8, interleave 1": (_PROMPT, 8, 1),
    f"{PREFILL}, DCP 8, interleave 128": (_PROMPT, 8, 128),
    UNALIGNED_PREFILL: ([range(n, n + 1024) for n in range(5, 300, 37)], 1, 1),
    "prefill of 1,024": ([range(1024)], 1, 1),
    DECODE: (_decode(64), 1, 1),
    DRAFT_DECODE: (_decode(64, 4), 1, 1),
    DCP_DECODE: (_decode(64), 8, 1),
}
NORM_BYTES = 1024  # 512 weights in 16 bits, or 128 weights and biases in fp32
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
    launches: list[Counts]
    live_tokens: int
    least_read: int  # for a live token
    least_written: int
    read_once: int  # the slots and the norm's weights

    @property
    def ratio(self) -> float:
        least = self.live_tokens * (self.least_read + self.least_written) + self.read_once
        return sum(counts.moved_bytes() for counts in self.launches) / least

    @property
    def copies_per_token(self) -> float:
        writes = (each.writes for counts in self.launches for each in counts.tensors)
        return sum(writes) / self.live_tokens

    @property
    def writing_cores(self) -> int:
        return min(counts.writing_cores for counts in self.launches)

    @property
    def busiest_core_tokens(self) -> float:
        return sum(each.busiest_core_output_bytes for each in self.launches) / self.least_written


def count_write(
    kernel: str, cache: str, workload: str, slot_dtype: torch.dtype | None = None
) -> Traffic:
    slots, capacity = paged_slots(*SLOTS[workload])
    # The runner's slots of the main cache are int64, and the indexer's int32.
    slots = slots.to(slot_dtype or (torch.int64 if kernel == MAIN else torch.int32))
    int8 = cache == "int8"
    if kernel == MAIN:
        call = prolog.latent_call(slots, capacity, int8=int8)
        calls = [[*call[:-1], parity] for parity in slot_parities(len(slots), int8)]
    else:
        calls = [prolog.key_call(slots, capacity, int8=int8)]
    launches = [host_kernel(kernel)(*call) for call in calls]
    live = int((slots >= 0).sum())
    return Traffic(launches, live, *WRITES[kernel, cache], slots.nbytes + NORM_BYTES)


def count_query(kernel: str, form: str, tokens: int) -> Traffic:
    make_call, widths, *least = QUERIES[kernel, form]
    weights = 2 * widths.get("width", 0)
    return Traffic([host_kernel(kernel)(*make_call(tokens, **widths))], tokens, *least, weights)


def _rows() -> Iterator[tuple[str, str, str, Traffic]]:
    for kernel, cache in WRITES:
        for workload in SLOTS:
            # The indexer's cache is replicated under DCP.
            if kernel == MAIN or "DCP" not in workload:
                yield kernel, cache, workload, count_write(kernel, cache, workload)
    for kernel, form in QUERIES:
        for workload, tokens in (("prefill of 1,024", 1024), (DECODE, 64)):
            yield kernel, form, workload, count_query(kernel, form, tokens)


if __name__ == "__main__":
    for kernel, form, workload, traffic in _rows():
        print(
            f"| `{kernel}`, {form} | {workload} | {traffic.ratio:.2f} "
            f"| {traffic.copies_per_token:.2f} "
            f"| {traffic.writing_cores} | {traffic.busiest_core_tokens:.0f} |"
        )
