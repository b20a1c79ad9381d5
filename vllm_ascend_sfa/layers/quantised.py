"""vLLM's linear layers and routed experts on quantised weights."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    ReplicatedLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
)

from vllm_ascend_sfa.checkpoint.schemes import Scheme
from vllm_ascend_sfa.checkpoint.weights import (
    DynamicLinear,
    Int4Stack,
    Int8Stack,
    Placement,
    Share,
    StaticLinear,
)
from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.moe.method import RoutedExpertsMethod
from vllm_ascend_sfa.operators import operators_for
from vllm_ascend_sfa.ops.experts import RUN_EXPERTS_W4A8, RUN_EXPERTS_W8A8

_FUSED = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}


def method_for(layer: torch.nn.Module, scheme: Scheme) -> Any:
    """None leaves a layer to vLLM's float method."""
    is_float = scheme == Scheme.FLOAT
    if isinstance(layer, LinearBase):
        return UnquantizedLinearMethod() if is_float else QuantisedLinearMethod(scheme)
    if isinstance(layer, RoutedExperts) and not is_float:
        return QuantisedExpertsMethod(layer.moe_config, scheme)
    return None


class QuantisedLinearMethod(LinearMethodBase):
    def __init__(self, scheme: Scheme) -> None:
        self._kind = StaticLinear if scheme == Scheme.W8A8 else DynamicLinear
        self._ops = operators_for(get_current_vllm_config())

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        layer.quantised = self._kind(output_partition_sizes, input_size_per_partition)

    def placements(self, layer: Any) -> dict[str, Placement]:
        # The layer's own rank, not the process's: under sequence parallelism every rank holds
        # the whole shared expert, and so needs its whole bias.
        share = Share(layer.tp_rank, layer.tp_size, isinstance(layer, RowParallelLinear))
        if isinstance(layer, ReplicatedLinear):
            share = Share(0, 1, of_inputs=False)
        parent, _, name = layer.prefix.rpartition(".")
        return {
            f"{parent}.{matrix}": partial(layer.quantised.place, part, share)
            for part, matrix in enumerate(_FUSED.get(name, (name,)))
        }

    def apply(self, layer: Any, x: Tensor, bias: None = None) -> Tensor:
        return layer.quantised(self._ops, x)


class QuantisedExpertsMethod(RoutedExpertsMethod):
    def __init__(self, moe: Any, scheme: Scheme) -> None:
        super().__init__(moe)
        self._is_int4 = scheme == Scheme.W4A8_DYNAMIC

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **unused: Any,
    ) -> None:
        stack, width = Int4Stack if self._is_int4 else Int8Stack, intermediate_size_per_partition
        if self._is_int4 and width % 2:
            raise ConfigurationError(
                layer.layer_name,
                f"a rank's {width} rows of each 4-bit expert would split a byte",
                "Add --enable-expert-parallel",
            )
        layer.gate_up = stack(num_experts, 2, width, hidden_size, params_dtype)
        layer.down = stack(num_experts, 1, hidden_size, width, params_dtype)

    def placements(self, layer: Any) -> dict[str, Placement]:
        rows, columns = (Share(self.moe.tp_rank, self.moe.tp_size, each) for each in (False, True))
        matrices = {
            "gate_proj": (layer.gate_up, 0, rows),
            "up_proj": (layer.gate_up, 1, rows),
            "down_proj": (layer.down, 0, columns),
        }
        expert_map = layer.expert_map
        indices = range(layer.global_num_experts) if expert_map is None else expert_map.tolist()
        return {
            f"{layer.layer_name}.{expert}.{matrix}": partial(stack.place, index, part, share)
            for expert, index in enumerate(indices)
            if index >= 0
            for matrix, (stack, part, share) in matrices.items()
        }

    def process_weights_after_loading(self, layer: Any) -> None:
        """They are stored as the operators take them."""

    def run_local_experts(self, layer: Any, x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
        run = self._ops[RUN_EXPERTS_W4A8] if self._is_int4 else self._ops[RUN_EXPERTS_W8A8]
        return run(x, weights, experts, layer.gate_up(), layer.down())
