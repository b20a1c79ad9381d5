"""Keeping the DP ranks that shard the LM head in step, whatever work each of them has.

After the target's forward pass, every rank of the last stage makes these calls of the head:

1. One for the sampled rows. An idle rank joins it with padding.
2. Only if some DP rank prefills: one for each piece of a prompt that any rank scores. The hosts ask
   each other before each, and go on until none has rows left.
3. One for each draft step, which idle ranks run too.

vLLM's DP ranks tell each other the size of their batches before every step. That bounds the rows
of 1 and 3, so a decode step needs no further word between the hosts.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.dp_utils import DPSyncState
from vllm.v1.worker.gpu.model_runner import BatchReqState, ExecuteModelState, GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

from vllm_ascend_sfa.device.connections import connect_collectives
from vllm_ascend_sfa.layers.dp_shards import shard_group
from vllm_ascend_sfa.layers.head import head_ranks
from vllm_ascend_sfa.models import model_dtype
from vllm_ascend_sfa.settings.parsed import settings_of
from vllm_ascend_sfa.settings.vocabulary import shard_group_sizes


class LockstepRunner(GPUModelRunner):
    _step: DPSyncState
    _padding_row: Tensor

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        for shards in shard_group_sizes(vllm_config):
            connect_collectives(shard_group(shards).device_group, device)
        self._shards_head = settings_of(vllm_config).head_dp_shards > 1
        self._head_ranks = head_ranks(vllm_config) if self.is_last_pp_rank else None
        if self._head_ranks is not None:
            width, dtype = self.model_config.get_hidden_size(), model_dtype(self.model_config)
            self._padding_row = torch.zeros(1, width, dtype=dtype, device=device)

    def gather_batch_req_state(
        self, scheduler_output: SchedulerOutput, dummy_run: bool
    ) -> tuple[BatchReqState | None, int | None]:
        """vLLM runs a lone prompt token as a decode, in which no rank would expect scoring."""
        batch, decode_len = super().gather_batch_req_state(scheduler_output, dummy_run)
        if self._shards_head and batch is not None and batch.has_prefill:
            return batch._replace(decode_graph_eligible=False), None
        return batch, decode_len

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        output = super().execute_model(*args, **kwargs)
        state: ExecuteModelState | None = self.execute_model_state
        if self._head_ranks is not None and state is not None:
            assert state.dp_sync_state is not None
            self._step = state.dp_sync_state
            if kwargs.get("dummy_run"):
                self._join_call(self._sampled_rows())
                self._join_prompt_scoring()
        return output

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        if self._head_ranks is None:
            return super().sample(*args, **kwargs)
        with self._head_ranks.agreed_on(self._sampled_rows()):
            return super().sample(*args, **kwargs)

    def postprocess_sampled(self, *args: Any, **kwargs: Any) -> None:
        """vLLM calls this after it has scored this rank's prompts, and before the draft runs."""
        super().postprocess_sampled(*args, **kwargs)
        if self._head_ranks is not None:
            self._join_prompt_scoring()

    def _sampled_rows(self) -> int:
        most_tokens = max(self._step.num_tokens_across_dp.tolist())
        return min(self._step.num_reqs * self.decode_query_len, most_tokens)

    def _join_prompt_scoring(self) -> None:
        assert self._head_ranks is not None
        some_rank_prefills = self._step.max_query_len is None
        while some_rank_prefills and (rows := self._head_ranks.ask_for_most(0)):
            self._join_call(rows)

    def _join_call(self, rows: int) -> None:
        assert self._head_ranks is not None
        with self._head_ranks.agreed_on(rows):
            self.model_state.compute_sample_logits(self._padding_row)


class LockstepSpeculator(MTPSpeculator):
    # The most that any DP rank drafts for. None in a capture, where all have equally many.
    _requests: int | None = None

    def propose(self, *args: Any, **kwargs: Any) -> Tensor:
        step: DPSyncState | None = kwargs.get("dp_sync_state")
        self._requests = step.num_reqs if step else None
        try:
            return super().propose(*args, **kwargs)
        finally:
            self._requests = None

    def compute_draft_logits(self, hidden_states: Tensor, spec_step_idx: int) -> Tensor:
        if (ranks := head_ranks(self.vllm_config)) is None:
            return super().compute_draft_logits(hidden_states, spec_step_idx)
        rows = self._requests or len(hidden_states)
        with ranks.agreed_on(rows):
            logits = super().compute_draft_logits(hidden_states[:rows], spec_step_idx)
        # An idle rank fills the target's graph with requests, which can be more than any rank has.
        surplus = len(hidden_states) - len(logits)
        return F.pad(logits, (0, 0, 0, surplus)) if surplus else logits
