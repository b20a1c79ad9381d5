"""RMS norm through the plugin's operators."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.layernorm import RMSNorm

from vllm_ascend_sfa.operators import operators_for
from vllm_ascend_sfa.ops.norm_rope import ADD_RMS_NORM, RMS_NORM


class OperatorRMSNorm(RMSNorm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._ops = operators_for(get_current_vllm_config())

    def forward(
        self, x: torch.Tensor, residual: torch.Tensor | None = None
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        if residual is None:
            return self._ops[RMS_NORM](x, self.weight, self.variance_epsilon)
        return self._ops[ADD_RMS_NORM](x, residual, self.weight, self.variance_epsilon)
