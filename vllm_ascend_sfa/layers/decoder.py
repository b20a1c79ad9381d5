"""vLLM's decoder layer, with what only it can arrange between its blocks."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_tp_group
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.models.deepseek_v2 import (
    DeepseekV2DecoderLayer,
    DeepseekV2MLP,
    DeepseekV2MoE,
)

from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.layers.mla import SparseMLA
from vllm_ascend_sfa.layers.norm import OperatorRMSNorm
from vllm_ascend_sfa.layers.projections import partial_sums
from vllm_ascend_sfa.layers.whole_weights import WholeMLP
from vllm_ascend_sfa.moe.block import MoEBlock
from vllm_ascend_sfa.moe.hints import note_idle_hints
from vllm_ascend_sfa.moe.mlp import put_floats_in_nz, use_operators
from vllm_ascend_sfa.operators import operators_for
from vllm_ascend_sfa.settings.layers import layer_spec
from vllm_ascend_sfa.settings.parsed import settings_of
from vllm_ascend_sfa.token_share import TokenDealer, TokenShare
from vllm_ascend_sfa.token_split import note_if_never_split

# In the forward context while the residual holds only this rank's share of the tokens.
_RESIDUAL_IS_SPLIT = "residual is split"


class DecoderLayer(DeepseekV2DecoderLayer):
    def __init__(self, vllm_config: VllmConfig, prefix: str, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, prefix, *args, **kwargs)
        note_idle_hints(vllm_config, current_device().chip())
        cast(OperatorRMSNorm, self.input_layernorm).round_for(self.self_attn.fused_qkv_a_proj)
        self._floats_in_nz = (
            settings_of(vllm_config).weight_nz_mode == 2 and current_device().chip() is not None
        )
        if isinstance(self.mlp, DeepseekV2MoE):
            self.post_attention_layernorm.register_forward_pre_hook(self._spread)
        else:
            use_operators(self.mlp, operators_for(vllm_config))

        self._spec = layer_spec(vllm_config, self.layer_idx)
        self._dealer = TokenDealer(vllm_config)
        note_if_never_split(vllm_config)
        self._stage_caches = vllm_config.compilation_config.static_forward_context
        self._next_cache = f"{prefix.rpartition('.')[0]}.{self.layer_idx + 1}.self_attn.attn"
        shared = getattr(self.mlp, "shared_experts", None)
        self._whole_shared = (
            None if shared is None else WholeMLP(shared, operators_for(vllm_config))
        )

    @property
    def use_sequence_parallel_moe(self) -> bool:
        """vLLM's model gathers a split residual before any layer that does not say this."""
        if not is_forward_context_available():
            return False
        return _RESIDUAL_IS_SPLIT in get_forward_context().additional_kwargs

    @use_sequence_parallel_moe.setter
    def use_sequence_parallel_moe(self, always: bool) -> None:
        assert not always, "runner/shims.py turns vLLM's own split off"

    @property
    def _attention(self) -> SparseMLA:
        return cast(SparseMLA, self.self_attn.mla_attn)

    @property
    def _moe(self) -> MoEBlock | None:
        return getattr(self.mlp, "experts", None)

    def process_weights_after_loading(self) -> None:
        mlp = self.mlp.shared_experts if isinstance(self.mlp, DeepseekV2MoE) else self.mlp
        if self._floats_in_nz and mlp is not None:
            put_floats_in_nz(mlp)
        if self._whole_shared is not None:
            self._whole_shared.forget()

    def forward(  # type: ignore[override]  # vLLM's also returns a pair, though it says otherwise
        self,
        positions: Tensor,
        hidden_states: Tensor,
        residual: Tensor | None,
        llama_4_scaling: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """In a pooled step, the second half of the layer runs on the tokens of all holders."""
        step = self._attention.mla_attn.step_metadata()
        share = self._dealer.of_profile(positions) if step is None else step.token_share
        if share is not None:
            return self._split(share, positions, hidden_states, residual)
        pool = None
        if (moe := self._moe) is not None:
            moe.pool = pool = moe.pool_of_step(len(hidden_states))
            self.self_attn.o_proj.reduce_results = pool is None
        out, residual = super().forward(positions, hidden_states, residual, llama_4_scaling)
        return (out, residual) if pool is None else (out[pool.own], residual[pool.own])

    def _split(
        self, share: TokenShare, positions: Tensor, x: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """A stage's first layer takes this rank's share, and its last gives back all tokens."""
        attention, state = self._attention, get_forward_context().additional_kwargs
        if _RESIDUAL_IS_SPLIT not in state:
            state[_RESIDUAL_IS_SPLIT] = True
            x, residual = share.own(x), None if residual is None else share.own(residual)
            if attention.skip_topk:
                attention.picks(share.width).copy_(share.own(attention.picks(share.tokens)))

        x, residual = self._on_share(share, positions, x, residual)

        model, following = self._spec.model, self._spec.index + 1
        if following < model.num_layers and self._next_cache in self._stage_caches:
            return x, residual
        del state[_RESIDUAL_IS_SPLIT]
        is_draft = self._spec.is_draft
        if model.draft_steps_share_topk if is_draft else following in model.reusing_layers:
            attention.picks(share.tokens).copy_(share.whole(attention.picks(share.width)))
        return share.whole(x), share.whole(residual)

    def _on_share(
        self, share: TokenShare, positions: Tensor, x: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        # In fp16, vLLM's layer keeps the residual stream smaller by this factor, against overflow.
        shrinks, factor = x.dtype == torch.float16, 1.0 / self.routed_scaling_factor
        if residual is None:
            normed, residual = self.input_layernorm(x), x
        else:
            normed, residual = self.input_layernorm(x, residual)
        x = self._attention.on_share(share, positions, normed)
        del normed
        if shrinks:
            x *= factor
            if self.layer_idx == 0:
                residual *= factor

        if (moe := self._moe) is not None:
            moe.pool = None
        x, residual = self.post_attention_layernorm(x, residual)
        if moe is not None:
            shared = self._whole_shared or (lambda x, rows: None)
            return moe.on_share(x, share.tokens, shared, aside=False), residual
        tp, mlp = get_tp_group(), cast(DeepseekV2MLP, self.mlp)
        inner = mlp.act_fn(mlp.gate_up_proj(tp.all_gather(x, dim=0))[0])
        x = tp.reduce_scatter(partial_sums(mlp.down_proj, inner), dim=0)
        return x.mul_(factor) if shrinks else x, residual

    def _spread(self, norm: nn.Module, inputs: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
        moe = self._moe
        return inputs if moe is None or moe.pool is None else moe.pool.spread(*inputs)
