"""Ragged batches and masked writes, with shapes that the host knows in advance.

On A2 and A3 these run on the AI-CPU, so the plugin avoids them: `searchsorted`, shifts,
indices of unequal shapes, and `masked_fill`, `cumsum`, `scatter` or `index_put_` in int64.
"""

import torch
from torch import Tensor


def arange_like(length: int, like: Tensor) -> Tensor:
    return torch.arange(length, dtype=like.dtype, device=like.device)


def take(source: Tensor, index: Tensor) -> Tensor:
    """`source[index]` for a vector of indices that are not negative, in one launch and not two."""
    return source.index_select(0, index)


def take_cells(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`table[rows, columns]` for indices that broadcast."""
    return table[torch.broadcast_tensors(rows, columns)]


def find_owners(starts: Tensor, num_reqs: int, items: Tensor) -> Tensor:
    """Each item's request, where request r owns `starts[r]:starts[r + 1]`.

    Items beyond the batch get the last request, so that the result is always safe to index with.
    """
    if num_reqs == 1:
        return torch.zeros_like(items)
    return (starts[1:num_reqs].unsqueeze(1) <= items).sum(dim=0, dtype=torch.int32)


def locate_items(starts: Tensor, num_reqs: int, items: Tensor) -> tuple[Tensor, Tensor]:
    """Each item's request, and its offset in that request."""
    owner = find_owners(starts, num_reqs, items)
    return owner, items - take(starts, owner)


def store_where(target: Tensor, index: tuple[Tensor, ...], values: Tensor, mask: Tensor) -> None:
    """`target[index] = values` for the entries in `mask`, on an integer table.

    An entry outside the mask may share its index with one inside. Writing the old value back
    would race with the real write, and adding a difference of zero does not. An int64 table is
    written as pairs of int32, so it takes only an index of rows.
    """
    words = target.view(torch.int32)
    values = values.to(target.dtype).contiguous().view(torch.int32)
    words.index_put_(index, (values - words[index]).mul_(mask), accumulate=True)


def ban_tokens(logits: Tensor, token_ids: Tensor, mask: Tensor) -> None:
    """Set `logits[r, token_ids[r, j]]` to -inf where `mask[r, j]`. Unknown ids are ignored."""
    token_ids = torch.where(mask & (token_ids < logits.shape[1]), token_ids, -1)
    # Unused entries repeat one of the row's bans. A row without any rewrites its first logit.
    repeated = token_ids.amax(dim=1, keepdim=True)
    columns = torch.where(token_ids >= 0, token_ids, repeated.clamp(min=0)).long()
    values = logits[:, :1].masked_fill(repeated >= 0, -torch.inf)
    logits.scatter_(1, columns, values.expand_as(columns))
