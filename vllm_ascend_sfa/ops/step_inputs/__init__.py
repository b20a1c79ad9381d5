"""The integer work around a model's step: its inputs, its slots, and the state that it advances.

A batch has R requests. Request r has the tokens `starts[r]:starts[r + 1]` and the logits
`logit_starts[r]:logit_starts[r + 1]`, and its state lies in row `rows[r]` of tables with S rows.
Tokens past `starts[R]` are padding. Requests without a token come last, and name no block.
Everything is written in place, and what a contract does not mention stays as it was.
"""

from collections.abc import Callable
from typing import ParamSpec

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.contract import expect
from vllm_ascend_sfa.ops.operator import Kernel, Operator, Portable
from vllm_ascend_sfa.ops.step_inputs import cases, portable

P = ParamSpec("P")


def _place_tokens(
    computed: Tensor, rows: Tensor, starts: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    """Number each request's tokens on from `computed` [S]. Store its length; later rows get 0."""
    _expect_ragged(rows, starts, lengths)


def _feed_prompts(
    history: Tensor,
    prefill_len: Tensor,
    computed: Tensor,
    rows: Tensor,
    starts: Tensor,
    input_ids: Tensor,
    upcoming: Tensor,
) -> None:
    """Give each request that is still in its prompt its next tokens from `history` [S, max length].

    The A tokens after those go to `upcoming` [A, S], with 0 past the end of the prompt.
    """
    _expect_ragged(rows, starts)
    expect("upcoming", upcoming, len(upcoming), len(history))


def _feed_tokens(
    last_sampled: Tensor,
    drafts: Tensor,
    prefill_len: Tensor,
    rows: Tensor,
    starts: Tensor,
    lengths: Tensor,
    logit_starts: Tensor,
    input_ids: Tensor,
    scored: Tensor,
) -> None:
    """List in `scored` the tokens that need logits, which are the last of each request.

    Where they lie past the prompt, they become `last_sampled` [S] and then the `drafts` [S, K].
    """
    _expect_ragged(rows, starts, lengths)
    _expect_ragged(rows, logit_starts)
    expect("last_sampled", last_sampled, len(prefill_len))


def _find_slots(
    table: Tensor,
    rows: Tensor,
    starts: Tensor,
    positions: Tensor,
    slots: Tensor,
    page_size: int,
    dcp_size: int,
    dcp_rank: int,
    interleave: int,
) -> None:
    """Fill `slots` with each token's row in a cache whose pages `table` [S, columns] lists.

    The slot is -1 for padding, for a request whose row is -1, in the null page, and for a position
    that another DCP rank stores. `positions` may end before the padding does.
    """
    _expect_ragged(rows, starts)
    if len(positions) > len(slots):
        raise ValueError(f"{len(positions)} positions do not fit in {len(slots)} slots")


def _list_logits(rows: Tensor, logit_starts: Tensor, owners: Tensor, offsets: Tensor) -> None:
    """For each row of logits, its request's row in `owners` and its place there in `offsets`."""
    _expect_ragged(rows, logit_starts)
    expect("offsets", offsets, len(owners))


def _read_scored(
    input_ids: Tensor,
    positions: Tensor,
    prefill_len: Tensor,
    scored: Tensor,
    owners: Tensor,
    offsets: Tensor,
    scored_ids: Tensor,
    scored_positions: Tensor,
) -> None:
    """The id and the position of each token in `scored`, given what `list_logits` says of it.

    The drafts of a request whose first such token is in the prompt are placeholders, and get -1.
    """
    for name, each in (("owners", owners), ("offsets", offsets), ("scored_ids", scored_ids)):
        expect(name, each, len(scored))


def _count_drafts(
    drafts: Tensor, rows: Tensor, logit_starts: Tensor, drafted: Tensor, verified: Tensor
) -> None:
    """How many of each request's `drafts` [S, K] are not -1, and how many of those have logits."""
    _expect_ragged(rows, logit_starts)
    expect("drafted", drafted, len(rows))
    expect("verified", verified, len(rows))


def _count_rejected(
    num_sampled: Tensor,
    prefill_len: Tensor,
    rows: Tensor,
    lengths: Tensor,
    logit_starts: Tensor,
    num_rejected: Tensor,
) -> None:
    """Count the logits that gave no token. In the midst of a prefill, both counts become 0."""
    _expect_ragged(rows, logit_starts, lengths)
    expect("num_sampled", num_sampled, len(rows), dtype=torch.int32)
    expect("num_rejected", num_rejected, len(rows), dtype=torch.int32)


def _commit_tokens(
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    rows: Tensor,
    starts: Tensor | None,
    computed: Tensor,
    last_sampled: Tensor,
    history: Tensor,
    total_len: Tensor,
    token_counts: Tensor | None,
) -> None:
    """Add the first `num_sampled` of `sampled` [R, K + 1] to the state. Row -1 is skipped.

    They join `history` [S, max length], as far as it reaches, and `token_counts` [S, vocabulary].
    `computed` loses the rejected tokens and, given `starts`, gains those of the step.
    """
    expect("num_sampled", num_sampled, len(rows))
    expect("num_rejected", num_rejected, len(rows))
    expect("last_sampled", last_sampled, len(history))


def _begin_drafts(
    target_ids: Tensor,
    target_positions: Tensor,
    target_starts: Tensor,
    target_lengths: Tensor,
    rows: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    last_sampled: Tensor,
    next_in_prompt: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    starts: Tensor,
    lengths: Tensor,
    last_tokens: Tensor,
) -> None:
    """The first draft step has the target's batch, with the token that follows each position.

    That is `last_sampled` [S] or `next_in_prompt` [S] at a request's last accepted token, whose
    place goes to `last_tokens`. Rejected tokens stay as they were. Later rows become empty.
    """
    _expect_ragged(rows, target_starts, target_lengths)
    expect("target_positions", target_positions, len(target_ids))
    expect("starts", starts, len(lengths) + 1)
    expect("last_tokens", last_tokens, len(lengths))


def _narrow_drafts(
    tokens: Tensor,
    target_lengths: Tensor,
    num_rejected: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    noise_positions: Tensor,
    starts: Tensor,
    lengths: Tensor,
    max_len: int,
) -> None:
    """The second draft step has one of `tokens` [R] for each request, after its accepted ones.

    Both kinds of position move on by one. Lengths stop at `max_len`, and positions before it. Rows
    past the batch become empty.
    """
    expect("starts", starts, len(lengths) + 1)


def _advance_drafts(
    tokens: Tensor,
    step: Tensor,
    max_len: Tensor,
    drafts: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    noise_positions: Tensor,
    lengths: Tensor,
) -> None:
    """Store `tokens` [R] in column `step` of `drafts`. Unless that is the last, move on by them."""
    expect("step", step)
    expect("max_len", max_len)


def _expect_ragged(rows: Tensor, starts: Tensor, lengths: Tensor | None = None) -> None:
    if len(starts) <= len(rows) or (lengths is not None and len(lengths) < len(rows)):
        raise ValueError(f"starts and lengths must cover {len(rows)} requests")


def _operator(
    contract: Callable[P, None], run: Callable[P, None], for_drafts: bool = False
) -> Operator[P, None]:
    """The operator, its cases and its kernel all have the portable function's name."""
    name = run.__name__

    def launch(*args: P.args, **kwargs: P.kwargs) -> None:
        getattr(torch.ops.ascend_sfa, name)(*args, **kwargs)

    return Operator(
        name,
        contract,
        (Kernel(launch), Portable(run)),
        getattr(cases, name),
        used=lambda shapes: shapes.draft_tokens or not for_drafts,
    )


PLACE_TOKENS = _operator(_place_tokens, portable.place_tokens)
FEED_PROMPTS = _operator(_feed_prompts, portable.feed_prompts)
FEED_TOKENS = _operator(_feed_tokens, portable.feed_tokens)
FIND_SLOTS = _operator(_find_slots, portable.find_slots)
COUNT_REJECTED = _operator(_count_rejected, portable.count_rejected)
COMMIT_TOKENS = _operator(_commit_tokens, portable.commit_tokens)
LIST_LOGITS = _operator(_list_logits, portable.list_logits, for_drafts=True)
READ_SCORED = _operator(_read_scored, portable.read_scored, for_drafts=True)
COUNT_DRAFTS = _operator(_count_drafts, portable.count_drafts, for_drafts=True)
BEGIN_DRAFTS = _operator(_begin_drafts, portable.begin_drafts, for_drafts=True)
NARROW_DRAFTS = _operator(_narrow_drafts, portable.narrow_drafts, for_drafts=True)
ADVANCE_DRAFTS = _operator(_advance_drafts, portable.advance_drafts, for_drafts=True)
OPERATORS = (
    PLACE_TOKENS,
    FEED_PROMPTS,
    FEED_TOKENS,
    FIND_SLOTS,
    COUNT_REJECTED,
    COMMIT_TOKENS,
    LIST_LOGITS,
    READ_SCORED,
    COUNT_DRAFTS,
    BEGIN_DRAFTS,
    NARROW_DRAFTS,
    ADVANCE_DRAFTS,
)
