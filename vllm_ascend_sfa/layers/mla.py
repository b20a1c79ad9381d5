"""The attention block: projections and rope around the indexer and the sparse attention."""

from typing import cast

import torch
from torch import Tensor, nn
from vllm.config import CacheConfig, get_current_vllm_config
from vllm.distributed.parallel_state import get_tp_group
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.mla import MLAModules, MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.models.deepseek_v2 import Indexer
from vllm.model_executor.models.utils import extract_layer_index

from vllm_ascend_sfa.attention.layer import AttentionLayer
from vllm_ascend_sfa.cache.batch import keep_picks
from vllm_ascend_sfa.cache.formats import INDEXER_WIDTH, LATENT_WIDTH, ROPE_WIDTH
from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.indexer.layer import IndexerLayer
from vllm_ascend_sfa.layers.projections import (
    HeldInParts,
    outputs_of,
    partial_sums,
    projection_of,
)
from vllm_ascend_sfa.layers.prolog_hint import note_unfused_layers
from vllm_ascend_sfa.layers.up_projections import UpProjections
from vllm_ascend_sfa.layers.whole_weights import WholeLinear
from vllm_ascend_sfa.operators import operators_for
from vllm_ascend_sfa.ops.linear import QUANTISE_STATIC
from vllm_ascend_sfa.ops.linear.operands import Int8Rows
from vllm_ascend_sfa.ops.mla_prolog import FUSED, MLA_PROLOG
from vllm_ascend_sfa.ops.mla_prolog.composed import query_of
from vllm_ascend_sfa.ops.mla_prolog.operands import Destination, PrologWeights, Query
from vllm_ascend_sfa.ops.norm_rope.operands import Normed
from vllm_ascend_sfa.ops.per_step import remembering
from vllm_ascend_sfa.ops.prolog import PROJECT_HEADS
from vllm_ascend_sfa.ops.prolog.arguments import LayerNorm, Rope
from vllm_ascend_sfa.per_forward import shared_result
from vllm_ascend_sfa.settings.layers import layer_spec
from vllm_ascend_sfa.stored_rows import gather_rows
from vllm_ascend_sfa.token_share import TokenShare, exchange_rows


