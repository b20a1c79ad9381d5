"""A worker that runs its largest prefill without values, and reads torch_npu's allocator."""

import os
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from vllm import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.request import Request

from vllm_ascend_sfa.moe import all_to_all
from vllm_ascend_sfa.moe.ways import round_capacity
from vllm_ascend_sfa.runner.memory import weight_bytes
from vllm_ascend_sfa.runner.worker import AscendSFAWorker
from vllm_ascend_sfa.tools.plan.estimates import buffer_bytes, estimate_peaks

NO_VALUES = {"DRY_NPU_NO_VALUES": "1"}


class MeasuringWorker(AscendSFAWorker):
    """The start-up probes and the check of the caches get values, as they would on a card."""

    def load_model(self, **options):
        with patch.dict(os.environ, NO_VALUES):
            super().load_model(**options)

    def determine_available_memory(self):
        with patch.dict(os.environ, NO_VALUES):
            return super().determine_available_memory()

    def compile_or_warm_up_model(self):
        with patch.dict(os.environ, NO_VALUES):
            return super().compile_or_warm_up_model()

    def measure_prefill(self):
        """Bytes beside the weights and caches, and how the step was run."""
        runner, config = self.model_runner, self.vllm_config
        held = weight_bytes([runner.get_model(), runner.get_draft_model()])
        held += runner.kv_cache_config.kv_cache_tensors[0].size
        model = runner.get_model().model
        layer = model.layers[model.end_layer - 1]
        layer.mlp.experts.ways_taken.clear()
        rows, step = [], self._largest_prefill()
        hook = layer.input_layernorm.register_forward_pre_hook(lambda _, x: rows.append(len(x[0])))
        resident = torch.npu.memory_allocated() - held
        torch.npu.reset_peak_memory_stats()
        worst = partial(_skewed_counts, layer.mlp.experts.sizes)
        with (
            hook,
            patch.dict(os.environ, NO_VALUES),
            patch.object(all_to_all, "counts_of_all_ranks", worst),
        ):
            self.execute_model(step)
            self.sample_tokens(None)
            peak = torch.npu.max_memory_allocated() - held
            finish = SchedulerOutput.make_empty()
            finish.finished_req_ids = {"prefill"}
            self.execute_model(finish)
        return {
            "resident": resident,
            "peak": peak,
            "reserved": self.profiled_memory.activations,
            "planned": estimate_peaks(config, "A3").largest_step + buffer_bytes(config),
            "ways": list(layer.mlp.experts.ways_taken),
            "split": rows[0] < step.total_num_scheduled_tokens,
        }

    def _largest_prefill(self):
        """The last chunk of a longest request. No scheduler could follow what it would sample."""
        tokens = self.scheduler_config.max_num_batched_tokens
        prompt = [5] * (self.model_config.max_model_len - 8)
        request = Request("prefill", prompt, SamplingParams(temperature=0, max_tokens=1), None)
        request.num_computed_tokens = len(prompt) - tokens
        blocks = list(range(1, self.model_runner.kv_cache_config.num_blocks))
        rows = self.cache_config.block_size * self.parallel_config.decode_context_parallel_size
        step = SchedulerOutput.make_empty()
        step.scheduled_new_reqs = [
            NewRequestData.from_request(request, (blocks[: -(-len(prompt) // rows)],), prompt)
        ]
        step.num_scheduled_tokens = {"prefill": tokens}
        step.total_num_scheduled_tokens = tokens
        step.num_spec_tokens_to_schedule = self.vllm_config.num_scheduled_spec_tokens
        return step


def _skewed_counts(sizes, own):
    """No kernel has routed. Every token visits all ranks, and any two fill a round of the first."""
    tokens = sizes.share(sizes.largest_step)
    counts = np.full((sizes.ranks, 2, sizes.ranks), tokens)
    counts[:, 1, 0] = round_capacity(sizes, sizes.largest_step) // 2
    counts[:, 1, 1:] = (tokens * sizes.top_k - counts[0, 1, 0]) // (sizes.ranks - 1)
    return counts
