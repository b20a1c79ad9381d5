"""Choose the next token: the largest logit, after adding Gumbel noise unless greedy."""

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.sample.states import SamplingStates

from vllm_ascend_sfa.ops.indexing import arange_like, take
from vllm_ascend_sfa.ops.sampling import DRAW_TOKENS
from vllm_ascend_sfa.runner.operators import step_operators

# Keeps a draft's noise apart from the noise that the target draws at the same position. vLLM adds
# it, but no position has this bit, and CANN may round a scalar this large before it adds it.
_DRAFT_POSITION_OFFSET = 1 << 30


def apply_temperature(
    states: SamplingStates, logits: Tensor, expanded_idx_mapping: Tensor, idx_mapping_np: np.ndarray
) -> None:
    on_host = states.temperature.np[idx_mapping_np]
    if ((on_host == 0) | (on_host == 1)).all():
        return
    temperature = take(states.temperature.gpu, expanded_idx_mapping)
    logits.div_(temperature.unsqueeze(1) if on_host.all() else temperature_divisor(temperature))


def sample(
    sampler: Sampler,
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    idx_mapping: Tensor,
    idx_mapping_np: np.ndarray,
    pos: Tensor,
    input_ids: Tensor,
    expanded_local_pos: Tensor,
    seq_lens_upper_bound_np: np.ndarray,
    return_logprobs: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns each row's token and the processed logits."""
    logits = sampler.apply_sampling_params(
        logits,
        expanded_idx_mapping,
        idx_mapping,
        idx_mapping_np,
        pos,
        input_ids,
        expanded_local_pos,
        seq_lens_upper_bound_np,
    )
    if is_greedy(sampler, idx_mapping_np):
        return likeliest(logits), logits
    return draw(sampler, logits, expanded_idx_mapping, pos), logits


def is_greedy(sampler: Sampler, idx_mapping_np: np.ndarray) -> bool:
    return not sampler.sampling_states.temperature.np[idx_mapping_np].any()


def likeliest(logits: Tensor) -> Tensor:
    """vLLM's greedy drafts first pass over the logits to skip NaN. Any token will do there."""
    return logits.argmax(dim=-1)


def draw(sampler: Sampler, logits: Tensor, reqs: Tensor, pos: Tensor) -> Tensor:
    states = sampler.sampling_states
    return step_operators()[DRAW_TOKENS](
        logits, reqs, pos, states.temperature.gpu, states.seeds.gpu, sampler.use_fp64_gumbel
    )


def gumbel_sample(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seed: Tensor,
    pos: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    logits_cache: Tensor | None = None,
    logits_cache_col: Tensor | None = None,
    use_fp64: bool = False,
    logits_cache_source: Tensor | None = None,
    logits_cache_row_mapping: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Sample each row. Rows mapped to -1 are padding: greedy, and never cached."""
    reqs = expanded_idx_mapping
    is_real = reqs >= 0
    row_temperature = temperature[reqs] * is_real
    seeds = seed[reqs]
    if bias is not None:
        logits = logits + bias

    if logits_cache is not None:
        assert logits_cache_col is not None
        steps = logits_cache_col.long().expand(len(reqs))
        rows = reqs
        if logits_cache_row_mapping is not None:
            rows = torch.where(is_real, logits_cache_row_mapping[reqs], -1)
        source = logits if logits_cache_source is None else logits_cache_source
        _cache_logits(logits_cache[..., : logits.shape[1]], rows, steps, source)
        seeds = seeds ^ (steps * 2**32)

    if apply_temperature:
        logits = logits / temperature_divisor(row_temperature)
    if is_drafting:
        pos = pos | _DRAFT_POSITION_OFFSET
    entries = arange_like(len(reqs), seeds)
    return step_operators()[DRAW_TOKENS](
        logits, entries, pos[: len(reqs)], row_temperature, seeds, use_fp64
    )


def temperature_divisor(temperature: Tensor) -> Tensor:
    return (temperature + (temperature == 0)).unsqueeze(1)


def _cache_logits(cache: Tensor, rows: Tensor, steps: Tensor, logits: Tensor) -> None:
    # Entries without a row repeat another entry's write. If none has one, all rewrite an old row.
    entries = torch.where(rows >= 0, arange_like(len(rows), steps), rows.argmax())
    rows = rows[entries]
    index = (rows.clamp(min=0), steps[entries])
    cache[index] = torch.where((rows >= 0).unsqueeze(1), logits[entries], cache[index])
