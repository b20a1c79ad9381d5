"""What leads up to the choice of experts and their weights, in fp32 as in transformers."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner


class Fp32Gate(GateLinear):
    """Logits that are rounded to 16 bits tie, and a tie can go to the wrong expert.

    The weight is stored in fp32, which some checkpoints need, and which spares each step a cast.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        wide = {"params_dtype": torch.float32, "out_dtype": torch.float32}
        super().__init__(*args, **kwargs | wide)


class WeightScalingRunner(MoERunner):
    """Puts `routed_scaling_factor` on the fp32 routing weights, not on the experts' rounded sum.

    In fp16 vLLM keeps it, because there it shrinks the whole residual stream against overflow.
    """

    routed_scaling_factor: float

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.moe_config.in_dtype != torch.float16:
            self.routed_experts.routed_scaling_factor *= self.routed_scaling_factor
            self.routed_scaling_factor = 1.0
