"""Mask the tokens that a structured-output grammar forbids."""

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.indexing import take
from vllm_ascend_sfa.runner.sampling.bit_sets import unpack_bits


def apply_grammar_bitmask(
    logits: Tensor,
    logits_stride: int,
    mask_keys: Tensor,
    cu_num_logits: Tensor,
    bitmask: Tensor,
    bitmask_stride: int,
    vocab_size: int,
    MASK_STRIDE: int,
) -> None:
    """Takes the kernel's own arguments. A mask's key is `request * MASK_STRIDE + position`."""
    num_rows = len(logits)
    owner = mask_keys // MASK_STRIDE
    rows = take(cu_num_logits, owner) + (mask_keys - owner * MASK_STRIDE)
    # Masks for draft positions that were not scheduled land in a spare row.
    rows.masked_fill_(rows >= take(cu_num_logits[1:], owner), num_rows)
    forbidden = bitmask.new_zeros(num_rows + 1, bitmask.shape[1])
    forbidden[rows] = bitmask ^ -1
    logits.masked_fill_(unpack_bits(forbidden[:num_rows], vocab_size), -torch.inf)
