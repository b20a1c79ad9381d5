"""Sets of tokens as bits of int32 words, lowest bit first.

The arithmetic is in int32: CANN refuses some 8-bit operations and runs others on the AI-CPU.
"""

import functools

import torch
from torch import Tensor

WORD_BITS = 32


def unpack_bits(words: Tensor, num_bits: int) -> Tensor:
    """Expand rows of words into `num_bits` booleans each."""
    return (words.unsqueeze(-1) & _bit_values(words.device)).flatten(1)[:, :num_bits] != 0


def pack_bits(bits: Tensor) -> Tensor:
    """Pack rows of booleans into words."""
    if spare := -bits.shape[1] % WORD_BITS:
        bits = torch.cat((bits, bits.new_zeros(len(bits), spare)), dim=1)
    values = bits.unflatten(1, (-1, WORD_BITS)).int().mul_(_bit_values(bits.device))
    return values.sum(-1, dtype=torch.int32)


@functools.cache
def _bit_values(device: torch.device) -> Tensor:
    values = [1 << place for place in range(WORD_BITS - 1)] + [-(2**31)]
    return torch.tensor(values, dtype=torch.int32, device=device)
