"""Routing and routed experts. vLLM keeps the gate, the shared expert and the final sum over TP."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed.parallel_state import get_pcp_group
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from vllm_ascend_sfa.layers.operators import operators_for
from vllm_ascend_sfa.ops.contract import Routing


class RoutedExpertsMethod(UnquantizedFusedMoEMethod):
    def __init__(self, moe: Any) -> None:
        super().__init__(moe)
        self._ops = operators_for(get_current_vllm_config())

    @property
    def is_monolithic(self) -> bool:
        """Take the gate's logits, so that routing is one of the plugin's operators too."""
        return True

    def apply_monolithic(
        self,
        layer: Any,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        input_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        # Experts are spread over PCP ranks too. vLLM exchanges their tokens only when EP is off.
        exchanges = self.moe.pcp_size > 1 and self.moe.moe_parallel_config.use_all2all_kernels
        if exchanges:
            x, router_logits = (get_pcp_group().all_gather(t, dim=0) for t in (x, router_logits))

        routing = Routing(layer.top_k, layer.num_expert_group, layer.topk_group, layer.renormalize)
        weights, experts = self._ops.route_experts(
            router_logits, layer.e_score_correction_bias, routing
        )
        if layer.routed_scaling_factor != 1.0:
            weights = weights * layer.routed_scaling_factor
        if layer.expert_map is not None:
            experts = layer.expert_map.index_select(0, experts.view(-1)).view_as(experts)
        out = self._ops.run_experts(x, weights, experts, layer.w13_weight, layer.w2_weight)
        return get_pcp_group().reduce_scatter(out, dim=0) if exchanges else out
