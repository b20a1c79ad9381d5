"""RMS norm through the plugin's operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.layernorm import RMSNorm

from vllm_ascend_sfa.layers.projections import projection_of
from vllm_ascend_sfa.operators import operators_for
from vllm_ascend_sfa.ops.mla_prolog.operands import Projection
from vllm_ascend_sfa.ops.norm_rope import ADD_RMS_NORM, RMS_NORM, RMS_NORM_QUANTISED
from vllm_ascend_sfa.ops.norm_rope.operands import Normed


class OperatorRMSNorm(RMSNorm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._ops = operators_for(get_current_vllm_config())
        self._reader: Callable[[], Projection] | None = None

    def round_for(self, linear: nn.Module) -> None:
        """If that layer takes int8 rows, give a `Normed` that has them too, in the same launch."""
        if hasattr(linear, "quantised"):
            self._reader = partial(projection_of, linear)

    def forward(
        self, x: Tensor, residual: Tensor | None = None
    ) -> Tensor | Normed | tuple[Tensor | Normed, Tensor]:
        weight, epsilon = self.weight, self.variance_epsilon
        if self._reader is not None and (reader := self._reader()).rounds:
            both = self._ops[RMS_NORM_QUANTISED](x, residual, weight, epsilon, reader.static)
            return both[0] if residual is None else both
        if residual is None:
            return self._ops[RMS_NORM](x, weight, epsilon)
        return self._ops[ADD_RMS_NORM](x, residual, weight, epsilon)
