"""A family of models, one model of it, and one layer of that model as an engine runs it."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from vllm_ascend_sfa.cache.formats import CacheFormat

# What vLLM's model class assumes where config.json lacks these keys.
TOPK_SHARING_DEFAULTS = {"index_topk_freq": 1, "index_skip_topk_offset": 2}


@dataclass(frozen=True, kw_only=True)
class Family:
    """What config.json does not say. vLLM must build it from the layers of `deepseek_v2.py`."""

    name: str  # as users know it
    model_type: str
    architecture: str
    # The keys of `tiny-model`'s config.json that are the family's own: its published head widths
    # and rope, with few layers. Its lookup task needs three, and an indexer in layer 1 or 2.
    tiny_config: Mapping[str, object]
    # Whether vLLM itself sets --dcp-q-replicate and --dcp-comm-backend a2a for it.
    vllm_sets_dcp_exchange: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The shape of a whole model, before any rank takes its share."""

    num_layers: int  # without the draft layers, whose numbers follow these
    num_draft_layers: int  # in the checkpoint, whether or not the engine drafts
    hidden_size: int
    vocab_size: int

    heads: int
    query_rank: int
    latent_width: int
    key_width: int  # of a head, without its rope part
    rope_width: int
    value_width: int
    rope_theta: float
    has_yarn: bool

    indexer_heads: int
    indexer_width: int
    # Whether the indexer rotates neighbours, as the attention always does, or the two halves.
    indexer_rope_interleaved: bool
    top_k: int
    reusing_layers: frozenset[int]  # they have no indexer, and attend to an earlier layer's top-k
    draft_steps_share_topk: bool

    dense_width: int
    first_expert_layer: int
    expert_layer_step: int
    num_experts: int
    shared_experts: int
    expert_width: int
    experts_per_token: int
    expert_groups: int
    top_groups: int
    renormalises_routing: bool

    @classmethod
    def of(cls, config: "PreTrainedConfig | SimpleNamespace") -> Self:
        """From the keys of config.json, read as vLLM's model class reads them."""
        rope = config.rope_parameters
        return cls(
            num_layers=config.num_hidden_layers,
            num_draft_layers=getattr(config, "num_nextn_predict_layers", None) or 0,
            hidden_size=config.hidden_size,
            vocab_size=config.vocab_size,
            heads=config.num_attention_heads,
            query_rank=config.q_lora_rank,
            latent_width=config.kv_lora_rank,
            key_width=config.qk_nope_head_dim,
            rope_width=config.qk_rope_head_dim,
            value_width=config.v_head_dim,
            rope_theta=rope.get("rope_theta", 10_000),
            has_yarn=rope["rope_type"] != "default",
            indexer_heads=config.index_n_heads,
            indexer_width=config.index_head_dim,
            indexer_rope_interleaved=bool(getattr(config, "indexer_rope_interleave", False)),
            top_k=config.index_topk,
            reusing_layers=_reusing_layers(config),
            draft_steps_share_topk=bool(getattr(config, "index_share_for_mtp_iteration", False)),
            dense_width=config.intermediate_size,
            first_expert_layer=config.first_k_dense_replace,
            expert_layer_step=getattr(config, "moe_layer_freq", 1),
            num_experts=config.n_routed_experts,
            shared_experts=config.n_shared_experts or 0,
            expert_width=config.moe_intermediate_size,
            experts_per_token=config.num_experts_per_tok,
            expert_groups=config.n_group,
            top_groups=config.topk_group,
            renormalises_routing=bool(config.norm_topk_prob),
        )

    @classmethod
    def of_json(cls, keys: Mapping[str, Any]) -> Self:
        """From a config.json that leaves nothing to transformers' defaults."""
        # DeepSeek's files have the older spelling, which transformers would translate.
        kind = "yarn" if keys.get("rope_scaling") else "default"
        rope = {"rope_theta": keys.get("rope_theta"), "rope_type": kind}
        return cls.of(SimpleNamespace(**{"rope_parameters": rope, **keys}))

    def has_experts(self, layer: int) -> bool:
        return layer >= self.first_expert_layer and layer % self.expert_layer_step == 0

    def has_indexer(self, layer: int) -> bool:
        return layer not in self.reusing_layers

    def topk_source(self, layer: int) -> int:
        """The layer whose indexer picks the positions to which this one attends."""
        return max(filter(self.has_indexer, range(layer + 1)))


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """A decoder layer with the user's settings applied. `settings.layers.layer_spec` makes it."""

    model: ModelSpec  # for a draft from a folder of its own, that folder's
    index: int  # in the whole model, whatever the pipeline stage
    is_draft: bool
    topk_source: int
    window: int | None  # how many positions it sees, or None for all
    main_format: "CacheFormat"
    indexer_format: "CacheFormat"  # unused in a layer that has no indexer

    @property
    def has_indexer(self) -> bool:
        return self.topk_source == self.index


def _reusing_layers(config: "PreTrainedConfig | SimpleNamespace") -> frozenset[int]:
    layers = range(config.num_hidden_layers)
    if (pattern := getattr(config, "index_topk_pattern", None)) is not None:
        return frozenset(layer for layer, mark in zip(layers, pattern, strict=False) if mark == "S")
    frequency, offset = (getattr(config, *each) for each in TOPK_SHARING_DEFAULTS.items())
    return frozenset(layer for layer in layers if max(layer - offset + 1, 0) % frequency)
