"""Batched torch, with a number of launches that does not depend on the batch."""

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.indexing import arange_like, find_owners, locate_items, store_where, take


def place_tokens(
    computed: Tensor, rows: Tensor, starts: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    count = len(rows)
    before = take(computed, rows)
    torch.add(before, starts[: count + 1].diff(), out=lengths[:count])
    lengths[count:].zero_()

    if len(positions) == count:  # Every request has a token, so here each has just one.
        positions.copy_(before)
        return
    items = arange_like(len(positions), starts)
    owner, offset = locate_items(starts, count, items)
    _overwrite(positions, offset.add_(take(before, owner)), items < starts[count])


def feed_prompts(
    history: Tensor,
    prefill_len: Tensor,
    computed: Tensor,
    rows: Tensor,
    starts: Tensor,
    input_ids: Tensor,
    upcoming: Tensor,
) -> None:
    count, last_column = len(rows), history.shape[1] - 1
    before, prefill_end = take(computed, rows), take(prefill_len, rows)
    is_prefilling = before < prefill_end

    items = arange_like(len(input_ids), starts)
    owner, offset = locate_items(starts, count, items)
    tokens = history[take(rows, owner), offset.add_(take(before, owner)).clamp_(max=last_column)]
    is_prompt = (items < starts[count]) & take(is_prefilling, owner)
    torch.where(is_prompt, tokens, input_ids, out=input_ids)

    chunk_end = before + starts[: count + 1].diff()
    for distance, by_state in enumerate(upcoming):
        ahead = chunk_end + distance if distance else chunk_end
        tokens = history[rows, ahead.clamp(max=last_column)] * (ahead < prefill_end)
        by_state[rows] = torch.where(is_prefilling, tokens, take(by_state, rows))


def feed_tokens(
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
    count = len(rows)
    ends = starts[1 : count + 1]
    num_generated = lengths[:count] - take(prefill_len, rows)
    tokens = take(last_sampled, rows)

    if len(scored) == count:
        scored.copy_(ends - 1)
        is_generated = num_generated > 0
    else:
        owner, offset = locate_items(logit_starts, count, arange_like(len(scored), logit_starts))
        num_logits = take(logit_starts[: count + 1].diff(), owner)
        scored.copy_(take(ends, owner) - num_logits + offset)
        is_draft = offset > 0
        # The token before the drafts can still be the prompt's last.
        is_generated = take(num_generated, owner) >= num_logits.masked_fill_(is_draft, 1)
        drafted = drafts[take(rows, owner), offset.sub_(1).clamp_(min=0)]
        tokens = torch.where(is_draft, drafted, take(tokens, owner))

    fed = torch.where(is_generated, tokens.to(input_ids.dtype), take(input_ids, scored))
    input_ids[scored] = fed


def find_slots(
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
    count, columns = len(rows), table.shape[1]
    local, rows = positions.int(), rows.int()
    if len(positions) == count:  # The requests that have a token have just one.
        skipped = rows < 0
    else:
        items = arange_like(len(positions), starts)
        rows = take(rows, find_owners(starts, count, items))
        skipped = (rows < 0) | (items >= starts[count])
    if dcp_size > 1:
        # A2 and A3 may round an int32 remainder.
        run = local // interleave
        turn = run // dcp_size
        skipped |= run - turn * dcp_size != dcp_rank
        local = local + (turn - run) * interleave

    # Padding keeps the positions of earlier steps.
    column = local // page_size
    entries = column.clamp(0, columns - 1).add_(rows * columns).masked_fill_(skipped, 0)
    pages = take(table.view(-1), entries)
    skipped |= pages <= 0
    slots[: len(local)] = pages.sub_(column).mul_(page_size).add_(local).masked_fill_(skipped, -1)
    if len(local) < len(slots):
        slots[len(local) :].fill_(-1)


def list_logits(rows: Tensor, logit_starts: Tensor, owners: Tensor, offsets: Tensor) -> None:
    items = arange_like(len(owners), logit_starts)
    owner = find_owners(logit_starts, len(rows), items)
    torch.index_select(rows, 0, owner, out=owners)
    torch.sub(items, take(logit_starts, owner), out=offsets)


def read_scored(
    input_ids: Tensor,
    positions: Tensor,
    prefill_len: Tensor,
    scored: Tensor,
    owners: Tensor,
    offsets: Tensor,
    scored_ids: Tensor,
    scored_positions: Tensor,
) -> None:
    torch.index_select(input_ids, 0, scored, out=scored_ids)
    torch.index_select(positions, 0, scored, out=scored_positions)
    starts_in_prompt = scored_positions - offsets < take(prefill_len, owners)
    scored_ids.masked_fill_(starts_in_prompt & (offsets > 0), -1)


def count_drafts(
    drafts: Tensor, rows: Tensor, logit_starts: Tensor, drafted: Tensor, verified: Tensor
) -> None:
    torch.sum(take(drafts, rows) != -1, 1, dtype=drafted.dtype, out=drafted)
    torch.minimum(logit_starts[: len(rows) + 1].diff() - 1, drafted, out=verified)


def count_rejected(
    num_sampled: Tensor,
    prefill_len: Tensor,
    rows: Tensor,
    lengths: Tensor,
    logit_starts: Tensor,
    num_rejected: Tensor,
) -> None:
    count = len(rows)
    is_mid_prefill = lengths[:count] < take(prefill_len, rows)
    torch.sub(logit_starts[: count + 1].diff(), num_sampled, out=num_rejected)
    num_sampled.masked_fill_(is_mid_prefill, 0)
    num_rejected.masked_fill_(is_mid_prefill, 0)


def commit_tokens(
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
    is_live = rows >= 0
    rows = rows.clamp(min=0)
    count = (num_sampled * is_live).unsqueeze(1)
    offsets = arange_like(sampled.shape[1], count)
    is_sampled = offsets < count
    cell_rows = rows.unsqueeze(1).expand_as(is_sampled)

    columns = take(total_len, rows).unsqueeze(1) + offsets
    max_len = history.shape[1]
    fits = is_sampled & (columns < max_len)
    store_where(history, (cell_rows, columns.clamp_(max=max_len - 1)), sampled, fits)
    last = sampled
    if sampled.shape[1] > 1:
        last = sampled.gather(1, (count - 1).clamp_(min=0).long())
    store_where(last_sampled.unsqueeze(1), (rows,), last, is_sampled[:, :1])
    total_len.index_put_((rows,), count.view(-1), accumulate=True)

    if token_counts is not None:
        bins = sampled.clamp(0, token_counts.shape[1] - 1)
        token_counts.index_put_((cell_rows, bins), is_sampled.int(), accumulate=True)

    query_len = 0 if starts is None else starts[: len(rows) + 1].diff()
    advance = torch.where(is_live, query_len - num_rejected, 0).to(computed.dtype)
    computed.index_put_((rows,), advance, accumulate=True)


def begin_drafts(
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
    count = len(rows)
    bounds = target_starts[: count + 1]
    last = (bounds[1:] - num_rejected[:count]).sub_(1)
    has_sampled = num_sampled[:count] > 0
    following = torch.where(has_sampled, take(last_sampled, rows).int(), take(next_in_prompt, rows))

    items = arange_like(len(target_ids), bounds)
    owner = find_owners(bounds, count, items)
    own_last = take(last, owner)
    tokens = torch.where(items == own_last, take(following, owner), target_ids.roll(-1))
    is_accepted = items <= own_last
    _overwrite(input_ids, tokens, is_accepted)
    _overwrite(positions, target_positions, is_accepted)

    starts[:count] = bounds[:-1]
    starts[count:] = bounds[-1:]
    lengths[:count] = target_lengths[:count]
    lengths[count:].zero_()
    last_tokens[:count] = last
    last_tokens[count:].zero_()


def narrow_drafts(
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
    count = len(tokens)
    input_ids[:count] = tokens
    noise_positions[:count].add_(1)
    positions[:count].add_(1).clamp_(max=max_len - 1)
    accepted = torch.sub(target_lengths[:count], num_rejected[:count], out=lengths[:count])
    accepted.add_(1).clamp_(max=max_len)
    lengths[count:].zero_()
    torch.arange(len(starts), out=starts).clamp_(max=count)


def advance_drafts(
    tokens: Tensor,
    step: Tensor,
    max_len: Tensor,
    drafts: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    noise_positions: Tensor,
    lengths: Tensor,
) -> None:
    count, num_steps = len(tokens), drafts.shape[1]
    _overwrite(drafts, tokens.unsqueeze(1), arange_like(num_steps, step) == step)
    goes_on = step < num_steps - 1
    _overwrite(input_ids, tokens, goes_on)
    noise_positions[:count].add_(goes_on)
    _overwrite(positions, torch.minimum(positions[:count] + 1, max_len - 1), goes_on)
    _overwrite(lengths, torch.minimum(lengths[:count] + 1, max_len), goes_on)


def _overwrite(buffer: Tensor, values: Tensor, mask: Tensor) -> None:
    """Copy `values` to the head of `buffer`, where `mask` is set."""
    head = buffer[: len(values)]
    torch.where(mask, values.to(head.dtype), head, out=head)
