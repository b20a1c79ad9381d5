"""Groups of arguments of the sampling operators."""

from typing import NamedTuple

import numpy as np
from torch import Tensor


class Cuts(NamedTuple):
    """What the host knows of a batch's `top_k` and `top_p`, which bounds the work."""

    largest_k: int  # of those below the vocabulary's size, or 0 without any
    has_top_p: bool
    has_top_p_alone: bool  # in a row without a top-k
    has_whole_rows: bool  # with neither

    @classmethod
    def of(cls, top_k: np.ndarray, top_p: np.ndarray, vocab_size: int) -> "Cuts":
        has_k, has_p = top_k < vocab_size, top_p < 1
        return cls(
            largest_k=int(top_k[has_k].max(initial=0)),
            has_top_p=bool(has_p.any()),
            has_top_p_alone=bool((has_p & ~has_k).any()),
            has_whole_rows=not (has_p | has_k).all(),
        )


class Odds(NamedTuple):
    """For each row: the chance that it accepts its draft, and what fixes the random number."""

    chances: Tensor
    seeds: Tensor
    positions: Tensor
