"""Count the AscendC kernels' global-memory traffic on the host model. Nothing here is a timing."""

import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

from tests.kernels.cases import KERNELS
from tests.kernels.traffic import WORKLOADS, count_traffic


def main() -> None:
    print("Counts from the host model (48 cores, bf16, int64 slots, blocks of 128), not timings.\n")
    print(
        "| Kernel | Workload | Live tokens | Bytes / least possible | Output copies per live token "
        "| Slot bytes read / least possible bytes | Cores writing | Busiest core's tokens |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for kernel in KERNELS:
        for workload in WORKLOADS:
            traffic = count_traffic(kernel, workload)
            print(
                f"| `{kernel}` | {workload} | {traffic.live_tokens:,} | {traffic.byte_ratio:.3f} "
                f"| {traffic.copies_per_token:.3f} "
                f"| {traffic.counts['slots'].read_bytes / traffic.least_bytes:.2f} "
                f"| {traffic.counts.writing_cores} | {traffic.busiest_core_tokens} |"
            )


if __name__ == "__main__":
    main()