class SparseMLA(MultiHeadLatentAttentionWrapper):
    mla_attn: AttentionLayer  # type: ignore[assignment]  # vLLM's MTP code finds it by this name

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
        cache_config: CacheConfig | None = None,
        quant_config: QuantizationConfig | None = None,
        prefix: str = "",
        skip_topk: bool = False,
        **unused: object,
    ) -> None:
        # The parent's constructor would build vLLM's MLAAttention, with a cache of its own.
        nn.Module.__init__(self)
        config = get_current_vllm_config()
        layer = layer_spec(config, extract_layer_index(prefix))
        self._ops = operators_for(config, layer)
        # In containers, since torch would register them again as this module's own.
        self._parts = parts = mla_modules
        self._query_linears = cast(tuple[LinearBase, ...], (parts.fused_qkv_a_proj, parts.q_b_proj))
        self._norms = cast(tuple[RMSNorm, RMSNorm], (parts.q_a_layernorm, parts.kv_a_layernorm))
        self._up = UpProjections(parts.kv_b_proj, num_heads, qk_nope_head_dim, v_head_dim)
        self._whole_query_up = WholeLinear(self._query_linears[1], self._ops)
        # vLLM's MTP model reaches for these two when draft steps share their top-k.
        self.skip_topk = skip_topk
        self.topk_indices_buffer = parts.topk_indices_buffer
        self.mla_attn = AttentionLayer(f"{prefix}.attn", layer, config, self._ops, num_heads, scale)

        if self._ops.chosen(MLA_PROLOG) is FUSED:
            down_widths = q_lora_rank, LATENT_WIDTH + ROPE_WIDTH
            up_widths = (num_heads * (qk_nope_head_dim + ROPE_WIDTH),)
            for linear, widths in zip(self._query_linears, (down_widths, up_widths), strict=True):
                linear.quant_method = HeldInParts(linear, widths, FUSED.prepare)
        # A plan builds on the meta device, and gives these notices for its own card.
        if layer.index == 0 and not parts.kv_b_proj.get_parameter("weight").is_meta:
            note_unfused_layers(config, current_device().chip())
        if isinstance(indexer := parts.indexer, Indexer):
            # vLLM's indexer is not pluggable. Its weights stay, and our cache replaces its own.
            cache = IndexerLayer(indexer.k_cache.prefix, layer, config, self._ops)
            for holder in (indexer, indexer.indexer_op):
                holder.add_module("k_cache", cache)
            if (weight := indexer.get_parameter("weights_proj.weight")).dtype == torch.float16:
                weight.data = weight.data.float()  # as transformers keeps it in an fp16 model

    def process_weights_after_loading(self) -> None:
        self._up.regroup()
        self._whole_query_up.forget()

    def forward(  # type: ignore[override]  # the layer's first norm may give a `Normed`
        self, positions: Tensor, hidden_states: Tensor | Normed, llama_4_scaling: None = None
    ) -> Tensor:
        x = hidden_states if isinstance(hidden_states, Normed) else Normed(hidden_states)
        assert x.floats is not None
        rope = shared_result("rope", positions, lambda: self._rope_tables(positions))
        key_up, value_up = self._up.matrices()
        picks = self.picks(len(positions))
        with remembering(shared_result):
            query = self._prolog(x, key_up, rope)
            if not self.skip_topk:
                key, head_weights = self._indexer_inputs(x.floats)
                self._store_key(key, rope)
                self._pick(head_weights, query.low_rank, rope, picks)
        return self._parts.o_proj(self._attend(query, picks, positions, value_up))[0]

    def on_share(
        self, share: TokenShare, positions: Tensor, hidden_states: Tensor | Normed
    ) -> Tensor:
        """The result for this rank's rows of a split step, given the positions of all tokens."""
        x = hidden_states if isinstance(hidden_states, Normed) else Normed(hidden_states)
        assert x.floats is not None
        own_positions, rope, stored_rope = shared_result(
            "dealt rope", positions, lambda: self._dealt_rope(share, positions)
        )
        key_up, value_up = self._up.gather()
        weights, picks = self._prolog_weights(key_up), self.picks(share.width)
        widths = [len(weights.query_norm), LATENT_WIDTH + ROPE_WIDTH]
        raw_query, rows = outputs_of(self._ops, self._query_linears[0], x, widths)
        with remembering(shared_result):
            if self.skip_topk:
                rows = share.gather(rows)
            else:
                key, head_weights = self._indexer_inputs(x.floats)
                rows, key = share.gather(torch.cat([rows, key], 1)).split(widths[1], 1)
                self._store_key(key, stored_rope)
            self.mla_attn.store_step(rows, weights.latent_norm, weights.epsilon, stored_rope)
            packed = self.mla_attn.takes_packed_query
            query = query_of(
                self._ops, raw_query, self._whole_query_up.gather(), weights, rope, packed
            )
            if not self.skip_topk:
                self._pick(head_weights, query.low_rank, rope, picks)
        values = self._attend(query, picks, own_positions, value_up)
        del query  # the largest tensor of the layer
        return self._project_share(values)

    def picks(self, tokens: int) -> Tensor:
        """A layer that reuses top-k finds the last indexer's picks still in this buffer."""
        assert self.topk_indices_buffer is not None
        return self.topk_indices_buffer[:tokens]

    def _attend(self, query: Query, picks: Tensor, positions: Tensor, value_up: Tensor) -> Tensor:
        """The heads' values, [T, N * value width]."""
        if self.skip_topk and (window := self.mla_attn.window):
            first_visible = (positions.int() - (window - 1)).clamp_(min=0)
            picks = keep_picks(picks, picks >= first_visible.unsqueeze(1))
        out = self.mla_attn(query.latent, query.rope, picks, self.skip_topk)
        return self._ops[PROJECT_HEADS](out, value_up).flatten(1)

    def _project_share(self, values: Tensor) -> Tensor:
        """o_proj is too large to gather, so each rank gets its own heads' values of all tokens."""
        tp, o_proj = get_tp_group(), cast(LinearBase, self._parts.o_proj)
        if (static := projection_of(o_proj).static) is not None:
            values = self._ops[QUANTISE_STATIC](values, *static).values
        by_rank = values.unflatten(1, (tp.world_size, -1)).transpose(0, 1)
        rows = exchange_rows(by_rank.flatten(0, 1))
        sums = partial_sums(o_proj, rows if static is None else Int8Rows(rows, None))
        return tp.reduce_scatter(sums, dim=0)

    def _dealt_rope(self, share: TokenShare, positions: Tensor) -> tuple[Tensor, Rope, Rope]:
        """This rank's positions and rope, and the rope of the rows that it stores."""
        positions = positions.index_select(0, share.order)
        cos, sin = self._rope_tables(positions)
        own, stored = share.rows, slice(share.tokens)
        return positions[own], Rope(cos[own], sin[own]), Rope(cos[stored], sin[stored])

    def _rope_tables(self, positions: Tensor) -> Rope:
        """vLLM's angles, YaRN included. The indexer's are the same; only its pairing may differ."""
        angles = cast(RotaryEmbedding, self._parts.rotary_emb).cos_sin_cache
        angles = angles.index_select(0, positions)
        return Rope(*angles.unflatten(1, (2, -1)).transpose(0, 1).repeat(1, 1, 2))

    def _prolog_weights(self, key_up: Tensor) -> PrologWeights:
        query_norm, latent_norm = self._norms
        epsilon = query_norm.variance_epsilon
        return PrologWeights(query_norm.weight, latent_norm.weight, epsilon, key_up)

    def _prolog(self, x: Normed, key_up: Tensor, rope: Rope) -> Query:
        attention, weights = self.mla_attn, self._prolog_weights(key_up)
        destination = None
        if (step := attention.step_metadata()) is not None:
            gather = gather_rows if len(step.slots) > len(rope.cos) else None
            destination = Destination(step.slots, attention.kv_cache, gather)
        down, up = map(projection_of, self._query_linears)
        prolog = self._ops[MLA_PROLOG]
        return prolog(x, down, up, weights, rope, destination, attention.takes_packed_query)

    def _indexer_inputs(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's key before its norm, and the weights of its heads."""
        indexer = cast(Indexer, self._parts.indexer)
        child = indexer.get_submodule
        if indexer.get_parameter("weights_proj.weight").dtype == hidden_states.dtype:
            fused = child("wk_weights_proj")(hidden_states)[0]
            key, weights = fused.split([INDEXER_WIDTH, indexer.n_head], -1)
        else:
            key = child("wk")(hidden_states)[0]
            weights = child("weights_proj")(hidden_states.float())[0]
        return key, weights

    def _store_key(self, key: Tensor, rope: Rope) -> None:
        indexer = cast(Indexer, self._parts.indexer)
        cache, norm = cast(IndexerLayer, indexer.k_cache), indexer.k_norm
        assert norm.weight is not None and norm.bias is not None
        cache.store_step(key, LayerNorm(norm.weight, norm.bias, norm.eps), rope)

    def _pick(self, weights: Tensor, low_rank: Normed, rope: Rope, out: Tensor) -> None:
        indexer = cast(Indexer, self._parts.indexer)
        cache = cast(IndexerLayer, indexer.k_cache)
        own, wq_b = cache.own_queries, projection_of(indexer.wq_b)
        floats, rounded = low_rank
        # Static projections are each calibrated on their own, so only token scales are shared.
        if wq_b.rounds and wq_b.static is None and rounded and rounded.scales is not None:
            query = wq_b.run(Int8Rows(own(rounded.values), own(rounded.scales)))
        else:
            assert floats is not None
            query = wq_b.run(own(floats))
        query = query.unflatten(1, (indexer.n_head, INDEXER_WIDTH))
        cache(query, own(weights), cache.own_rope(rope), out)
