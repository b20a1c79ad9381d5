"""The attention block: projections and rope around the indexer and the sparse attention."""

from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.mla import MLAModules, MultiHeadLatentAttentionWrapper
from vllm.model_executor.models.utils import extract_layer_index

from vllm_ascend_sfa.attention.layer import AttentionLayer
from vllm_ascend_sfa.cache.batch import keep_picks
from vllm_ascend_sfa.cache.formats import INDEXER_WIDTH, LATENT_WIDTH, ROPE_WIDTH
from vllm_ascend_sfa.indexer.layer import IndexerLayer
from vllm_ascend_sfa.operators import operators_for
from vllm_ascend_sfa.ops.prolog import PROJECT_HEADS, ROTATE_QUERY
from vllm_ascend_sfa.ops.prolog.arguments import LayerNorm, Rope
from vllm_ascend_sfa.per_forward import shared_result
from vllm_ascend_sfa.settings.layers import layer_spec


class SparseMLA(MultiHeadLatentAttentionWrapper):
    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        scale: float,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        q_lora_rank: int,
        kv_lora_rank: int,
        mla_modules: MLAModules,
        cache_config: Any = None,
        quant_config: Any = None,
        prefix: str = "",
        skip_topk: bool = False,
        **unused: Any,
    ) -> None:
        # The parent's constructor would build vLLM's MLAAttention, with a cache of its own.
        nn.Module.__init__(self)
        config = get_current_vllm_config()
        layer = layer_spec(config, extract_layer_index(prefix))
        self._ops = operators_for(config, layer)
        self._parts = mla_modules
        self._regrouped_row_sums: torch.Tensor | None = None
        self._query_rank = q_lora_rank
        self._key_width, self._value_width = qk_nope_head_dim, v_head_dim
        # vLLM's MTP model reaches for these two when draft steps share their top-k.
        self.skip_topk = skip_topk
        self.topk_indices_buffer = mla_modules.topk_indices_buffer
        self.mla_attn = AttentionLayer(f"{prefix}.attn", layer, config, self._ops, num_heads, scale)
        if (indexer := mla_modules.indexer) is not None:
            # vLLM's indexer is not pluggable. Its weights stay, and our cache replaces its own.
            cache = IndexerLayer(indexer.k_cache.prefix, layer, config, self._ops)
            indexer.k_cache = indexer.indexer_op.k_cache = cache
            if (weight := indexer.weights_proj.weight).dtype == torch.float16:
                weight.data = weight.data.float()  # as transformers keeps it in an fp16 model

    def forward(
        self, positions: torch.Tensor, hidden_states: torch.Tensor, llama_4_scaling: None = None
    ) -> torch.Tensor:
        parts, heads = self._parts, self.mla_attn.num_heads
        tokens = hidden_states.shape[0]
        rope = shared_result("rope", positions, lambda: self._rope_tables(positions))
        low_rank_query, new_rows = parts.fused_qkv_a_proj(hidden_states)[0].split(
            [self._query_rank, LATENT_WIDTH + ROPE_WIDTH], -1
        )
        norm = parts.kv_a_layernorm
        self.mla_attn.store_step(new_rows, norm.weight, norm.variance_epsilon, rope)
        low_rank_query = parts.q_a_layernorm(low_rank_query)

        # A layer that reuses top-k finds the last indexer's picks still in this buffer.
        picks = self.topk_indices_buffer[:tokens]
        if not self.skip_topk:
            self._pick(hidden_states, low_rank_query, rope, picks)
        elif window := self.mla_attn.window:
            first_visible = (positions.int() - (window - 1)).clamp_(min=0)
            picks = keep_picks(picks, picks >= first_visible.unsqueeze(1))

        query = parts.q_b_proj(low_rank_query)[0].view(tokens, heads, -1)
        query, query_rope = query.split([self._key_width, ROPE_WIDTH], -1)
        # The up projections move to the query and the output, so attention runs on the latent.
        (key_up, value_up), project = self._up_projections(), self._ops[PROJECT_HEADS]
        latent, query_rope = self._ops[ROTATE_QUERY](
            project(query, key_up), query_rope, rope, self.mla_attn.takes_packed_query
        )
        out = self.mla_attn(latent, query_rope, picks, self.skip_topk)
        return parts.o_proj(project(out, value_up).reshape(tokens, -1))[0]

    def process_weights_after_loading(self) -> None:
        """Put the key matrices of all heads before their value matrices, in the same memory.

        A checkpoint has them head by head, and a card would copy such slices before each product.
        """
        projection = self._parts.kv_b_proj
        # vLLM calls this after every reload, also one that has left this weight as it was.
        sums = self._regrouped_row_sums
        if sums is not None and torch.equal(sums, projection.weight.data.sum(1)):
            return
        by_head = projection.weight.data.view(self.mla_attn.num_heads, -1, LATENT_WIDTH)
        keys, values = by_head.clone().split([self._key_width, self._value_width], 1)
        for stored, half in zip(self._up_projections(), (keys, values.mT), strict=True):
            stored.copy_(half)
        self._regrouped_row_sums = projection.weight.data.sum(1)

        def save_head_by_head(module: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
            key_up, value_up = self._up_projections()
            state[f"{prefix}weight"] = torch.cat([key_up, value_up.mT], 1).flatten(0, 1)

        # A state that vLLM saves is regrouped again when it is loaded.
        projection.register_state_dict_post_hook(save_head_by_head)

    def _up_projections(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each head's dense matrices: [N, key width, 512], and [N, 512, value width]."""
        heads, weight = self.mla_attn.num_heads, self._parts.kv_b_proj.weight.data
        keys, values = weight.split([heads * self._key_width, heads * self._value_width])
        return keys.view(heads, -1, LATENT_WIDTH), values.view(heads, LATENT_WIDTH, -1)

    def _rope_tables(self, positions: torch.Tensor) -> Rope:
        """vLLM's angles, YaRN included. The indexer's are the same; only its pairing may differ."""
        angles = self._parts.rotary_emb.cos_sin_cache.index_select(0, positions)
        return Rope(*angles.unflatten(1, (2, -1)).transpose(0, 1).repeat(1, 1, 2))

    def _pick(
        self,
        hidden_states: torch.Tensor,
        low_rank_query: torch.Tensor,
        rope: Rope,
        out: torch.Tensor,
    ) -> None:
        indexer = self._parts.indexer
        if indexer.weights_proj.weight.dtype == hidden_states.dtype:
            fused = indexer.wk_weights_proj(hidden_states)[0]
            key, weights = fused.split([INDEXER_WIDTH, indexer.n_head], -1)
        else:
            key = indexer.wk(hidden_states)[0]
            weights = indexer.weights_proj(hidden_states.float())[0]
        cache, norm = indexer.k_cache, indexer.k_norm
        cache.store_step(key, LayerNorm(norm.weight, norm.bias, norm.eps), rope)
        low_rank_query, weights, cos, sin = map(cache.own_queries, (low_rank_query, weights, *rope))
        query = indexer.wq_b(low_rank_query)[0].unflatten(1, (indexer.n_head, INDEXER_WIDTH))
        cache(query, weights, Rope(cos, sin), out)
