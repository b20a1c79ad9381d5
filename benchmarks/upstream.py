"""vllm-ascend's own metadata builders, made to run on CPU tensors."""

import importlib.machinery
import importlib.util
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import torch

REQUIREMENT = "vllm-ascend==0.35.0rc1"
_VENDOR_MODULES = "torch_npu", "torch_npu._C", "torch_npu._C._distributed_c10d", "acl", "acl.rt"


def install(folder: Path) -> None:
    """Make the wheel importable from `folder`. Its builders call nothing of what is mocked."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:"]
    subprocess.run([*pip, "--target", str(folder), REQUIREMENT], check=True, stdout=sys.stderr)
    # transformers would take the mock below for an NPU, if it had not looked already.
    importlib.import_module("vllm.model_executor.models.deepseek_v2")
    sys.path.insert(0, str(folder))
    absent = () if importlib.util.find_spec("scipy") else ("scipy", "scipy.linalg")
    for name in (*_VENDOR_MODULES, *absent):
        spec = importlib.machinery.ModuleSpec(name, None)
        sys.modules[name] = MagicMock(__path__=[], __spec__=spec)
    torch.npu = MagicMock(Stream=object, Event=object, NPUGraph=object)
    importlib.import_module("vllm_ascend.ops")  # its other modules import each other in a cycle


def builders(config: Any, device: torch.device) -> tuple[Any, Any]:
    """The attention's and the indexer's, for the first rank of the DCP group."""
    from vllm_ascend.attention import indexer, utils
    from vllm_ascend.attention.context_parallel import common_cp, sfa_cp
    from vllm_ascend.ops import rotary_embedding as rope

    def angles(*rows: int) -> torch.Tensor:
        return torch.ones(*rows, 64, dtype=torch.bfloat16, device=device)

    tokens, longest = config.scheduler_config.max_num_batched_tokens, 1 << 17
    if rope._cos_cache is None:
        rope._cos_cache, rope._sin_cache = angles(longest), angles(longest)
        rope._cos_mla, rope._sin_mla = angles(tokens, 1, 1), angles(tokens, 1, 1)
    size = config.parallel_config.decode_context_parallel_size
    group = SimpleNamespace(world_size=size, rank_in_group=0)
    spec = SimpleNamespace(block_size=config.cache_config.block_size)
    with (
        patch.object(common_cp, "get_dcp_group", lambda: group),
        patch.object(utils, "get_current_vllm_config", lambda: config),
    ):
        return (
            sfa_cp.AscendSFADCPMetadataBuilder(spec, ["attn"], config, device),
            indexer.AscendSFAIndexerMetadataBuilder(spec, ["indexer"], config, device),
        )


def step_input(common: Any, config: Any) -> Any:
    """vLLM's description of a step, with the fields that vllm-ascend's runner adds."""
    from vllm_ascend.attention.context_parallel.sfa_dcp_utils import get_dcp_local_seq_lens
    from vllm_ascend.attention.utils import AscendCommonAttentionMetadata

    parallel = config.parallel_config
    local_lens = get_dcp_local_seq_lens(
        common.seq_lens,
        parallel.decode_context_parallel_size,
        0,
        parallel.cp_kv_cache_interleave_size,
    )
    shared = (
        "query_start_loc query_start_loc_cpu seq_lens num_reqs num_actual_tokens max_query_len "
        "max_seq_len block_table_tensor slot_mapping positions is_prefilling"
    )
    return AscendCommonAttentionMetadata(
        **{name: getattr(common, name) for name in shared.split()},
        _seq_lens_cpu=common.seq_lens_cpu_upper_bound,
        num_input_tokens=common.num_actual_tokens,
        dcp_local_seq_lens=local_lens,
    )
