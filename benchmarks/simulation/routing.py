"""Each token's experts, by the name of a routing. Where some are busier, the first are."""

from collections.abc import Callable

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.shapes import Routing


def _even(tokens: int, experts: int, routing: Routing, random: torch.Generator) -> Tensor:
    """The experts are shuffled and dealt out, again and again, within a token's limit of groups."""
    deals, groups = -(-tokens * routing.top_k // experts), routing.num_groups
    group_order = torch.rand(deals, groups, generator=random).argsort()
    packs = torch.arange(experts).view(groups, -1)[group_order]
    packs = packs.view(-1, experts // groups * routing.top_groups)
    shuffled = packs.gather(1, torch.rand(packs.shape, generator=random).argsort())
    return shuffled.view(-1, routing.top_k)[:tokens]


def _apart(tokens: int, experts: int, routing: Routing, random: torch.Generator) -> Tensor:
    """Even too, but no two of a token's experts are on one rank."""
    return (
        torch.arange(tokens)[:, None] + torch.arange(0, experts, experts // routing.top_k)
    ) % experts


def _skewed(tokens: int, experts: int, routing: Routing, random: torch.Generator) -> Tensor:
    popularity = torch.arange(1.0, experts + 1).rsqrt().expand(tokens, experts)
    return torch.multinomial(popularity, routing.top_k, generator=random)


def _same(tokens: int, experts: int, routing: Routing, random: torch.Generator) -> Tensor:
    return torch.arange(routing.top_k).expand(tokens, -1)


_ROUTINGS: dict[str, Callable[[int, int, Routing, torch.Generator], Tensor]] = {
    "even": _even,
    "apart": _apart,
    "skewed": _skewed,
    "same": _same,
}


def choices(name: str, tokens: int, experts: int, routing: Routing) -> Tensor:
    return _ROUTINGS[name](tokens, experts, routing, torch.Generator().manual_seed(0))
