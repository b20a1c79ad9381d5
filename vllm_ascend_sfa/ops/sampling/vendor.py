"""The vendor's top-k and top-p.

Its other operator, `npu_top_k_top_p`, keeps every tie at the k-th logit, and cannot leave out the
top-k of only some rows.
"""

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.sampling import portable
from vllm_ascend_sfa.ops.sampling.arguments import Cuts
from vllm_ascend_sfa.ops.sampling.tiles import in_order_by_tiles

LARGEST_K = 1024


def keep_top_tokens(top_p: Tensor, top_k: Tensor, logits: Tensor, cuts: Cuts) -> Tensor:
    if cuts.largest_k > LARGEST_K:  # The vendor would take it for no top-k at all.
        return portable.keep_top_tokens(top_p, top_k, logits, cuts)
    vocab_size = logits.shape[1]

    def truncate(rows: slice) -> Tensor:
        k, p, values = top_k[rows], top_p[rows], logits[rows]
        if not cuts.has_whole_rows:
            return _truncate(values, k, p)
        # The kernel copies kept logits one by one, so it is asked for only one of a whole row.
        is_whole = (k >= vocab_size) & (p >= 1)
        kept = _truncate(values, k.masked_fill(is_whole, 1), p)
        return torch.where(is_whole.unsqueeze(1), values, kept)

    return in_order_by_tiles(logits, vocab_size, truncate)


def _truncate(logits: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    # A row is sorted only if its mass is not reached within the guess.
    return torch.ops.npu.npu_top_k_top_p_sample(
        logits, top_k, top_p, is_need_logits=True, top_k_guess=LARGEST_K
    )[1]
