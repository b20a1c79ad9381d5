"""The workloads whose traffic is counted, for the tests and for the benchmark."""

from dataclasses import dataclass

from tests.kernels.cases import INDEXER, MAIN, make_arguments, paged_slots
from tests.kernels.host_library import VECTOR_CORES, host_kernel
from tests.kernels.protocol import Counts

# Per live token: each input value is read once and each cache byte written once.
INPUT_BYTES = {INDEXER: 128 * 2, MAIN: (512 + 64) * 2}
OUTPUT_BYTES = {INDEXER: 128 + 2, MAIN: 656}


@dataclass(frozen=True)
class Workload:
    name: str
    requests: tuple[range, ...]
    dcp_size: int = 1
    interleave: int = 1

    def __str__(self) -> str:
        return self.name


_PROMPT = (range(8192),)
PREFILL = Workload("8,192-token prefill", _PROMPT)
DCP_PREFILL = Workload("8,192-token prefill, DCP 2, interleave 1", _PROMPT, 2, 1)
PREFILLS = (
    PREFILL,
    Workload("8 unaligned chunks of 1,024", tuple(range(n, n + 1024) for n in range(5, 300, 37))),
    DCP_PREFILL,
    Workload("8,192-token prefill, DCP 8, interleave 128", _PROMPT, 8, 128),
)
DECODE = Workload("64-request decode", tuple(range(n, n + 1) for n in range(100, 548, 7)))
WORKLOADS = (*PREFILLS, DECODE)


@dataclass(frozen=True)
class Traffic:
    kernel: str
    live_tokens: int
    counts: Counts

    @property
    def least_bytes(self) -> int:
        return self.live_tokens * (INPUT_BYTES[self.kernel] + OUTPUT_BYTES[self.kernel])

    @property
    def byte_ratio(self) -> float:
        return self.counts.moved_bytes("slots") / self.least_bytes

    @property
    def copies_per_token(self) -> float:
        return sum(each.writes for each in self.counts.tensors) / self.live_tokens

    @property
    def busiest_core_tokens(self) -> int:
        return self.counts.busiest_core_output_bytes // OUTPUT_BYTES[self.kernel]


def count_traffic(kernel: str, workload: Workload, cores: int = VECTOR_CORES) -> Traffic:
    slots, num_slots = paged_slots(workload.requests, workload.dcp_size, workload.interleave)
    counts = host_kernel(kernel)(*make_arguments(kernel, slots, num_slots), cores=cores)
    return Traffic(kernel, int((slots >= 0).sum()), counts)
