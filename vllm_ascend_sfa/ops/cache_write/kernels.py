"""The kernels of the fused writes, which without a norm and tables store rows as they are."""

import torch
from torch import Tensor

BOTH_PARITIES = 2  # one launch stores the rows of even and of odd slots


def write_main_c8(latent: Tensor, rope: Tensor, slots: Tensor, cache: Tensor) -> None:
    torch.ops.ascend_sfa.store_latent(
        latent, rope, None, None, None, slots.contiguous(), cache, None, None, 0.0, BOTH_PARITIES
    )


def write_indexer_c8(key: Tensor, slots: Tensor, key_cache: Tensor, scale_cache: Tensor) -> None:
    torch.ops.ascend_sfa.store_indexer_key(
        key, None, None, None, None, slots.contiguous(), key_cache, scale_cache, 0.0, False
    )
