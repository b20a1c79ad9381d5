"""Hand-overs in vLLM's periodic log line and in /metrics, as `vllm:handover_*`."""

import threading
from typing import Any, Self, get_args

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from vllm_ascend_sfa.transfer.pair.messages import Cause

_COUNTERS = {
    "bytes": "Bytes that the ranks of this decode have read from prefills.",
    "descriptors": "Contiguous pieces in which those bytes were read.",
    "leases": "Prompts whose blocks this prefill has held for a decode.",
    "leases_expired": "Leases that no decode ended in time.",
}
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class HandoverStats(KVConnectorStats):
    """Changes since the last report. Numbers add up, and so does the list of `seconds`."""

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> Self:
        self.data = self.data | {
            name: self.data[name] + value if name in self.data else value
            for name, value in other.data.items()
        }
        return self

    def reduce(self) -> dict[str, int | float]:
        summary = dict(self.data)
        summary.pop("leases_held", None)
        if seconds := summary.pop("seconds", None):
            mean = round(1e3 * sum(seconds) / len(seconds), 1)
            summary |= {"reads": len(seconds), "mean_read_ms": mean}
        return summary


class Recorder:
    """Any thread may record, and the step's thread takes."""

    def __init__(self) -> None:
        self._lock, self._stats = threading.Lock(), HandoverStats()

    def add(self, **changes: int | list[float]) -> None:
        with self._lock:
            self._stats.aggregate(HandoverStats(changes))

    def read(self, seconds: float) -> None:
        self.add(seconds=[seconds])

    def failure(self, cause: Cause) -> None:
        self.add(**{f"failed_{cause}": 1})

    def take(self) -> HandoverStats | None:
        with self._lock:
            if self._stats.is_empty():
                return None
            stats, self._stats = self._stats, HandoverStats()
        return stats


class HandoverMetrics(KVConnectorPromMetrics):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)

        def declare(kind: Any, name: str, text: str, *labels: str, **options: Any) -> Any:
            labelnames = [*self._labelnames, *labels]
            name = f"vllm:handover_{name}"
            return kind(name=name, documentation=text, labelnames=labelnames, **options)

        counters = {name: declare(self._counter_cls, name, _COUNTERS[name]) for name in _COUNTERS}
        text = "Prompts whose blocks this prefill holds now."
        held = declare(self._gauge_cls, "leases_held", text, multiprocess_mode="sum")
        text = "Reads that failed, one for each rank and request."
        failures = declare(self._counter_cls, "failures", text, "cause")
        text = "The time of a successful read, one for each rank and request."
        seconds = declare(self._histogram_cls, "seconds", text, buckets=_SECONDS)

        self._by_engine: dict[int, dict[str, Any]] = {}
        for engine, labels in self.per_engine_labelvalues.items():
            plain = counters | {"leases_held": held, "seconds": seconds}
            self._by_engine[engine] = {name: each.labels(*labels) for name, each in plain.items()}
            for cause in get_args(Cause):
                self._by_engine[engine][f"failed_{cause}"] = failures.labels(*labels, cause)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        metrics = self._by_engine[engine_idx]
        for name, value in transfer_stats_data.items():
            if name == "seconds":
                for seconds in value:
                    metrics[name].observe(seconds)
            else:
                metrics[name].inc(value)
