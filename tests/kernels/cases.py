"""Arguments of the two int8 cache writes, and what the portable operators write for them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tests.kernels.kit import as_bytes
from vllm_ascend_sfa.ops.cache_write import portable as cache_write
from vllm_ascend_sfa.ops.cache_write.kernels import BOTH_PARITIES

INDEXER = "store_indexer_key"
MAIN = "store_latent"
KERNELS = (INDEXER, MAIN)
BLOCK_SIZE = 128


def make_arguments(
    kernel: str,
    slots: Tensor,
    num_slots: int,
    dtype: torch.dtype = torch.bfloat16,
    values: Tensor | None = None,
) -> list[Tensor]:
    """The operator's arguments. Caches start as noise, so a stray or missing write shows."""
    generator = torch.Generator().manual_seed(len(slots))

    def noise(rows: int, row_bytes: int) -> Tensor:
        return torch.randint(-128, 128, (rows, row_bytes), dtype=torch.int8, generator=generator)

    if values is None:
        tiles = (len(slots), 4 if kernel == MAIN else 1)
        spread = 10 ** torch.empty(*tiles, 1).uniform_(-4, 3, generator=generator)
        values = (torch.randn(*tiles, 128, generator=generator) * spread).flatten(1).to(dtype)
    if kernel == MAIN:
        # Any bit pattern, signalling NaNs included, must arrive unchanged.
        rope = noise(len(slots), 128).view(values.dtype)
        return [values, rope, slots, noise(num_slots, 656)]
    return [values, slots, noise(num_slots, 128), noise(num_slots, 2).view(torch.half).flatten()]


def plain_write(kernel: str, arguments: Sequence[Tensor]) -> list:
    """The kernel's own arguments, for a write without a norm or a rope."""
    if kernel == MAIN:
        return [*arguments[:2], None, None, None, *arguments[2:], None, None, 0.0, BOTH_PARITIES]
    return [arguments[0], None, None, None, None, *arguments[1:], 0.0, False]


def portable_result(kernel: str, arguments: Sequence[Tensor]) -> list[Tensor]:
    result = [tensor.clone() for tensor in arguments]
    (cache_write.write_main_c8 if kernel == MAIN else cache_write.write_indexer_c8)(*result)
    return result


def differing_bytes(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> int:
    pairs = zip(actual, expected, strict=True)
    return sum(int((as_bytes(a) != as_bytes(b)).sum()) for a, b in pairs)


def mixed_slots(num_tokens: int, num_slots: int, dtype: torch.dtype, seed: int = 0) -> Tensor:
    """Distinct slots in shuffled runs of 1 to 100, a fifth of them dead.

    Slot 0 is left out because the portable operators keep it for dead rows.
    """
    generator = torch.Generator().manual_seed(seed)
    lengths = (100 ** torch.rand(num_slots, generator=generator) ** 3).long()
    cuts = lengths.cumsum(0)
    runs = torch.arange(1, num_slots).tensor_split(cuts[cuts < num_slots - 1])
    order = torch.randperm(len(runs), generator=generator)
    slots = torch.cat([runs[index] for index in order])[:num_tokens]

    limits = torch.iinfo(dtype)
    dead = [-1, -1, -1, -2, num_slots, num_slots + 1, limits.max, limits.min]
    if dtype == torch.int64:
        # Their low 32 bits alone would make a live slot.
        dead += [2**32 + 1, -(2**32) + 2]
    choice = torch.tensor(dead)[torch.randint(len(dead), (num_tokens,), generator=generator)]
    is_dead = torch.rand(num_tokens, generator=generator) < 0.2
    return torch.where(is_dead, choice, slots).to(dtype)


def paged_slots(
    requests: Sequence[range], dcp_size: int = 1, interleave: int = 1
) -> tuple[Tensor, int]:
    """Rank 0's slots for each request's positions, over shuffled blocks, and the cache's size."""
    table_width = max(request.stop for request in requests) // (BLOCK_SIZE * dcp_size) + 1
    num_blocks = len(requests) * table_width
    tables = 1 + torch.randperm(num_blocks, generator=torch.Generator().manual_seed(0))
    slots = []
    for request, table in zip(requests, tables.view(len(requests), -1), strict=True):
        positions = torch.tensor(request)
        local = positions // (interleave * dcp_size) * interleave + positions % interleave
        slot = table[local // BLOCK_SIZE] * BLOCK_SIZE + local % BLOCK_SIZE
        slots.append(torch.where(positions // interleave % dcp_size == 0, slot, -1))
    return torch.cat(slots), (num_blocks + 1) * BLOCK_SIZE
