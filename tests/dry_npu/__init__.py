"""The dry NPU: the real torch_npu on stand-ins for CANN's libraries. See docs/dry-npu.md."""

import os

# The second is torch_npu's own switch.
STRICT_ENVIRONMENT = {"DRY_NPU_STRICT": "1", "TORCH_NPU_FALLBACK_CPU_DISABLE": "1"}


def is_active() -> bool:
    return "DRY_NPU_CHIP" in os.environ
