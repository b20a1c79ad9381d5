"""The tensors that are alive together in a step on a card, with the worst routing.

`plan` has nothing else to go by. An engine needs them for what its memory profile cannot run: the
attention, which has no cache yet, and the graphs.
"""

from dataclasses import replace

from vllm.config import VllmConfig

from vllm_ascend_sfa.cache.formats import INDEXER_WIDTH, LATENT_WIDTH, ROPE_WIDTH
from vllm_ascend_sfa.checkpoint.formats import FLOAT
from vllm_ascend_sfa.models import LayerSpec
from vllm_ascend_sfa.moe.ways import ExchangeSizes, Way, choose_way, most_bytes
from vllm_ascend_sfa.operators import operator_shapes
from vllm_ascend_sfa.ops.prolog import PROJECT_HEADS
from vllm_ascend_sfa.ops.selection import unsupported
from vllm_ascend_sfa.settings.layers import layer_specs
from vllm_ascend_sfa.token_split import largest_unsplit_step, splits_tokens

# The last layer's output and residual, which vLLM's loop still holds, this layer's residual, and a
# block's normalised input.
_LIVE_HIDDEN_STATES = 4
# Around a draft's layer: the target's output, the embedding, both their norms, and its input.
_HELD_FOR_DRAFT = 5
# Rope tables, lengths, slots and the allocator's rounding, for each token.
_SMALL_TENSORS = 1024


class LayerStep:
    """One layer on one rank, in a step in which its TP group has `tokens`."""

    def __init__(
        self, config: VllmConfig, chip: str, layer: LayerSpec, tokens: int, split: bool
    ) -> None:
        self.config, self.chip, self.layer, self.model = config, chip, layer, layer.model
        self.tokens, self.split = tokens, split
        self.shapes = operator_shapes(config, layer)
        self.floats = self.shapes.dtype.itemsize
        self.row = self.model.hidden_size * self.floats
        self.exchange = replace(
            ExchangeSizes.of(config, chip), int8=self.scheme("mlp.experts") != FLOAT
        )
        self.way = choose_way(self.exchange, tokens)
        self.tp = self.exchange.tp
        self.own_tokens = self.exchange.share(tokens) if split else tokens
        self.heads = self.model.heads if split else self.shapes.heads

    def scheme(self, name: str) -> str:
        schemes = getattr(self.config.quant_config, "schemes", {})
        return schemes.get(f"model.layers.{self.layer.index}.{name}", FLOAT)

    def weight_size(self, name: str) -> int:
        return self.floats if self.scheme(name) == FLOAT else 1

    @property
    def gathered_for_attention(self) -> int:
        """The bytes of q_b_proj and kv_b_proj, which a split step needs whole."""
        model = self.model
        query = model.query_rank * (model.key_width + ROPE_WIDTH)
        query *= self.weight_size("self_attn.q_b_proj")
        key_value = LATENT_WIDTH * (model.key_width + model.value_width) * self.floats
        return self.split * model.heads * (query + key_value)

    @property
    def gathered_for_experts(self) -> int:
        """The bytes of the shared expert, if a split step needs it whole."""
        if not self.split or self.way not in (Way.DISPATCHED, Way.ALL_TO_ALL):
            return 0
        model = self.model
        numbers = 3 * model.hidden_size * model.expert_width * model.shared_experts
        return numbers * self.weight_size("mlp.shared_experts.down_proj")


def largest_steps(config: VllmConfig, chip: str) -> list[LayerStep]:
    """A smaller step that is not split by token may need more than the largest one.

    PCP ranks divide only the prefills of a batch, and the memory profile gives each all of it.
    """
    most = config.scheduler_config.max_num_batched_tokens
    sizes = {(most, splits_tokens(config, most)), (largest_unsplit_step(config), False)}
    return [step for tokens, split in sizes for step in layer_steps(config, chip, tokens, split)]


