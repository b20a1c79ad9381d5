"""Loading the library of AscendC kernels."""

from pathlib import Path

import torch

PACKAGE_DIR = Path(__file__).resolve().parents[1]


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
    """One stands for all. A library that lacks another kernel fails that kernel's probe."""
    return hasattr(torch.ops.ascend_sfa, "store_latent")
