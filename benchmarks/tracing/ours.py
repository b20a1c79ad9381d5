"""This plugin on the dry NPU."""

from typing import Any

from benchmarks.tracing.marks import MarksSteps, with_values
from vllm_ascend_sfa.runner.worker import AscendSFAWorker

ARGUMENTS = {"kv_cache_dtype": "int8", "attention_config": {"indexer_kv_dtype": "int8"}}


class Worker(MarksSteps, AscendSFAWorker):
    """The start-up probes and the check of the caches run as they would on a card."""

    def init_device(self) -> None:
        with with_values():
            super().init_device()

    def initialize_from_config(self, *args: Any) -> None:
        with with_values():
            super().initialize_from_config(*args)
