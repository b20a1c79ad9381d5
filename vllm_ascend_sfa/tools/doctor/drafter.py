"""The speculator's part of a rehearsal: its draft steps, with the script for a draft model."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.sample import gumbel
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar import speculator

from vllm_ascend_sfa.ops.probes import GraphFactory
from vllm_ascend_sfa.tools.doctor.script import Script
from vllm_ascend_sfa.tools.doctor.workload import RunnerSizes


class Drafter:
    def __init__(
        self, sizes: RunnerSizes, script: Script, sampler: Sampler, new_graph: GraphFactory | None
    ) -> None:
        self._sizes, self._script, self._new_graph = sizes, script, new_graph
        self._states, self._sampling = sampler.req_states, sampler.sampling_states
        states, steps = self._states, sizes.draft_steps
        requests, device = states.max_num_reqs, states.device
        zeros = partial(torch.zeros, dtype=torch.int64, device=device)
        self._buffers = InputBuffers(requests, states.max_num_batched_tokens, device)
        self._last_tokens, self._positions, self._step = zeros(requests), zeros(requests), zeros(())
        self._drafts = zeros(requests, steps)
        self._logits = zeros(requests, sizes.vocab_size, dtype=sizes.dtype)
        self._hidden = zeros(2, requests, sizes.hidden_size, dtype=sizes.dtype)
        self._max_len = torch.tensor(states.max_model_len, dtype=torch.int32, device=device)
        self._cache = DraftLogitsCache(
            requests, steps, sizes.vocab_size, dtype=sizes.dtype, fill=0.0, device=device
        )
        self.sampled_from: DraftLogitsCache | None = None
        """The logits behind the last drafts, unless those were simply the likeliest tokens."""

    def propose(
        self, batch: InputBatch, output: SamplerOutput, sample: bool
    ) -> Iterator[tuple[str, Tensor]]:
        states, buffers, count = self._states, self._buffers, batch.num_reqs
        self.sampled_from = self._cache if sample else None
        speculator.prepare_prefill_inputs(
            self._last_tokens,
            self._step,
            buffers,
            batch,
            output.num_sampled,
            output.num_rejected,
            states.last_sampled_tokens,
            states.next_prefill_tokens,
            states.max_num_reqs,
        )
        last = self._last_tokens[:count]
        yield "draft's first input tokens", buffers.input_ids[last]
        self._positions[:count] = buffers.positions[last] + 1
        self._logits[:count] = self._script.logits_after(buffers.input_ids[last])
        self._drafts[:count, 0] = self._draw(batch)
        speculator._prepare_decode_inputs_kernel[(count + 1,)](
            self._drafts[:count, 0],
            self._drafts.stride(0),
            batch.seq_lens,
            output.num_rejected,
            buffers.input_ids,
            buffers.positions,
            self._positions,
            buffers.query_start_loc,
            buffers.seq_lens,
            states.max_model_len,
            states.max_num_reqs,
            BLOCK_SIZE=1024,
            ADVANCE_DRAFT_POSITIONS=True,
        )

        run_step = partial(self._later_step, batch)
        # As in a worker, a step runs eagerly before it is captured.
        if self._new_graph is not None and not batch.has_prefill:
            graph = self._new_graph()
            with graph.capture():
                run_step()
            run_step = partial(graph.replay, [])
        for step in range(1, self._sizes.draft_steps):
            self._step.fill_(step)
            self._logits[:count] = self._script.logits_after(buffers.input_ids[:count])
            self._hidden[0].copy_(self._logits[:, :1])
            run_step()
            yield "draft's positions", buffers.positions[:count]
            yield "draft's sequence lengths", buffers.seq_lens[:count]
            yield "draft's hidden states", self._hidden[1, :count]
        yield "drafts", self._drafts[:count]
        states.draft_tokens[batch.idx_mapping] = self._drafts[:count]

    def _later_step(self, batch: InputBatch) -> None:
        speculator.update_draft_inputs(
            self._draw(batch),
            self._step,
            self._hidden[0],
            self._drafts,
            self._hidden[1],
            self._buffers,
            self._positions,
            batch.num_reqs,
            self._max_len,
            self._sizes.draft_steps,
        )

    def _draw(self, batch: InputBatch) -> Tensor:
        logits = self._logits[: batch.num_reqs]
        if self.sampled_from is None:
            return logits.argmax(-1)
        return gumbel.gumbel_sample(
            logits,
            batch.idx_mapping,
            self._sampling.temperature.gpu,
            self._sampling.seeds.gpu,
            self._positions[: batch.num_reqs],
            apply_temperature=True,
            is_drafting=True,
            logits_cache=self._cache.values,
            logits_cache_col=self._step,
            use_fp64=self._sizes.use_fp64_gumbel,
        )
