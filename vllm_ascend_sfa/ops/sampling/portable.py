"""Truncation, the draw and the verification of drafts in torch, with nothing for the AI-CPU."""

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.sampling.arguments import Cuts, Odds
from vllm_ascend_sfa.ops.sampling.noise import acceptance_noise, gumbel_noise
from vllm_ascend_sfa.ops.sampling.tiles import in_order_by_tiles

_BLOCK = 256


def keep_top_tokens(top_p: Tensor, top_k: Tensor, logits: Tensor, cuts: Cuts) -> Tensor:
    # Only top-p without top-k needs the whole vocabulary in order.
    width = logits.shape[1] if cuts.has_top_p_alone else max(cuts.largest_k, 1)

    def truncate(rows: slice) -> Tensor:
        k = top_k[rows, None] if cuts.largest_k else None
        return _truncate(logits[rows], width, k, top_p[rows, None] if cuts.has_top_p else None)

    return in_order_by_tiles(logits, width, truncate)


def _truncate(logits: Tensor, width: int, top_k: Tensor | None, top_p: Tensor | None) -> Tensor:
    vocab_size = logits.shape[1]
    if width < vocab_size:
        largest = logits.topk(width, dim=1).values
    else:  # Only a 950 turns a top-k of everything into a sort by itself.
        largest = logits.sort(dim=1, descending=True).values

    token_ids = torch.arange(vocab_size, dtype=torch.int32, device=logits.device)
    num_kept = token_ids.new_full((len(logits), 1), vocab_size) if top_k is None else top_k
    if top_p is not None:
        candidates = largest
        if top_k is not None:
            candidates = largest.masked_fill(token_ids[:width] >= top_k, -torch.inf)
        nucleus = _first_reaching(candidates.softmax(dim=1), top_p) + 1
        num_kept = torch.where(top_p < 1, torch.minimum(nucleus, num_kept), num_kept)

    cut = largest.gather(1, num_kept.clamp(max=width).long() - 1)
    cut.masked_fill_(num_kept >= vocab_size, -torch.inf)
    num_ties_kept = num_kept - (largest > cut).sum(dim=1, keepdim=True, dtype=torch.int32)
    is_tied = logits == cut
    last_kept = _first_reaching(is_tied.float(), num_ties_kept.float())
    is_surplus = is_tied.logical_and_(token_ids > last_kept)
    return logits.masked_fill(is_surplus.logical_or_(logits < cut), -torch.inf)


def _first_reaching(weights: Tensor, target: Tensor) -> Tensor:
    """The column at which each row's running sum reaches `target`, or one beyond the row.

    A2 and A3 have no quick running sum along a long row. So blocks are totalled, and running
    sums cross only the totals and the one block in which the target is reached.
    """
    if weights.shape[1] <= _BLOCK:
        return (weights.cumsum(dim=1) < target).sum(dim=1, keepdim=True, dtype=torch.int32)
    if spare := -weights.shape[1] % _BLOCK:
        weights = torch.nn.functional.pad(weights, (0, spare))
    blocks = weights.unflatten(1, (-1, _BLOCK))
    running = blocks.sum(dim=2)[:, :-1].cumsum(dim=1)
    is_passed = running < target
    block = is_passed.sum(dim=1, keepdim=True, dtype=torch.int32)
    passed = running.mul_(is_passed).amax(dim=1, keepdim=True)
    rows = torch.arange(len(blocks), dtype=torch.int32, device=blocks.device)
    weights = blocks[rows, block.squeeze(1)]
    return _first_reaching(weights, target - passed).add_(block * _BLOCK)


def draw_tokens(
    logits: Tensor,
    requests: Tensor,
    positions: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    use_fp64: bool = False,
) -> Tensor:
    noise = gumbel_noise(seeds.index_select(0, requests), positions, logits.shape[1], use_fp64)
    is_random = temperature.index_select(0, requests) != 0
    return noise.mul_(is_random.unsqueeze(1)).add_(logits).argmax(dim=1)


def accept_drafts(
    chosen: Tensor, inputs: Tensor, starts: Tensor, width: int, odds: Odds | None = None
) -> tuple[Tensor, Tensor]:
    drafts = inputs.roll(-1).long()
    if odds is None:
        accepts = drafts == chosen
    else:
        accepts = (acceptance_noise(odds.seeds, odds.positions) < odds.chances) & (drafts >= 0)
    first, last = starts[:-1], starts[1:, None] - 1
    steps = torch.arange(width, dtype=torch.int32, device=starts.device)
    rows = torch.minimum(first.unsqueeze(1) + steps, last)
    stops = ~accepts[rows] | (rows == last)
    is_accepted = stops.cumsum(dim=1, dtype=torch.int32) == 0
    num_accepted = is_accepted.sum(dim=1, dtype=torch.int32)
    final = chosen.index_select(0, first + num_accepted)
    return torch.where(is_accepted, drafts[rows], final.unsqueeze(1)), num_accepted + 1
