"""The rows that the vendor's paged operators leave unwritten."""

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.batch import PagedBatch


def past_last_request(batch: PagedBatch, num_tokens: int) -> Tensor:
    """A [T] mask of the tokens that belong to no request."""
    ends = batch.query_ends
    return torch.arange(num_tokens, dtype=ends.dtype, device=ends.device) >= ends[-1:]
