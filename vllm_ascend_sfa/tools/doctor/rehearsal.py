"""Serving steps without a model, through vLLM's own state classes, samplers and functions.

The calls follow the model runner's and the speculator's, so they reach every replacement in
`runner/replacements.py`. Functions are looked up in vLLM's modules, where those are installed.
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, SpeculativeConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu import input_batch
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.metrics import logits as logits_metrics
from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.prompt_logprob import PromptLogprobsWorker
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.states import RequestState
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

from vllm_ascend_sfa.ops.probes import GraphFactory
from vllm_ascend_sfa.runner.pcp import AscendSFAPCPManager
from vllm_ascend_sfa.tools.doctor.drafter import Drafter
from vllm_ascend_sfa.tools.doctor.script import BATCHES, REQUESTS, WITH_GRAMMAR, Script
from vllm_ascend_sfa.tools.doctor.workload import RunnerSizes

Results = Iterator[tuple[str, Tensor]]
_Whole = TypeVar("_Whole")

_MAX_REQUESTS = REQUESTS + 2
_CHUNK = 4  # prompt tokens of a request in one step
_CACHE_GROUPS = 2  # as with windows; one group alone is written like any other state


class Rehearsal:
    def __init__(
        self, sizes: RunnerSizes, drafts: bool, device: torch.device, new_graph: GraphFactory | None
    ) -> None:
        self._sizes, self._device, self._script = sizes, device, Script(sizes)
        self._steps = steps = sizes.draft_steps if drafts else 0
        # Prompts end around the first block's edge, and the rest of them is already cached.
        self._span = max(sizes.block_size * sizes.dcp_size, 4 * _CHUNK)
        max_len = self._span + REQUESTS + len(BATCHES) * (steps + 2)
        self._blocks = -(-max_len // (sizes.block_size * sizes.dcp_size))
        max_tokens = _MAX_REQUESTS * (_CHUNK + steps)
        vocab = sizes.vocab_size

        self._states = RequestState(_MAX_REQUESTS, max_len, max_tokens, steps, vocab, device)
        self._buffers = InputBuffers(_MAX_REQUESTS, max_tokens, device)
        self._tables = BlockTables(
            [sizes.block_size] * _CACHE_GROUPS,
            _MAX_REQUESTS,
            max_tokens,
            [self._blocks] * _CACHE_GROUPS,
            device,
            cp_size=sizes.dcp_size,
            cp_interleave=sizes.interleave,
        )
        self._pcp = AscendSFAPCPManager.for_decodes_of(steps + 1)(
            pcp_world_size=2,
            pcp_rank=0,
            device=device,
            shard_decode_requests=False,
            max_num_reqs=_MAX_REQUESTS,
            max_num_tokens=max_tokens,
            block_tables=self._tables,
        )
        self._sampler = Sampler(
            _part_of(VllmConfig, reasoning_config=self._script.reasoning),
            _MAX_REQUESTS,
            vocab,
            device,
            self._states,
            num_speculative_tokens=steps + 1,
            use_fp64_gumbel=sizes.use_fp64_gumbel,
        )
        self._prompt_logprobs = PromptLogprobsWorker(_MAX_REQUESTS, device)
        self._grammar = StructuredOutputsWorker(max_tokens, vocab, device, steps + 1)
        self._drafter = None
        if drafts:
            self._drafter = Drafter(sizes, self._script, self._sampler, new_graph)
            speculation = _part_of(
                SpeculativeConfig,
                num_speculative_tokens=steps,
                rejection_sample_method="standard",
                enable_adaptive_verification=False,
                fly_entropy_threshold=None,
                fly_entropy_top_k=None,
            )
            self._verifier = RejectionSampler(self._sampler, speculation, device)

    def run(self) -> Results:
        if self._drafter is None:
            self._profile_memory()
        self._admit_requests()
        for number, requests in enumerate(BATCHES):
            self._sampler.return_sampling_mask = number == 1
            for name, result in self._step(number, [str(request) for request in requests]):
                yield f"{name} of step {number}", result

    def _profile_memory(self) -> None:
        """The sampler's first use in a worker. Nothing reads its result there either."""
        batch = InputBatch.make_dummy(_MAX_REQUESTS, _MAX_REQUESTS, self._buffers)
        logits = self._script.logits_after(batch.input_ids)
        self._sampler(logits, batch)
        for row in range(_MAX_REQUESTS):
            self._sampler.add_request(row, SamplingParams.for_sampler_warmup())
        self._sampler.apply_staged_writes()
        self._sampler(logits, batch)

    def _admit_requests(self) -> None:
        free = iter(range(5000, 0, -1))
        for request, params in enumerate(self._script.requests()):
            length = self._span - _CHUNK + request
            cached = length - (_CHUNK + 2 if request == REQUESTS - 1 else 2 + request % 3)
            self._states.add_request(str(request), length, self._script.prompt(length), cached, 64)
            row = self._states.req_id_to_index[str(request)]
            blocks = [[next(free) for _ in range(self._blocks)] for _ in range(_CACHE_GROUPS)]
            self._tables.append_block_ids(row, tuple(blocks), overwrite=True)
            self._sampler.add_request(row, params)
            params.prompt_logprob_start = cached
            if request == REQUESTS - 1:
                listed = [*self._script.likely[:2], -1]
                params.prompt_logprob_token_ids = np.array([listed] * (length - 1 - cached))
            self._prompt_logprobs.add_request(str(request), row, params)
        for state in (self._states, self._sampler, self._tables):
            state.apply_staged_writes()

    def _step(self, number: int, requests: list[str]) -> Results:
        batch, states = self._prepare_inputs(requests), self._states
        yield "input tokens", batch.input_ids
        yield "positions", batch.positions
        yield "sequence lengths", batch.seq_lens
        yield "rows of the logits", batch.logits_indices
        yield from self._address_caches(batch)
        share = self._pcp.partition_batch(batch, _eager(batch.num_tokens))
        yield "input tokens of a PCP rank", share.input_ids[: share.num_tokens]
        yield "positions of a PCP rank", share.positions

        logits = self._script.logits_after(batch.input_ids[batch.logits_indices])
        yield "counts of NaNs", logits_metrics.get_num_nans(logits)
        constrained = [request for request in requests if int(request) in WITH_GRAMMAR]
        bitmask = self._script.grammar_bitmask(len(constrained) * (self._steps + 1))
        output = self._sample(batch, GrammarOutput(constrained, bitmask))
        model = self._script.logits_after, batch.input_ids, batch
        history = states.all_token_ids.gpu, states.num_computed_tokens.gpu
        scorer, prompt_lens = self._prompt_logprobs, states.prompt_len.np
        likeliest = scorer.compute_prompt_logprobs(*model, *history, prompt_lens)
        listed = scorer.compute_prompt_token_id_logprobs(*model, prompt_lens)
        # Reading the tokens also waits for those scores, which are on their way to the host.
        yield from _what_is_sent(output, batch)
        for logprobs in likeliest.values():
            yield from _logprobs("prompt logprobs", logprobs, slice(None))
        for scores in listed.values():
            yield "prompt logprobs of listed tokens", scores

        yield from self._count_drafts(batch)
        yield from self._update_requests(batch, output)
        if self._drafter is not None:
            # The next step has drafts that were sampled and drafts that were chosen, in turn.
            yield from self._drafter.propose(batch, output, sample=number % 2 == 0)

    def _sample(self, batch: InputBatch, grammar: GrammarOutput) -> SamplerOutput:
        """The runner's own method, with the input tokens for hidden states."""
        drafter = self._drafter
        runner = _part_of(
            GPUModelRunner,
            batch_sharder=None,
            masked_token_ids=None,
            model_state=SimpleNamespace(compute_sample_logits=self._script.logits_after),
            structured_outputs_worker=self._grammar,
            sampler=self._sampler,
            rejection_sampler=drafter and self._verifier,
            speculator=drafter and SimpleNamespace(draft_logits=drafter.sampled_from),
        )
        return GPUModelRunner.sample(runner, batch.input_ids, batch, grammar)[0]

    def _count_drafts(self, batch: InputBatch) -> Results:
        runner = _part_of(GPUModelRunner, speculator=self._drafter, req_states=self._states)
        for counts in GPUModelRunner._get_num_drafted_and_verified(runner, batch):
            if counts is not None:
                yield "counts of drafts", counts

    def _prepare_inputs(self, requests: list[str]) -> InputBatch:
        """The runner's own method, given as much of a runner and a scheduler as it reads."""
        states = self._states
        rows = np.array([states.req_id_to_index[request] for request in requests])
        states.num_computed_tokens_np[:] = states.num_computed_tokens.gpu.cpu().numpy()
        computed, prefill_len = states.num_computed_tokens_np[rows], states.prefill_len.np[rows]
        prefilling = computed < prefill_len
        drafts = np.where(prefilling, 0, self._steps).astype(np.int32)
        scheduled = np.where(prefilling, np.minimum(prefill_len - computed, _CHUNK), 1 + drafts)
        runner = _part_of(
            GPUModelRunner,
            device=self._device,
            input_buffers=self._buffers,
            req_states=states,
            max_num_reqs=_MAX_REQUESTS,
            decode_query_len=self._steps + 1,
            model_state=SimpleNamespace(num_new_sampled_tokens_per_step=1),
            model_config=SimpleNamespace(rswa_window=None),
            adaptive_verification=None,
            fast_prefill=None,
            pcp_manager=None,
        )
        schedule = _part_of(
            SchedulerOutput,
            scheduled_spec_decode_tokens=drafts.any(),
            has_structured_output_requests=True,
        )
        batch = _part_of(
            BatchReqState,
            req_ids=requests,
            idx_mapping_np=rows,
            num_tokens=int(scheduled.sum()),
            num_scheduled_tokens=scheduled,
            num_draft_tokens_np=drafts,
            prefill_len_np=prefill_len,
            num_computed_prefill_tokens_np=np.minimum(computed, prefill_len),
            is_prefilling_np=prefilling,
            has_prefill=bool(prefilling.any()),
            prefill_runs_as_decode_np=None,
            decode_graph_eligible=not prefilling.any(),
            max_seq_len_np=states.max_seq_len[rows],
        )
        return GPUModelRunner.prepare_inputs(runner, schedule, batch, _eager(batch.num_tokens), 0)

    def _address_caches(self, batch: InputBatch) -> Results:
        rows, count = batch.idx_mapping, batch.num_reqs
        for table in self._tables.gather_block_tables(rows, count):
            yield "block tables", table
        slots = self._tables.compute_slot_mappings(
            rows, batch.query_start_loc, batch.positions, batch.num_tokens
        )
        yield "cache slots", slots

    def _update_requests(self, batch: InputBatch, output: SamplerOutput) -> Results:
        states = self._states
        computed, counts = (
            states.num_computed_tokens.gpu,
            self._sampler.penalties_state.output_bin_counts,
        )
        on_earlier_stage = computed.clone()
        input_batch.post_update_num_computed_tokens(
            batch.idx_mapping, on_earlier_stage, batch.query_start_loc
        )
        input_batch.post_update(
            batch.idx_mapping,
            computed,
            states.last_sampled_tokens,
            counts,
            output.sampled_token_ids,
            output.num_sampled,
            output.num_rejected,
            batch.query_start_loc,
            states.all_token_ids.gpu,
            states.total_len.gpu,
        )
        yield "computed tokens of an earlier pipeline stage", on_earlier_stage
        yield "computed tokens", computed
        yield "token histories", states.all_token_ids.gpu[:, self._span - _CHUNK :]
        yield "token counts", counts.cpu()[batch.idx_mapping_np][:, self._script.likely]


