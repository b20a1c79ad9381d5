"""What the experts' operators take and give. N is outputs, K inputs and E this rank's experts."""

from typing import NamedTuple

import torch
from torch import Tensor

# The vendor's 4-bit product subtracts this from every int8 activation.
_ACTIVATION_SHIFT = 8


class Held(NamedTuple):
    """Expert ids are below `num_ids`, and this rank's E experts have those from `first` on."""

    first: int
    num_ids: int


class Loads(NamedTuple):
    """Takes the place of the ids of rows that are already sorted by expert, one for each choice.

    Their results keep that order, and `row_of_choice` is empty.
    """

    counts: Tensor  # int64 [E]; the rows after their sum may hold anything


class SortedChoices(NamedTuple):
    """A row for each choice that is held, in the order of their ids."""

    labels: Tensor  # fp32: that of each row's token
    counts: Tensor  # int64: the rows of each id
    row_of_choice: Tensor  # int32 [T * top_k], or -1 for an id that is not held


class ExpertRows(NamedTuple):
    """Each choice's result, before its weight. A choice is one expert of one token."""

    rows: Tensor  # [T * top_k, H], in any order; those that no choice names may hold anything
    row_of_choice: Tensor  # int32 [T * top_k], or -1 for an expert of another rank


class Int4Weights(NamedTuple):
    values: Tensor  # int8 [E, K, N / 2]; an even output is the low half of its byte
    scales: Tensor  # int64 [E, N], holding the bits of an fp32
    corrections: Tensor  # fp32 [E, N], which give back what the activations' shift takes


def down_scale_dtype(dtype: torch.dtype) -> torch.dtype:
    """The only type that the vendor's grouped matmul takes for a result of `dtype`."""
    return dtype if dtype == torch.bfloat16 else torch.float32


def unpack_int4(packed: Tensor) -> Tensor:
    """fp32 [..., 2 * n] from bytes [..., n]. Arithmetic, because NPUs lack some bit shifts."""
    wide = packed.float()
    high = (wide / 16).floor_()
    low = wide.sub_(high, alpha=16)
    return torch.stack([low.sub_((low / 8).floor_(), alpha=16), high], -1).flatten(-2)


def int4_weights(packed: Tensor, scales: Tensor) -> Int4Weights:
    """From bytes [..., K, N / 2] and fp32 scales [..., N]."""
    corrections = _ACTIVATION_SHIFT * unpack_int4(packed).sum(-2) * scales
    return Int4Weights(packed, scales.view(torch.int32).long(), corrections)


def scales_from_bits(bits: Tensor) -> Tensor:
    return bits.int().view(torch.float32)
