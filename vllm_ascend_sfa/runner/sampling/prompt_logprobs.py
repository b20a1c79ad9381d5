"""Score prompt tokens a few rows at a time, and collect the scores on the host.

vLLM holds the logits of 1,024 tokens at once and keeps a whole prompt's scores on the device,
and its memory profile counts neither. The copies made here are not waited for: the runner waits
for the step's stream before it reads any output.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import PIN_MEMORY, async_tensor_h2d
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.prompt_logprob import PromptLogprobsWorker

from vllm_ascend_sfa.ops.sampling.tiles import row_tiles
from vllm_ascend_sfa.runner.sampling.logprobs import (
    compute_token_logprobs,
    compute_topk_scores,
    scoring_bytes,
)

LogitsFn = Callable[[Tensor], Tensor]


def compute_prompt_logprobs(
    worker: PromptLogprobsWorker,
    logits_fn: LogitsFn,
    hidden_states: Tensor,
    input_batch: InputBatch,
    all_token_ids: Tensor,
    num_computed_tokens: Tensor,
    prompt_lens: np.ndarray,
) -> dict[str, LogprobsTensors]:
    """The scores of the prompts that end in this step."""
    finished: dict[str, LogprobsTensors] = {}
    places = np.flatnonzero(worker.uses_prompt_logprobs[input_batch.idx_mapping_np])
    for chunk in _prompt_chunks(worker, places, logits_fn, hidden_states, input_batch, prompt_lens):
        wanted = int(worker.num_prompt_logprobs[chunk.req])
        wanted = chunk.vocab_size if wanted == -1 else min(wanted, chunk.vocab_size)
        held = worker.in_progress_prompt_logprobs[chunk.req_id]
        if not held and chunk.rows_left:
            held.append(_host_scores(chunk.rows_left, 1 + wanted))
        targets = all_token_ids[chunk.req, chunk.position + 1 :]
        for rows in chunk.tiles(1 + wanted):
            scores = compute_topk_scores(
                logits_fn(chunk.hidden_states[rows]),
                wanted,
                targets[rows].long(),
                logits_mode=_reports_logits(worker),
            )
            for whole, part in zip(held[0][:3], scores[:3], strict=True):
                whole[-chunk.rows_left :][rows].copy_(part.to(whole.dtype), non_blocking=True)
        if chunk.is_last and held:
            finished[chunk.req_id] = held.pop()
    return finished


def compute_prompt_token_id_logprobs(
    worker: PromptLogprobsWorker,
    logits_fn: LogitsFn,
    hidden_states: Tensor,
    input_batch: InputBatch,
    prompt_lens: np.ndarray,
) -> dict[str, Tensor]:
    """The same for `prompt_logprob_token_ids`, which `extensions` has left on the host."""
    finished: dict[str, Tensor] = {}
    asking = worker.token_id_scores
    if not asking:
        return finished
    places = np.flatnonzero([req_id in asking for req_id in input_batch.req_ids])
    for chunk in _prompt_chunks(worker, places, logits_fn, hidden_states, input_batch, prompt_lens):
        asked = asking[chunk.req_id]
        if asked.scores is None:
            if chunk.rows_left < len(asked.token_ids):  # The prefix cache supplied scored rows.
                del asking[chunk.req_id]
                continue
            asked.scores = _host_tensor(asked.token_ids.shape, torch.float32)
        ids, pad, whole = (
            t[-chunk.rows_left :] for t in (asked.token_ids, asked.pad, asked.scores)
        )
        for rows in chunk.tiles(ids.shape[1]):
            scores = _score(worker, logits_fn(chunk.hidden_states[rows]), ids[rows], pad[rows])
            whole[rows].copy_(scores, non_blocking=True)
        if chunk.is_last:
            finished[chunk.req_id] = asked.scores
            del asking[chunk.req_id]
    return finished


class _PromptChunk(NamedTuple):
    """The rows of one prompt that this step scores. A row scores the token after its own."""

    req_id: str
    req: int
    position: int  # of the first row
    rows_left: int  # in the whole prompt, these included
    hidden_states: Tensor
    is_last: bool
    vocab_size: int

    def tiles(self, num_scores: int) -> list[slice]:
        row_bytes = scoring_bytes(self.vocab_size, num_scores)
        return row_tiles(len(self.hidden_states), row_bytes, self.hidden_states.device)


def _prompt_chunks(
    worker: PromptLogprobsWorker,
    places: np.ndarray,
    logits_fn: LogitsFn,
    hidden_states: Tensor,
    batch: InputBatch,
    prompt_lens: np.ndarray,
) -> Iterator[_PromptChunk]:
    vocab_size = 0
    for place in places:
        req = int(batch.idx_mapping_np[place])
        prompt_len, begin = int(prompt_lens[req]), int(batch.num_computed_prefill_tokens_np[place])
        # A request that was resumed with output tokens has had its scores.
        if begin >= prompt_len or prompt_len < batch.prefill_len_np[place]:
            continue
        # vLLM tells the worker nothing of the model.
        vocab_size = vocab_size or logits_fn(hidden_states[:1]).shape[1]
        end = begin + int(batch.num_scheduled_tokens[place])
        first = max(begin, int(worker.prompt_logprob_start[req]))
        own_rows = hidden_states[int(batch.query_start_loc_np[place]) :]
        yield _PromptChunk(
            req_id=batch.req_ids[place],
            req=req,
            position=first,
            rows_left=prompt_len - 1 - first,
            hidden_states=own_rows[first - begin : min(end, prompt_len - 1) - begin],
            is_last=end >= prompt_len,
            vocab_size=vocab_size,
        )


def _score(worker: PromptLogprobsWorker, logits: Tensor, ids: Tensor, pad: Tensor) -> Tensor:
    ids, pad = (async_tensor_h2d(each, device=logits.device) for each in (ids, pad))
    if _reports_logits(worker):
        return logits.gather(1, ids).float().masked_fill_(pad, -torch.inf)
    return compute_token_logprobs(logits, ids).masked_fill_(pad, -torch.inf)


def _reports_logits(worker: PromptLogprobsWorker) -> bool:
    return worker.logprobs_mode in ("raw_logits", "processed_logits")


def _host_scores(num_rows: int, width: int) -> LogprobsTensors:
    return LogprobsTensors(
        logprob_token_ids=_host_tensor((num_rows, width), torch.int32),
        logprobs=_host_tensor((num_rows, width), torch.float32),
        selected_token_ranks=_host_tensor((num_rows,), torch.int64),
    )


def _host_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=PIN_MEMORY)
