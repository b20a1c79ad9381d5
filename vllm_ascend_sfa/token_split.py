"""Which steps a TP group splits by token. docs/prefill.md explains the figures.

A split step gathers some of each layer's weights, and then sends fewer bytes for each token. So it
pays from a certain size on, which follows from the configuration alone.
"""

from typing import NamedTuple

from vllm.config import VllmConfig

from vllm_ascend_sfa.cache.formats import INDEXER_WIDTH, LATENT_WIDTH, ROPE_WIDTH
from vllm_ascend_sfa.models import ModelSpec, model_dtype, model_spec
from vllm_ascend_sfa.ops.limits import POWERS_OF_TWO
from vllm_ascend_sfa.settings.formats import main_cache_format
from vllm_ascend_sfa.settings.parsed import add_notice, settings_of

# The experts may pool a step of this many tokens on all DP and PCP ranks, and need it whole then.
MOST_POOLED_TOKENS = 64
# An A3 reads about 1.2 TB/s from its memory, and sends about 120 GB/s.
READS_FOR_ONE_SENT = 10
# Gathering this few weights takes about as long as starting a collective does.
_NEGLIGIBLE_WEIGHTS = 4 << 20


class _Costs(NamedTuple):
    """Bytes for one layer with experts, for each TP rank beyond the first."""

    weights: int  # sent once in a split step
    sent: float  # saved for each token
    fetched: int  # saved for each token: its picked cache rows


def splits_tokens(config: VllmConfig, tokens: int) -> bool:
    """Whether a step with a prefill is split, given all the tokens of one TP group."""
    least = least_split_step(config)
    return least is not None and tokens >= least


def least_split_step(config: VllmConfig) -> int | None:
    """By default a split must send fewer bytes. On request it need only be faster, by estimate."""
    asked, parallel = settings_of(config).enable_dsa_cp, config.parallel_config
    if asked is False or parallel.tensor_parallel_size == 1 or not _takes_all_heads(config):
        return None
    holders = parallel.data_parallel_size * parallel.prefill_context_parallel_size
    least = 1 if holders == 1 else MOST_POOLED_TOKENS // holders + 1
    if asked and sum(_attention_weights(model_spec(config))) <= _NEGLIGIBLE_WEIGHTS:
        return least
    weights, saved, fetched = _costs(config)
    if asked:
        saved += fetched / READS_FOR_ONE_SENT
    return max(least, int(weights / saved) + 1) if saved > 0 else None


def least_split_batch(config: VllmConfig) -> int | None:
    """In tokens of all PCP ranks, or None if the scheduler makes no step that large."""
    least = (least_split_step(config) or 0) * config.parallel_config.prefill_context_parallel_size
    return least if 0 < least <= config.scheduler_config.max_num_batched_tokens else None


def note_if_never_split(config: VllmConfig) -> None:
    if not settings_of(config).enable_dsa_cp or least_split_batch(config) is not None:
        return
    if not _takes_all_heads(config):
        why = f"the vendor's attention does not take all {model_spec(config).heads} heads on a rank"
    elif least := least_split_step(config):
        batch = least * config.parallel_config.prefill_context_parallel_size
        why = f"a split by token needs --max-num-batched-tokens of at least {batch}"
    else:
        why = "a split by token would be slower at any size"
    add_notice(config, f"enable_dsa_cp shares out only the indexer's queries: {why}.")


def largest_unsplit_step(config: VllmConfig) -> int:
    """A step of decodes alone is never split."""
    scheduler, least = config.scheduler_config, least_split_step(config)
    if least is None:
        return scheduler.max_num_batched_tokens
    decodes = scheduler.max_num_seqs * (1 + config.num_speculative_tokens)
    return min(max(least - 1, decodes), scheduler.max_num_batched_tokens)


def _takes_all_heads(config: VllmConfig) -> bool:
    """Then the operators that were chosen for a rank's heads serve for all heads too."""
    return model_spec(config).heads in POWERS_OF_TWO


def _attention_weights(model: ModelSpec) -> tuple[int, int]:
    """How many numbers q_b_proj and kv_b_proj hold."""
    return (
        model.query_rank * model.heads * (model.key_width + ROPE_WIDTH),
        LATENT_WIDTH * model.heads * (model.key_width + model.value_width),
    )


def _costs(config: VllmConfig) -> _Costs:
    model, parallel = model_spec(config), config.parallel_config
    tp, floats = parallel.tensor_parallel_size, model_dtype(config.model_config).itemsize
    schemes = getattr(config.quant_config, "schemes", {})

    def scheme(name: str) -> str:
        return schemes.get(f"model.layers.{model.num_layers - 1}.{name}", "FLOAT")

    def size(name: str) -> int:
        return floats if scheme(name) == "FLOAT" else 1

    query_up, key_value_up = _attention_weights(model)
    weights = query_up * size("self_attn.q_b_proj") + key_value_up * floats
    row = model.hidden_size * floats
    # Only a static o_proj can round its input before the ranks exchange it.
    values = (
        model.heads * model.value_width * (1 if scheme("self_attn.o_proj") == "W8A8" else floats)
    )
    sent = (LATENT_WIDTH + ROPE_WIDTH + INDEXER_WIDTH) * floats + values / tp + row
    if exchanges_all_to_all(config):
        shared = 3 * model.hidden_size * model.expert_width * model.shared_experts
        weights += shared * size("mlp.shared_experts.down_proj")
    else:
        sent += model.hidden_size * size("mlp.experts") + row
    # An unsplit layer takes two sums over the group, and a sum sends each row twice.
    return _Costs(weights, 4 * row - sent, model.top_k * main_cache_format(config).bytes_per_token)


def exchanges_all_to_all(config: VllmConfig) -> bool:
    """Whether the experts of a large step do, as `moe.ways.choose_way` decides."""
    parallel = config.parallel_config
    holders = parallel.data_parallel_size * parallel.prefill_context_parallel_size
    hint = settings_of(config).expert_exchange
    if holders == 1 or hint == "gather" or not parallel.enable_expert_parallel:
        return False
    ranks = holders * parallel.tensor_parallel_size
    return hint is not None or 2 * ranks > model_spec(config).experts_per_token
