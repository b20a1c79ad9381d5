"""The AscendC kernels that quantise and store int8 rows in one launch."""

import torch
from torch import Tensor


def write_main_c8(latent: Tensor, rope: Tensor, slots: Tensor, cache: Tensor) -> None:
    torch.ops.ascend_sfa.write_main_c8(
        latent.contiguous(), rope.contiguous(), slots.contiguous(), cache
    )


def write_indexer_c8(key: Tensor, slots: Tensor, key_cache: Tensor, scale_cache: Tensor) -> None:
    torch.ops.ascend_sfa.write_indexer_c8(
        key.contiguous(), slots.contiguous(), key_cache, scale_cache
    )
