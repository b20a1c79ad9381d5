"""A layer's mixture of experts, from its normalised input to the sum over all ranks."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed.parallel_state import get_ep_group, get_tp_group
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLP

from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.device.side_stream import run_aside
from vllm_ascend_sfa.moe.exchange import Pool, gather, holder_groups, scatter_sums
from vllm_ascend_sfa.moe.method import RoutedExpertsMethod
from vllm_ascend_sfa.moe.mlp import takes_token_scales, use_operators
from vllm_ascend_sfa.operators import operators_for
from vllm_ascend_sfa.ops.experts import COMBINE_EXPERTS, ROUTE_EXPERTS
from vllm_ascend_sfa.ops.experts.operands import ExpertRows, Held
from vllm_ascend_sfa.ops.linear.operands import Int8Rows
from vllm_ascend_sfa.ops.shapes import Routing
from vllm_ascend_sfa.settings.parsed import settings_of


class MoEBlock(MoERunner):
    """vLLM builds the gate and the experts. Its own `forward` would round the input once for each
    kind of expert, add their results in a launch apart, and undo DP and PCP in the wrong order.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = get_current_vllm_config()
        layer = self.routed_experts
        self._ops = operators_for(config)
        self._routing = Routing(
            layer.top_k, layer.num_expert_group or 1, layer.topk_group or 1, layer.renormalize
        )
        self._held, self._local_ids = _held_experts(layer)
        self._overlaps = (
            current_device().chip() is not None
            and settings_of(config).multistream_overlap_shared_expert is not False
        )
        if (shared := self.shared_mlp) is not None:
            use_operators(shared, self._ops)

        factor = self.routed_scaling_factor * layer.routed_scaling_factor
        # In fp16, vLLM's model keeps the residual stream smaller by this factor, against overflow.
        shrinks = self.moe_config.in_dtype == torch.float16
        self._routed_scale, self._shared_scale = (1.0, 1 / factor) if shrinks else (factor, 1.0)

        self.pool: Pool | None = None  # set while the input has the tokens of all holders

    @property
    def shared_mlp(self) -> DeepseekV2MLP | None:
        shared = self.shared_experts
        return None if shared is None else cast(DeepseekV2MLP, shared._layer)

    def forward(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        input_ids: Tensor | None = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        layer, combine = self.routed_experts, self._ops[COMBINE_EXPERTS]
        assert self.gate is not None
        rows = cast(RoutedExpertsMethod, layer.quant_method).rows_of(hidden_states)
        wait_for_shared = run_aside(
            lambda: self._shared(hidden_states, rows), hidden_states.device, self._overlaps
        )
        logits, bias = self.gate(hidden_states)[0], cast(Tensor, layer.e_score_correction_bias)
        weights, experts = self._ops[ROUTE_EXPERTS](logits, bias, self._routing, self._routed_scale)

        if self.pool is not None or not holder_groups():
            total = combine(self._routed(rows, experts), weights, wait_for_shared())
            return (get_tp_group() if self.pool is None else get_ep_group()).all_reduce(total)

        gathered, weights, experts = self._gather(rows, weights, experts)
        total = combine(self._routed(gathered, experts), weights, None)
        total = scatter_sums(total, len(hidden_states))
        if (shared := wait_for_shared()) is not None:
            total += shared
        return get_tp_group().all_reduce(total)

    def _shared(self, x: Tensor, rows: Tensor | Int8Rows) -> Tensor | None:
        """Each holder has the whole shared expert, so in a pool only one of them runs it."""
        mlp = self.shared_mlp
        if mlp is None or (self.pool is not None and not self.pool.is_first_holder):
            return None
        out = mlp(rows if takes_token_scales(mlp.gate_up_proj) else x)
        return out if self._shared_scale == 1 else out.mul_(self._shared_scale)

    def _routed(self, rows: Tensor | Int8Rows, experts: Tensor) -> ExpertRows:
        if self._local_ids is not None:
            experts = self._local_ids.index_select(0, experts.view(-1)).view_as(experts)
        layer = self.routed_experts
        return cast(RoutedExpertsMethod, layer.quant_method).run(layer, rows, experts, self._held)

    def _gather(
        self, rows: Tensor | Int8Rows, weights: Tensor, experts: Tensor
    ) -> tuple[Tensor | Int8Rows, Tensor, Tensor]:
        nobodys = self.routed_experts.global_num_experts
        if isinstance(rows, Tensor):
            rows, weights, experts = gather((rows, weights, experts), nobodys)
            return rows, weights, experts
        assert rows.scales is not None
        fields = rows.values, rows.scales.unsqueeze(1), weights, experts
        values, scales, weights, experts = gather(fields, nobodys)
        return Int8Rows(values, scales.squeeze(1)), weights, experts


def _held_experts(layer: RoutedExperts) -> tuple[Held, Tensor | None]:
    """This rank's range of ids, and a table of ids if its experts' own do not form a range.

    Under DP, the id after the last expert's marks a row that stands for no token.
    """
    moe, total = layer.moe_config, layer.global_num_experts
    if layer.expert_map is None or layer.expert_map_manager.placement_strategy == "linear":
        each, left_over = divmod(total, moe.ep_size)
        first = moe.ep_rank * each + min(moe.ep_rank, left_over)
        return Held(first, total + (moe.dp_size > 1)), None
    count, table = layer.local_num_experts, F.pad(layer.expert_map, (0, 1), value=-1)
    return Held(0, count + 1), table.masked_fill(table < 0, count)
