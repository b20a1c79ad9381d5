"""Ragged batches and masked writes, with shapes that the host knows in advance."""

import torch
from torch import Tensor


def arange_like(length: int, like: Tensor) -> Tensor:
    return torch.arange(length, dtype=like.dtype, device=like.device)


def locate_items(starts: Tensor, num_reqs: int, num_items: int) -> tuple[Tensor, Tensor, Tensor]:
    """Assign each of `num_items` items to a request; request r owns `starts[r]:starts[r + 1]`.

    Returns the item's request, its offset in that request, and whether it has a request at all.
    Items beyond the batch get the last request, so that the result is always safe to index with.
    """
    items = arange_like(num_items, starts)
    owner = torch.searchsorted(starts[1 : num_reqs + 1], items, right=True)
    in_batch = owner < num_reqs
    owner.clamp_(max=num_reqs - 1)
    return owner, items - starts[owner], in_batch


def store_where(target: Tensor, index: tuple[Tensor, ...], values: Tensor, mask: Tensor) -> None:
    """`target[index] = values` for the entries in `mask`, on an integer tensor.

    An entry outside the mask may share its index with one inside. Writing the old value back
    would race with the real write, and adding a difference of zero does not.
    """
    difference = (values.to(target.dtype) - target[index]) * mask
    target.index_put_(index, difference, accumulate=True)


def ban_tokens(logits: Tensor, token_ids: Tensor, mask: Tensor) -> None:
    """Set `logits[r, token_ids[r, j]]` to -inf where `mask[r, j]`. Unknown ids are ignored."""
    token_ids = torch.where(mask & (token_ids < logits.shape[1]), token_ids, -1)
    # Unused entries repeat one of the row's bans. A row without any rewrites its first logit.
    repeated = token_ids.amax(dim=1, keepdim=True)
    columns = torch.where(token_ids >= 0, token_ids, repeated.clamp(min=0)).long()
    values = logits[:, :1].masked_fill(repeated >= 0, -torch.inf)
    logits.scatter_(1, columns, values.expand_as(columns))
