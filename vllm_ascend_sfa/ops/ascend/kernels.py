"""The AscendC kernels, which quantise and store int8 cache rows in one launch."""

from pathlib import Path

import torch
from torch import Tensor

PACKAGE_DIR = Path(__file__).resolve().parents[2]


def load_kernels() -> str | None:
    """Register `torch.ops.ascend_sfa`, or say why that is not possible."""
    if _registered():
        return None
    library = min(PACKAGE_DIR.glob("_C*.so"), default=None)
    if library is None:
        return "the AscendC kernels are not built (reinstall with ASCEND_HOME_PATH set)"
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        return f"{library} failed to load and must be rebuilt ({error.__cause__ or error})"
    return None if _registered() else f"{library} lacks the kernels and must be rebuilt"


def _registered() -> bool:
    return all(hasattr(torch.ops.ascend_sfa, op) for op in ("write_main_c8", "write_indexer_c8"))


def write_main_c8(latent: Tensor, rope: Tensor, slots: Tensor, cache: Tensor) -> None:
    torch.ops.ascend_sfa.write_main_c8(
        latent.contiguous(), rope.contiguous(), slots.contiguous(), cache
    )


def write_indexer_c8(key: Tensor, slots: Tensor, key_cache: Tensor, scale_cache: Tensor) -> None:
    torch.ops.ascend_sfa.write_indexer_c8(
        key.contiguous(), slots.contiguous(), key_cache, scale_cache
    )
