"""The vendor's dense attention. It takes lengths from the host, so no graph of a step holds it."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from vllm_ascend_sfa.cache.formats import Planes
from vllm_ascend_sfa.ops.attention.vendor import CAUSAL
from vllm_ascend_sfa.ops.dense.runs import PAGE, DenseRun

_MASK_SIZE = 2048  # whatever the lengths are


def dense_attention(
    latent: Tensor, rope: Tensor, keys: Planes, runs: Sequence[DenseRun], scale: float, out: Tensor
) -> None:
    latent, rope = latent.contiguous(), rope.contiguous()
    key, key_rope = keys
    no_lse = out.new_empty(1, dtype=torch.float32)
    for run in runs:
        tokens = slice(run.start, run.stop)
        torch.ops.npu.npu_fused_infer_attention_score.out(
            latent[tokens],
            key,
            key,
            query_rope=rope[tokens],
            key_rope=key_rope,
            atten_mask=_causal_mask(out.device),
            actual_seq_lengths=run.query_ends,
            actual_seq_lengths_kv=run.key_lens,
            block_table=run.page_table,
            block_size=PAGE,
            num_heads=latent.shape[1],
            num_key_value_heads=1,
            scale=scale,
            input_layout="TND",
            sparse_mode=CAUSAL,
            out=[out[tokens], no_lse],
        )


@cache
def _causal_mask(device: torch.device) -> Tensor:
    """The probe makes it, before the memory is profiled."""
    return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool, device="cpu").triu_(1).to(device)
