"""From rows of logits to tokens. R is rows and V the vocabulary."""

from collections.abc import Iterator

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.contract import expect
from vllm_ascend_sfa.ops.limits import Limit, at_most
from vllm_ascend_sfa.ops.operator import Kernel, Operator, Portable, Vendor
from vllm_ascend_sfa.ops.sampling import cases, kernels, portable, vendor
from vllm_ascend_sfa.ops.sampling.arguments import Cuts, Odds
from vllm_ascend_sfa.ops.shapes import OperatorShapes


def _keep_top_tokens(top_p: Tensor, top_k: Tensor, logits: Tensor, cuts: Cuts) -> None:
    """A copy of logits [R, V] with -inf for all but each row's top tokens.

    Those are its `top_k` largest, and of these the fewest whose mass reaches `top_p`. Ties at the
    cut go to the lowest token ids, so that no row depends on its neighbours.
    """
    expect("logits", logits, len(logits), logits.shape[1], dtype=torch.float32)
    expect("top_k", top_k, len(logits), dtype=torch.int32)
    expect("top_p", top_p, len(logits), dtype=torch.float32)


def _draw_tokens(
    logits: Tensor,
    requests: Tensor,
    positions: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    use_fp64: bool = False,
) -> None:
    """For each row of logits [R, V], the first token with the largest logit plus Gumbel noise.

    `requests` gives a row's entry in `temperature` and `seeds`. The noise is vLLM's, a function
    of seed, position and token. The temperature is not applied: a row with 0 gets no noise. A row
    that holds NaN gives any token.
    """
    expect("requests", requests, len(logits), dtype=torch.int64)
    expect("positions", positions, len(logits), dtype=torch.int64)
    expect("temperature", temperature, len(seeds), dtype=torch.float32)
    expect("seeds", seeds, len(seeds), dtype=torch.int64)
    if use_fp64 and not logits.is_cpu:
        raise ValueError("fp64 noise needs a CPU")


def _accept_drafts(
    chosen: Tensor, inputs: Tensor, starts: Tensor, width: int, odds: Odds | None = None
) -> None:
    """Each request's tokens [requests, width] in int64, and how many count, in int32.

    Request r has the 1 to `width` rows `starts[r]:starts[r + 1]`. A row's draft is the input token
    of the request's next row, and is absent if negative. The row accepts a draft that equals its
    `chosen` token, or with `odds` one whose chance exceeds vLLM's acceptance noise. The tokens are
    the drafts up to the first row that accepts none, and from there on that row's chosen token.
    """
    rows = len(chosen)
    expect("chosen", chosen, rows, dtype=torch.int64)
    expect("inputs", inputs, rows, dtype=torch.int32)
    expect("starts", starts, len(starts), dtype=torch.int32)
    if odds is not None:
        expect("chances", odds.chances, rows, dtype=torch.float32)
        expect("seeds", odds.seeds, rows, dtype=torch.int64)
        expect("positions", odds.positions, rows, dtype=torch.int64)


def _vendor_limits(shapes: OperatorShapes, chip: str) -> Iterator[Limit]:
    yield at_most("the vocabulary", shapes.vocab_size, 2**20)


KEEP_TOP_TOKENS = Operator(
    "keep_top_tokens",
    _keep_top_tokens,
    (
        # The vendor's own test has our order of ties, but its document names none.
        Vendor(
            vendor.keep_top_tokens,
            meant_for=lambda shapes, chip: chip != "950",  # The vendor offers none there.
            limits=[_vendor_limits],
            doubt=lambda shapes: "tie order",
        ),
        Portable(portable.keep_top_tokens),
    ),
    cases.keep_top_tokens,
)
DRAW_TOKENS = Operator(
    "draw_tokens",
    _draw_tokens,
    (Kernel(kernels.draw_tokens), Portable(portable.draw_tokens)),
    cases.draw_tokens,
)
ACCEPT_DRAFTS = Operator(
    "accept_drafts",
    _accept_drafts,
    (Kernel(kernels.accept_drafts), Portable(portable.accept_drafts)),
    cases.accept_drafts,
    used=lambda shapes: shapes.draft_tokens,
)
OPERATORS = KEEP_TOP_TOKENS, DRAW_TOKENS, ACCEPT_DRAFTS
