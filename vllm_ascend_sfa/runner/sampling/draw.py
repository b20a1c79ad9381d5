"""Choose the next token: the largest logit, after adding Gumbel noise unless greedy."""

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.sampler import Sampler

from vllm_ascend_sfa.runner.indexing import arange_like
from vllm_ascend_sfa.runner.sampling.noise import gumbel_noise
from vllm_ascend_sfa.runner.sampling.truncation import keep_top_tokens

# Keeps a draft's noise apart from the noise that the target draws at the same position. vLLM adds
# it, but no position has this bit, and CANN may round a scalar this large before it adds it.
_DRAFT_POSITION_OFFSET = 1 << 30


def apply_temperature(logits: Tensor, expanded_idx_mapping: Tensor, temperature: Tensor) -> None:
    logits.div_(temperature_divisor(temperature[expanded_idx_mapping]))


def sample_tokens(
    sampler: Sampler,
    processed_logits: Tensor,
    expanded_idx_mapping: Tensor,
    idx_mapping_np: np.ndarray,
    pos: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    has_topp_only_rows: bool,
    use_fused_sampler: bool,
) -> tuple[Tensor, Tensor]:
    states = sampler.sampling_states
    keep_top_tokens(states, processed_logits, idx_mapping_np, top_k, top_p)
    if not states.temperature.np[idx_mapping_np].any():
        return processed_logits.argmax(dim=-1), processed_logits
    sampled = gumbel_sample(
        processed_logits,
        expanded_idx_mapping,
        states.temperature.gpu,
        states.seeds.gpu,
        pos,
        apply_temperature=False,
        is_drafting=False,
        use_fp64=sampler.use_fp64_gumbel,
    )
    return sampled, processed_logits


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
    noise = gumbel_noise(seeds, pos[: len(reqs)], logits.shape[1], use_fp64)
    return noise.mul_((row_temperature != 0).unsqueeze(1)).add_(logits).argmax(dim=-1)


def temperature_divisor(temperature: Tensor) -> Tensor:
    return temperature.masked_fill(temperature == 0, 1).unsqueeze(1)


def _cache_logits(cache: Tensor, rows: Tensor, steps: Tensor, logits: Tensor) -> None:
    # Entries without a row repeat another entry's write. If none has one, all rewrite an old row.
    entries = torch.where(rows >= 0, arange_like(len(rows), steps), rows.argmax())
    rows = rows[entries]
    index = (rows.clamp(min=0), steps[entries])
    cache[index] = torch.where((rows >= 0).unsqueeze(1), logits[entries], cache[index])