def _part_of(whole: type[_Whole], **fields: object) -> _Whole:
    """Only the fields that vLLM reads here. The whole would need a model or a scheduler."""
    return cast(_Whole, SimpleNamespace(**fields))


def _eager(num_tokens: int) -> BatchExecutionDescriptor:
    return BatchExecutionDescriptor(CUDAGraphMode.NONE, num_tokens, None)


def _what_is_sent(output: SamplerOutput, batch: InputBatch) -> Results:
    """vLLM leaves undefined what lies past a request's last sampled token."""
    counts, tokens = output.num_sampled.cpu(), output.sampled_token_ids.cpu()
    is_sent = torch.arange(tokens.shape[1]) < counts[:, None]
    yield "numbers of sampled tokens", counts
    yield "numbers of rejected drafts", output.num_rejected
    yield "sampled tokens", tokens[is_sent]
    if output.logprobs_tensors is not None:
        first_rows = torch.from_numpy(batch.cu_num_logits_np[:-1, None])
        rows = (first_rows + torch.arange(tokens.shape[1]))[is_sent]
        yield from _logprobs("logprobs", output.logprobs_tensors, rows)
    if output.sampling_mask_tensors is not None:
        masks = output.sampling_mask_tensors.tolists(counts.numpy())
        assert masks.offsets is not None
        supports = np.split(masks.token_ids, masks.offsets[1:-1])
        yield "sampling masks", torch.tensor([(len(each), each.sum()) for each in supports])


def _logprobs(name: str, logprobs: LogprobsTensors, rows: Tensor | slice) -> Results:
    ids, values, ranks = (tensor.cpu()[rows] for tensor in logprobs[:3])
    yield name, values
    # Masked tokens tie, so their order is free.
    yield f"tokens of the {name}", ids.masked_fill(values == -torch.inf, -1)
    yield f"ranks of the {name}", ranks
