"""Gives each layer of a transformers model its own attention window, as a mask."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from vllm_ascend_sfa.tools.reference.precision import Precision


def add_windows(model: PreTrainedModel, precision: Precision) -> None:
    """The model must use SDPA: its masks are boolean, and a row with no key left gives zeros."""
    for index, layer in enumerate(model.model.layers):
        if window := precision.window(index):
            attention = layer.self_attn
            attention.register_forward_pre_hook(partial(_narrow_mask, window), with_kwargs=True)
            if attention.indexer is not None:
                attention.indexer.register_forward_hook(_replace_masked_picks)


def _narrow_mask(
    window: int, _module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]
) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
    mask = kwargs["attention_mask"]
    inside = torch.arange(mask.shape[-1]) > _query_positions(mask) - window
    return args, kwargs | {"attention_mask": mask & inside}


def _replace_masked_picks(_module: nn.Module, args: tuple[Tensor, ...], picks: Tensor) -> Tensor:
    """A window below the top-k makes transformers fill up with keys outside it.

    A layer that reuses the picks under a wider window would see those. The query's own position
    is then among the picks already, so repeating it adds nothing.
    """
    mask = args[3]
    return picks.where(mask.gather(-1, picks.long()), _query_positions(mask).to(picks.dtype))


def _query_positions(mask: Tensor) -> Tensor:
    queries, keys = mask.shape[-2:]
    return torch.arange(keys - queries, keys)[:, None]
