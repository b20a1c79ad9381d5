"""Count layouts: `python -m benchmarks.simulation.rank FOLDER LAYOUT...`.

`wide.py` starts this on the dry NPU. Each layout leaves its rows in FOLDER/LAYOUT/rows.json.
"""

import importlib
import itertools
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any
from unittest.mock import patch

from vllm import EngineArgs, SamplingParams
from vllm.config import VllmConfig
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.distributed.parallel_state import get_dcp_group
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.request import Request
from vllm.v1.worker.dp_utils import skip_dp_coordination
from vllm.v1.worker.worker_base import CompilationTimes

from benchmarks.simulation.formulas import planned
from benchmarks.simulation.layouts import COUNTED_LAYER, LAYOUTS, PREFIX, Layout, Load
from benchmarks.simulation.operators import Operators
from benchmarks.simulation.peers import join_peers
from benchmarks.simulation.tally import LayerCounts, tally
from benchmarks.tracing.children import in_a_child
from vllm_ascend_sfa.attention.layer import AttentionLayer
from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.models import model_spec
from vllm_ascend_sfa.ops.probes import load_candidate
from vllm_ascend_sfa.runner.worker import AscendSFAWorker


class Worker(AscendSFAWorker):
    """It leaves out the checks and rehearsals of a start, which need values or take long."""

    def init_device(self) -> None:
        with (
            patch("vllm_ascend_sfa.ops.selection.probe_candidate", _passes),
            patch.object(MessageQueue, "create_from_process_group"),
        ):
            super().init_device()

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        model = self.model_runner.get_model()
        tally.watch(model, model.model.layers[COUNTED_LAYER])

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes

    def initialize_from_config(self, *args: Any) -> None:
        with patch("vllm_ascend_sfa.cache.allocation.check_last_slot"):
            super().initialize_from_config(*args)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(0.0, 0.0)


def _passes(operator: object, candidate: Any, *rest: object) -> object:
    return load_candidate(candidate)


class Rank:
    """vLLM's scheduler and the first worker of the first engine."""

    def __init__(self, layout: Layout, folder: Path) -> None:
        layout.write_model(folder)
        arguments = layout.engine_arguments() | {"worker_cls": f"{__name__}.Worker"}
        self.config: VllmConfig = EngineArgs(str(folder), **arguments).create_engine_config()
        join_peers(self.config.parallel_config.world_size_across_dp)
        self._core = EngineCore(self.config, UniProcExecutor, False)
        self._worker = self._core.model_executor.driver_worker.worker
        self._own_tokens = itertools.count(1)
        self._prefill([[0] * PREFIX], PREFIX, "even")

    def run(self, load: Load) -> LayerCounts:
        if load.phase == "prefill":
            own = itertools.islice(self._own_tokens, load.prompts)
            prompts = [[0] * PREFIX + [token] * (load.tokens // load.prompts) for token in own]
            self._prefill(prompts, load.tokens, load.routing)
        else:
            with Operators(load.routing):  # the capture is the last pass, after its warm-up
                self._worker.model_runner.capture_model()
        return tally.counted

    def _prefill(self, prompts: list[list[int]], uncached: int, routing: str) -> None:
        sampling, hasher = SamplingParams(temperature=0), self._core.request_block_hasher
        names = [str(prompt[-1]) for prompt in prompts]
        for name, prompt in zip(names, prompts, strict=True):
            self._core.add_request(Request(name, prompt, sampling, None, block_hasher=hasher))
        step = self._core.scheduler.schedule()
        cached = sum(request.num_computed_tokens for request in step.scheduled_new_reqs)
        if not uncached == step.total_num_scheduled_tokens == sum(map(len, prompts)) - cached:
            raise RuntimeError("The scheduler has made another step than the load describes")
        with Operators(routing):
            self._worker.execute_model(step)
        self._worker.sample_tokens(None)
        self._core.abort_requests(names)

    def row(self, load: Load) -> dict[str, Any]:
        counts = self.run(load)
        model, parallel = model_spec(self.config), self.config.parallel_config
        ranks = parallel.world_size_across_dp
        all_choices = parallel.data_parallel_size * load.tokens * model.experts_per_token
        is_held = counts.choices < model.num_experts // ranks
        sent = Counter[str]()
        for message in counts.messages:
            sent[message.collective] += message.size
        row = load._asdict() | {
            "sent": dict(sent),
            "collectives": len(counts.messages),
            # A rank's share of the choices: a row out in int8, and a result back in bf16.
            "routed_bytes": all_choices // ranks * model.hidden_size * (1 + 2),
            "rows_routed_here": all_choices * int(is_held.sum()) // is_held.numel(),
            "expert_rows": sum(counts.expert_rows),
            "most_expert_rows": max(counts.expert_rows),
            "host_reads": counts.host_reads,
            "peak_bytes": tally.peak_bytes,
            "planned": planned(self.config, current_device().chip(), load),
        }
        if load.phase == "prefill":
            fetched = counts.picked_rows * parallel.world_size
            row["rows_per_pick"] = fetched / (load.tokens * model.top_k)
        if load.prompts > 1:
            row["gathers_per_shared_block"] = self._gathers_per_shared_block(load, counts)
        return row

    def _gathers_per_shared_block(self, load: Load, counts: LayerCounts) -> float:
        """All that the rank sends to its DCP group, less the blocks that only one prompt has."""
        group, rows = get_dcp_group(), self.config.cache_config.block_size
        layer = self._worker.model_runner.cache_layers(AttentionLayer)[COUNTED_LAYER]
        sent = sum(each.size for each in counts.messages if each.group is group.device_group)
        blocks = sent / (group.world_size - 1) / (rows * layer.spec.format.bytes_per_token)
        positions = rows * group.world_size
        return (blocks - load.unshared_blocks(positions)) / (PREFIX // positions)


def count(name: str, folder: Path) -> None:
    layout = LAYOUTS[name]
    folder.mkdir(parents=True)
    with skip_dp_coordination():  # vLLM then takes the other engines' batches to be like this one's
        rank = Rank(layout, folder)
        rows = [{"layout": name} | rank.row(load) for load in layout.loads]
    (folder / "rows.json").write_text(json.dumps(rows))


def main() -> None:
    folder, *names = sys.argv[1:]
    # Imported once here, and then shared by every layout.
    importlib.import_module("vllm.model_executor.models.deepseek_v2")
    for name in names:
        in_a_child(count, name, Path(folder, name))


if __name__ == "__main__":
    main()
