"""vLLM's decoder layer, with what only it can arrange between its blocks."""

from typing import Any, cast

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.models.deepseek_v2 import DeepseekV2DecoderLayer, DeepseekV2MoE

from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.layers.norm import OperatorRMSNorm
from vllm_ascend_sfa.moe.block import MoEBlock
from vllm_ascend_sfa.moe.hints import note_idle_hints
from vllm_ascend_sfa.moe.mlp import put_floats_in_nz, use_operators
from vllm_ascend_sfa.operators import operators_for
from vllm_ascend_sfa.settings.parsed import settings_of


class DecoderLayer(DeepseekV2DecoderLayer):
    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        note_idle_hints(vllm_config, current_device().chip())
        cast(OperatorRMSNorm, self.input_layernorm).round_for(self.self_attn.fused_qkv_a_proj)
        self._floats_in_nz = (
            settings_of(vllm_config).weight_nz_mode == 2 and current_device().chip() is not None
        )
        if isinstance(self.mlp, DeepseekV2MoE):
            self.post_attention_layernorm.register_forward_pre_hook(self._spread)
        else:
            use_operators(self.mlp, operators_for(vllm_config))

    @property
    def _moe(self) -> MoEBlock | None:
        return getattr(self.mlp, "experts", None)

    def process_weights_after_loading(self) -> None:
        mlp = self.mlp.shared_experts if isinstance(self.mlp, DeepseekV2MoE) else self.mlp
        if self._floats_in_nz and mlp is not None:
            put_floats_in_nz(mlp)

    def forward(  # type: ignore[override]  # vLLM's also returns a pair, though it says otherwise
        self,
        positions: Tensor,
        hidden_states: Tensor,
        residual: Tensor | None,
        llama_4_scaling: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """In a pooled step, the second half of the layer runs on the tokens of all holders."""
        pool = None
        if (moe := self._moe) is not None:
            moe.pool = pool = moe.pool_of_step(len(hidden_states))
            self.self_attn.o_proj.reduce_results = pool is None
        out, residual = super().forward(positions, hidden_states, residual, llama_4_scaling)
        return (out, residual) if pool is None else (out[pool.own], residual[pool.own])

    def _spread(self, norm: nn.Module, inputs: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
        moe = self._moe
        return inputs if moe is None or moe.pool is None else moe.pool.spread(*inputs)
