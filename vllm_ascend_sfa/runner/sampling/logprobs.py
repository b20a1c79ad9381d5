"""Log-probabilities and ranks of sampled, prompt and requested tokens."""

import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.sample.logprob import LogprobTokenIdsState

from vllm_ascend_sfa.ops.indexing import arange_like
from vllm_ascend_sfa.ops.sampling.tiles import ORDERED_VALUE_BYTES, row_tiles

# The memory profile asks for five logprobs. Up to this many take little beside the logits.
_MOST_UNTILED_LOGPROBS = 1024


def compute_token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    # One fp32 copy of the logits, where log_softmax would make two of a 16-bit input.
    shifted = logits.to(torch.float32, copy=True)
    shifted -= shifted.amax(dim=1, keepdim=True)
    chosen = _logits_at(shifted, token_ids)
    return chosen.sub_(shifted.exp_().sum(dim=1, keepdim=True).log_())


def compute_topk_scores(
    logits: Tensor,
    num_logprobs: int,
    sampled_token_ids: Tensor,
    cu_num_logits: list[int] | Tensor | None = None,
    logprob_token_ids_state: LogprobTokenIdsState | None = None,
    expanded_idx_mapping: Tensor | None = None,
    max_per_req_token_ids: int = 0,
    logits_mode: bool = False,
) -> LogprobsTensors:
    """Score the sampled token, then the request's `logprob_token_ids` or else the likeliest."""

    def score(rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        requested = None
        if max_per_req_token_ids > 0:
            assert logprob_token_ids_state is not None and expanded_idx_mapping is not None
            requested = logprob_token_ids_state, expanded_idx_mapping[rows], max_per_req_token_ids
        return _score(logits[rows], num_logprobs, sampled_token_ids[rows], requested, logits_mode)

    if num_logprobs <= _MOST_UNTILED_LOGPROBS:
        results = score(slice(None))
    else:
        num_rows, vocab_size = logits.shape
        width = 1 + min(num_logprobs, vocab_size)
        results = (
            logits.new_empty(num_rows, width, dtype=torch.int32),
            logits.new_empty(num_rows, width, dtype=torch.float32),
            logits.new_empty(num_rows, dtype=torch.int64),
        )
        for rows in row_tiles(num_rows, scoring_bytes(vocab_size, width), logits.device):
            for whole, part in zip(results, score(rows), strict=True):
                whole[rows] = part

    if isinstance(cu_num_logits, Tensor):
        return LogprobsTensors(*results, cu_num_generated_tokens_tensor=cu_num_logits)
    return LogprobsTensors(*results, cu_num_generated_tokens=cu_num_logits)


def scoring_bytes(vocab_size: int, num_scores: int) -> int:
    """A bound for one row: its logits, gathered from all ranks, a pass in fp32, and the scores."""
    return vocab_size * 16 + num_scores * ORDERED_VALUE_BYTES


def _score(
    logits: Tensor,
    num_logprobs: int,
    sampled_token_ids: Tensor,
    requested: tuple[LogprobTokenIdsState, Tensor, int] | None,
    logits_mode: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    token_ids = sampled = sampled_token_ids.unsqueeze(1)
    if num_logprobs > 0:
        likeliest = logits.topk(min(num_logprobs, logits.shape[1]), dim=1).indices
        token_ids = torch.cat((sampled, likeliest), dim=1)

    is_padding = None
    if requested is not None:
        token_ids, is_padding = _use_requested_ids(token_ids, *requested)

    if logits_mode:
        scores = _logits_at(logits, token_ids).float()
    else:
        scores = compute_token_logprobs(logits, token_ids)
    if is_padding is not None:
        scores.masked_fill_(is_padding, -torch.inf)

    ranks = (logits >= _logits_at(logits, sampled)).sum(dim=1, dtype=torch.int32)
    return token_ids, scores, ranks.long()


def _logits_at(logits: Tensor, token_ids: Tensor) -> Tensor:
    # An id outside the vocabulary would stop the engine, and all other requests with it.
    return logits.gather(1, token_ids.long().clamp(0, logits.shape[1] - 1))


def _use_requested_ids(
    token_ids: Tensor, state: LogprobTokenIdsState, reqs: Tensor, max_requested: int
) -> tuple[Tensor, Tensor]:
    num_likeliest = token_ids.shape[1] - 1
    width = max(num_likeliest, max_requested)
    pad = torch.nn.functional.pad
    requested = pad(state.token_ids.gpu[:, :max_requested][reqs], (1, width - max_requested))
    num_requested = state.num_token_ids.gpu[reqs].unsqueeze(1)
    has_requested = num_requested > 0

    columns = arange_like(1 + width, num_requested)
    is_padding = columns > torch.where(has_requested, num_requested, num_likeliest)
    token_ids = pad(token_ids.int(), (0, width - num_likeliest))
    token_ids = torch.where(has_requested & (columns > 0), requested, token_ids)
    return token_ids.masked_fill_(is_padding, 0).long(), is_padding
