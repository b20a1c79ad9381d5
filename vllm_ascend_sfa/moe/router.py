"""The gate, whose logits choose the experts. It runs in fp32, as in transformers."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear


class Fp32Gate(GateLinear):
    """Logits that are rounded to 16 bits tie, and a tie can go to the wrong expert.

    The weight is stored in fp32, which some checkpoints need, and which spares each step a cast.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.update(params_dtype=torch.float32, out_dtype=torch.float32)
        super().__init__(*args, **kwargs)
