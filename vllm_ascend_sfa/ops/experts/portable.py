"""Mixture of experts with fixed shapes.

Tokens are sorted by expert into equal tiles, and each tile is multiplied by its own expert's
weights. The number of tiles is a bound that depends on shapes alone, so a graph can hold it.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend_sfa.cache.batch import segment_of_indices
from vllm_ascend_sfa.ops.linear.portable import per_token_product
from vllm_ascend_sfa.ops.matmul import bmm
from vllm_ascend_sfa.ops.shapes import Routing
from vllm_ascend_sfa.ops.weights import Int4Experts, Int8Experts, scales_from_bits, unpack_int4
from vllm_ascend_sfa.ops.workspace import tile_elements

Stack = TypeVar("Stack")


def route_experts(logits: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    scores = logits.float().sigmoid()
    ranking = scores + bias
    if routing.top_groups < routing.num_groups:
        groups = ranking.unflatten(1, (routing.num_groups, -1))
        strength = groups.topk(2).values.sum(-1)
        kept = strength.topk(routing.top_groups).indices
        groups.add_(torch.full_like(strength, -torch.inf).scatter_(1, kept, 0.0).unsqueeze(-1))
    experts = ranking.topk(routing.top_k).indices
    weights = scores.gather(1, experts)
    if routing.renormalise:
        weights /= weights.sum(-1, keepdim=True).add_(1e-20)
    return weights, experts.int()


def run_experts(
    x: Tensor, weights: Tensor, experts: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    def project(rows: Tensor, stack: Tensor, chosen: Tensor) -> Tensor:
        return bmm(rows, stack.index_select(0, chosen).mT)

    return run_in_tiles(x, weights, experts, gate_up, down, gate_up.shape, project)


def run_experts_w8a8(
    x: Tensor, weights: Tensor, experts: Tensor, gate_up: Int8Experts, down: Int8Experts
) -> Tensor:
    def project(rows: Tensor, stack: Int8Experts, chosen: Tensor) -> Tensor:
        values, scales = (each.index_select(0, chosen) for each in stack)
        return per_token_product(rows, values.mT, scales.unsqueeze(1))

    return run_in_tiles(x, weights, experts, gate_up, down, gate_up.values.shape, project)


def run_experts_w4a8(
    x: Tensor, weights: Tensor, experts: Tensor, gate_up: Int4Experts, down: Int4Experts
) -> Tensor:
    def project(rows: Tensor, stack: Int4Experts, chosen: Tensor) -> Tensor:
        values = unpack_int4(stack.values.index_select(0, chosen))
        scales = scales_from_bits(stack.scales.index_select(0, chosen))
        return per_token_product(rows, values, scales)

    shape = (*gate_up.corrections.shape, x.shape[1])
    return run_in_tiles(x, weights, experts, gate_up, down, shape, project)


def run_in_tiles(
    x: Tensor,
    weights: Tensor,
    experts: Tensor,
    gate_up: Stack,
    down: Stack,
    gate_up_shape: Sequence[int],
    project: Callable[[Tensor, Stack, Tensor], Tensor],
) -> Tensor:
    """`project` multiplies tiles [n, rows, K] by the matrices of a stack's experts [n]."""
    num_experts, width, hidden = gate_up_shape
    # Each expert wastes less than a tile, so a quarter of the mean load bounds the waste to 25%.
    tile_rows = max(experts.numel() // (4 * num_experts), 1)
    rows, tile_experts = _place_in_tiles(experts.view(-1), num_experts, tile_rows)
    num_rows = tile_experts.shape[0] * tile_rows

    tokens = torch.arange(experts.numel(), dtype=torch.int32, device=x.device) // experts.shape[1]
    row_tokens = tokens.new_zeros(num_rows + 1).scatter_(0, rows, tokens)
    row_tokens = row_tokens[:num_rows].view(-1, tile_rows)
    results = x.new_empty(num_rows + 1, hidden)
    results[num_rows].zero_()
    tiles = results[:num_rows].view(-1, tile_rows, hidden)

    step = max(tile_elements(x.device) // ((width + tile_rows) * hidden), 1)
    for start in range(0, tile_experts.shape[0], step):
        group = slice(start, start + step)
        inputs = x.index_select(0, row_tokens[group].view(-1)).view(-1, tile_rows, hidden)
        gate, up = project(inputs, gate_up, tile_experts[group]).chunk(2, -1)
        tiles[group] = project(F.silu(gate).mul_(up), down, tile_experts[group])

    routed = results.index_select(0, rows).view(*experts.shape, hidden)
    return (routed * weights.unsqueeze(-1)).sum(1).to(x.dtype)


def _place_in_tiles(experts: Tensor, num_experts: int, tile_rows: int) -> tuple[Tensor, Tensor]:
    """The row of each choice, and the expert of each tile. Id -1 gets the row after the last.

    A2 and A3 keep sums and scatters on the AI Core only in int32, and sorts only in floats.
    """
    choices = experts.shape[0]
    num_tiles = (choices + min(num_experts, choices) * (tile_rows - 1)) // tile_rows
    # The choices of other ranks form a last group, so that they move no one else's rows.
    groups = experts.masked_fill(experts < 0, num_experts)
    loads = groups.new_zeros(num_experts + 1).scatter_add_(0, groups, torch.ones_like(groups))
    tiles = (loads + (tile_rows - 1)) // tile_rows
    tile_ends = tiles.cumsum(0, dtype=torch.int32)
    shifts = (tile_ends - tiles) * tile_rows - (loads.cumsum(0, dtype=torch.int32) - loads)

    places = torch.arange(choices, dtype=torch.int32, device=experts.device)
    if choices > 1:  # a sort of one element would run on the AI-CPU
        places = torch.empty_like(places).scatter_(0, groups.float().sort().indices, places)
    rows = places.add_(shifts.index_select(0, groups))
    rows.masked_fill_(experts < 0, num_tiles * tile_rows)
    return rows, segment_of_indices(tile_ends, num_tiles).clamp_(max=num_experts - 1)
