"""Routing and routed experts. vLLM keeps the shared expert and the final sum over TP."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from vllm.config import get_current_vllm_config
from vllm.distributed.parallel_state import get_dp_group, get_pcp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from vllm_ascend_sfa.device.host_reads import read_host_tensor
from vllm_ascend_sfa.operators import operators_for
from vllm_ascend_sfa.ops.experts import ROUTE_EXPERTS, RUN_EXPERTS
from vllm_ascend_sfa.ops.shapes import Routing


class DPTokenCounts(NamedTuple):
    """Takes the place of vLLM's `DPMetadata`, which goes over the counts again in every layer."""

    most: int

    @classmethod
    def make(cls, parallel_config: Any, num_tokens: int, counts: torch.Tensor) -> Self:
        return cls(max(read_host_tensor(counts)))

    def sp_local_sizes(self, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
        """Only vLLM's own exchange of tokens needs them."""
        return nullcontext()


class RoutedExpertsMethod(UnquantizedFusedMoEMethod):
    def __init__(self, moe: Any) -> None:
        super().__init__(moe)
        self._ops = operators_for(get_current_vllm_config())

    @property
    def is_monolithic(self) -> bool:
        """Take the gate's logits, so that routing is one of the plugin's operators too.

        That also leaves out vLLM's padding mask, which stays set after a draft graph is captured
        under PCP and would switch off the draft's experts.
        """
        return True

    @property
    def supports_internal_mk(self) -> bool:
        """Exchange tokens here: vLLM undoes its DP and PCP gathers in the wrong order."""
        return True

    def apply_monolithic(
        self,
        layer: Any,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        input_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        routing = Routing(layer.top_k, layer.num_expert_group, layer.topk_group, layer.renormalize)
        weights, experts = self._ops[ROUTE_EXPERTS](
            router_logits, layer.e_score_correction_bias, routing
        )
        if layer.routed_scaling_factor != 1.0:
            weights = weights * layer.routed_scaling_factor

        own_tokens, groups = x.shape[0], self._exchange_groups()
        if groups:
            x, weights, experts = _gather(
                groups, self._padded_tokens(own_tokens), x, weights, experts
            )
        if layer.expert_map is not None:
            experts = _local_ids(layer.expert_map, experts, padded=self.moe.dp_size > 1)
        out = self.run_local_experts(layer, x, weights, experts)
        for group in reversed(groups):
            out = group.reduce_scatter(out, dim=0)
        return out[:own_tokens]

    def run_local_experts(
        self, layer: Any, x: torch.Tensor, weights: torch.Tensor, experts: torch.Tensor
    ) -> torch.Tensor:
        return self._ops[RUN_EXPERTS](x, weights, experts, layer.w13_weight, layer.w2_weight)

    def _exchange_groups(self) -> list[Any]:
        """The groups whose ranks hold other tokens than this one, and other expert weights."""
        # Without EP, vLLM has already gathered over PCP.
        groups = [get_pcp_group(), get_dp_group()] if self.moe.use_ep else [get_dp_group()]
        return [group for group in groups if group.world_size > 1]

    def _padded_tokens(self, own_tokens: int) -> int:
        """What the busiest DP rank holds at this point. Collectives need equal sizes."""
        if self.moe.dp_size == 1:
            return own_tokens
        most = get_forward_context().dp_metadata.most
        return most * (1 if self.moe.use_ep else self.moe.pcp_size)


def _local_ids(expert_map: torch.Tensor, experts: torch.Tensor, padded: bool) -> torch.Tensor:
    ids = experts.clamp(min=0) if padded else experts
    local = expert_map.index_select(0, ids.view(-1)).view_as(experts)
    return local.masked_fill_(experts < 0, -1) if padded else local


def _gather(
    groups: list[Any], tokens: int, x: torch.Tensor, weights: torch.Tensor, experts: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    if missing := tokens - x.shape[0]:
        rows = (0, 0, 0, missing)
        x, weights, experts = F.pad(x, rows), F.pad(weights, rows), F.pad(experts, rows, value=-1)
    choices = torch.cat([weights.view(torch.int32), experts], 1)
    for group in groups:
        x, choices = group.all_gather(x, dim=0), group.all_gather(choices, dim=0)
    weight_bits, experts = (half.contiguous() for half in choices.chunk(2, 1))
    return x, weight_bits.view(torch.float32), experts
