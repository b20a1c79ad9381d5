"""Ban the last token of every bad word whose other tokens have just been generated."""

import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.bad_words import BadWordsState
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext

from vllm_ascend_sfa.ops.indexing import arange_like, ban_tokens
from vllm_ascend_sfa.runner.sampling.history import preceding_tokens


def apply_bad_words(state: BadWordsState, logits: Tensor, ctx: LogitsContext) -> Tensor:
    max_words = int(state.num_bad_words.np[ctx.idx_mapping_np].max())
    if not max_words:
        return logits
    reqs, req_states = ctx.expanded_idx_mapping, state.req_states

    # A request's words lie end to end in one row, so all their tokens are compared at once.
    word_tokens = state.bad_word_token_ids.gpu[reqs]
    capacity = word_tokens.shape[1]
    ends = state.bad_word_offsets.gpu[:, 1 : max_words + 1][reqs]
    is_word = arange_like(max_words, ends) < state.num_bad_words.gpu[reqs].unsqueeze(1)
    # Unused tokens form one more word, which runs to the end of the row and is never banned.
    ends = torch.nn.functional.pad(ends.masked_fill_(~is_word, capacity), (0, 1), value=capacity)
    begins = ends.new_zeros(len(reqs), capacity + 1)
    begins.scatter_add_(1, ends.long(), torch.ones_like(ends))
    word = begins[:, :-1].cumsum(dim=1, dtype=torch.int32).long()
    distance = ends.gather(1, word) - 1 - arange_like(capacity, ends)

    generated, _ = preceding_tokens(
        ctx,
        req_states.all_token_ids.gpu,
        req_states.total_len.gpu,
        distance.clamp(min=1),
        first_position=req_states.prompt_len.gpu[reqs].unsqueeze(1),
    )
    differs = (distance > 0) & (generated != word_tokens)
    num_differences = torch.zeros_like(ends).scatter_add_(1, word, differs.int())
    is_due = is_word & (num_differences[:, :-1] == 0)
    last_tokens = word_tokens.gather(1, (ends[:, :-1] - 1).clamp_(min=0).long())
    ban_tokens(logits, last_tokens, is_due)
    return logits