def layer_steps(config: VllmConfig, chip: str, tokens: int, split: bool) -> list[LayerStep]:
    """The target's first layer, its last dense one, its last, and the draft's."""
    layers = layer_specs(config)
    model = layers[0].model
    dense = max(min(model.first_expert_layer, model.num_layers) - 1, 0)
    kinds = layers[0], layers[dense], *layers[model.num_layers - 1 :]
    return [LayerStep(config, chip, layer, tokens, split) for layer in kinds]


def peak_bytes(step: LayerStep) -> int:
    has_experts = step.model.has_experts(step.layer.index)
    mlp = _experts(step) if has_experts else _mlp(step, step.model.dense_width, "mlp")
    return max(attention_bytes(step), _around_blocks(step) + mlp, _around_layers(step))


def attention_bytes(step: LayerStep) -> int:
    """The peak inside the attention block. Copies of cached rows are in the workspace."""
    model, shapes, floats = step.model, step.shapes, step.floats
    query, is_c8 = LATENT_WIDTH + ROPE_WIDTH, step.layer.main_format.quantised
    is_sharded = shapes.dcp_size > 1
    is_packed = is_c8 or is_sharded
    # Products head by head leave the heads first, and the next operator copies them.
    heads = PROJECT_HEADS.name, replace(shapes, heads=step.heads)
    is_strided = unsupported(heads, step.chip) is not None

    by_head = step.own_tokens * step.heads * floats
    projecting = by_head * (model.key_width + ROPE_WIDTH + query + is_packed * query)
    scoring = by_head * query
    scoring += step.own_tokens * (
        2 * model.indexer_heads * INDEXER_WIDTH * floats + 8 * model.top_k
    )
    # Only the 8-bit attention takes the query's two parts as one tensor.
    copy = (not is_c8) * query if is_packed else is_strided * LATENT_WIDTH
    attending = by_head * (query + copy + (1 + is_sharded) * LATENT_WIDTH)
    values = by_head * model.value_width
    closing = by_head * (query + LATENT_WIDTH) + (1 + is_strided) * values
    # The values are rounded, and a split step also reorders and exchanges them.
    summing = (step.tokens + step.own_tokens) * step.row
    summing += 3 * values if step.split else by_head * query + values * 3 // 2

    # The rounded input, the low-rank query before its norm and after it, and that rounded.
    inputs = model.hidden_size + model.query_rank * ((1 + step.split) * floats + 1)
    held = _around_blocks(step) + step.own_tokens * inputs + step.gathered_for_attention
    reordering = step.gathered_for_attention
    return held + max(reordering, projecting, scoring, attending, closing, summing)


def _around_blocks(step: LayerStep) -> int:
    own, whole = _LIVE_HIDDEN_STATES, 0
    if step.layer.is_draft:
        own, whole = own - 2 + step.split, _HELD_FOR_DRAFT  # no layer comes before it
    elif step.layer.index == 0:
        own, whole = own - 2 + step.split, 1  # the embedding
    return (own * step.own_tokens + whole * step.tokens) * step.row + step.tokens * _SMALL_TENSORS


def _around_layers(step: LayerStep) -> int:
    """The output and residual of all tokens, with the two results of their norm or their sum."""
    whole = _LIVE_HIDDEN_STATES + _HELD_FOR_DRAFT * step.layer.is_draft
    return step.tokens * (whole * step.row + _SMALL_TENSORS)


def _mlp(step: LayerStep, whole_width: int, name: str) -> int:
    """A split step gathers its tokens first."""
    inner = whole_width // step.tp * (2 * step.floats + step.weight_size(f"{name}.down_proj"))
    return step.tokens * (inner + (1 + step.split) * step.row)


def _experts(step: LayerStep) -> int:
    model = step.model
    tokens = step.own_tokens if step.gathered_for_experts else step.tokens
    # The shared expert's result and the rounded tokens outlast the routed experts.
    held = tokens * (step.row + model.hidden_size)
    if step.split and not step.gathered_for_experts:
        held += tokens * step.row  # the tokens of the whole TP group
    routing = tokens * 4 * (model.hidden_size + 2 * model.num_experts)
    reordering = 2 * step.gathered_for_experts
    return held + max(most_bytes(step.exchange, step.tokens), routing, reordering)
