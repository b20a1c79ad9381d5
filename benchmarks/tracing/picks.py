"""One rank's attention to its shard of an int8 cache at DCP 16, traced without an engine."""

import os
from pathlib import Path

import torch
from vllm import EngineArgs

from benchmarks.pages import ROOT
from benchmarks.tracing.cases import BLOCK_SIZE, MAX_MODEL_LEN, WIDE_DCP
from benchmarks.tracing.marks import note, with_values
from vllm_ascend_sfa.cache.batch import PagedBatch
from vllm_ascend_sfa.cache.formats import LATENT_WIDTH, ROPE_WIDTH
from vllm_ascend_sfa.cache.layouts import ShardedLayout
from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.operators import operators_for
from vllm_ascend_sfa.ops.dcp import ATTEND_TO_SHARD
from vllm_ascend_sfa.ops.dcp.message import Shard
from vllm_ascend_sfa.settings.layers import layer_spec


@torch.inference_mode()
def trace(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(DRY_NPU_TRACE=str(folder / "trace"), DRY_NPU_DEVICES=str(WIDE_DCP.dcp))
    ranks, tokens = WIDE_DCP.dcp, WIDE_DCP.requests
    config = EngineArgs(
        str(ROOT / "examples/configs" / WIDE_DCP.model),
        skip_tokenizer_init=True,
        tensor_parallel_size=ranks,
        decode_context_parallel_size=ranks,
        distributed_executor_backend="mp",
        enable_expert_parallel=True,
        kv_cache_dtype="int8",
        max_model_len=MAX_MODEL_LEN,
        enforce_eager=True,
    ).create_engine_config()
    layer = layer_spec(config, 0)
    with with_values():
        device = current_device().activate(0)
        attend = operators_for(config, layer)[ATTEND_TO_SHARD]

    def empty(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    heads, columns = layer.model.heads, MAX_MODEL_LEN // (BLOCK_SIZE * ranks)
    query = (empty(tokens, heads, n, dtype=torch.bfloat16) for n in (LATENT_WIDTH, ROPE_WIDTH))
    cache = empty(WIDE_DCP.blocks, BLOCK_SIZE, layer.main_format.bytes_per_token, dtype=torch.int8)
    batch = PagedBatch(empty(tokens), empty(tokens), empty(tokens, columns))
    shard = Shard(batch, 0, ShardedLayout(BLOCK_SIZE, ranks, 1), heads // ranks)
    note("rank 0")
    note(f"step {tokens}")
    attend(*query, (cache,), empty(tokens, layer.model.top_k), shard, 1.0)
