"""What an engine measures on its card, and a plan can only estimate."""

import os

from vllm.config import VllmConfig

from vllm_ascend_sfa.cache.formats import INDEXER_WIDTH, LATENT_WIDTH, ROPE_WIDTH
from vllm_ascend_sfa.models import model_spec
from vllm_ascend_sfa.operators import operator_shapes
from vllm_ascend_sfa.runner.memory import draft_logits_bytes, most_decode_tokens

_HCCL_DEFAULT_MEGABYTES = 200
# The residual, a block's input and output, and the shared expert's output.
_LIVE_HIDDEN_STATES = 4
# The gathered logits, their fp32 copy, and top-p's sorted values, masks and sums.
_LIVE_LOGITS = 6


def activation_bytes(config: VllmConfig) -> int:
    """The tensors that are alive together in the widest part of the largest batch."""
    model, shapes = model_spec(config), operator_shapes(config)
    scheduler, size = config.scheduler_config, shapes.dtype.itemsize
    tokens = scheduler.max_num_batched_tokens

    # Each head has its query, that query in the latent space, the result there, and its value.
    head = model.key_width + 2 * (ROPE_WIDTH + LATENT_WIDTH) + model.value_width
    attention = tokens * max(shapes.heads * head, 2 * shapes.indexer_heads * INDEXER_WIDTH)
    dense = tokens * 3 * model.dense_width // config.parallel_config.tensor_parallel_size
    # Routing makes room for every choice of every engine's tokens, wherever its expert is.
    gathered = tokens * config.parallel_config.data_parallel_size
    choice = shapes.hidden_size + 3 * shapes.expert_width
    experts = gathered * (2 * shapes.hidden_size + shapes.routing.top_k * choice)

    hidden_states = _LIVE_HIDDEN_STATES * tokens * shapes.hidden_size * size
    return hidden_states + max(attention, dense, experts) * size


def sampling_bytes(config: VllmConfig) -> int:
    return _LIVE_LOGITS * most_decode_tokens(config) * config.model_config.get_vocab_size() * 4


def buffer_bytes(config: VllmConfig) -> int:
    """What stays allocated beside the weights: HCCL's buffers and the runner's large ones."""
    parallel, model = config.parallel_config, model_spec(config)
    pooled = parallel.data_parallel_size * parallel.prefill_context_parallel_size > 1
    sizes = (
        parallel.tensor_parallel_size,
        parallel.decode_context_parallel_size,
        parallel.prefill_context_parallel_size,
        parallel.data_parallel_size,
        # The experts of several TP groups exchange tokens in a group of their own.
        parallel.tensor_parallel_size if pooled else 1,
        # One group passes hidden states on, and another brings the sampled tokens back.
        parallel.pipeline_parallel_size,
        parallel.pipeline_parallel_size,
    )
    asked = os.environ.get("HCCL_BUFFSIZE", "")
    megabytes = int(asked) if asked.isdecimal() else _HCCL_DEFAULT_MEGABYTES
    hccl = sum(size > 1 for size in sizes) * 2 * megabytes << 20

    scheduler = config.scheduler_config
    picks = scheduler.max_num_batched_tokens * model.top_k * 4
    token_ids = scheduler.max_num_seqs * config.model_config.max_model_len * 4
    return hccl + picks + token_ids + draft_logits_bytes(config)
