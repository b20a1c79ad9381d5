"""The layouts and loads that are counted."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.pages import ROOT
from benchmarks.tracing.cases import BLOCK_SIZE, description

# The first is dense. The counted one picks its keys, and has a layer on either side.
LAYERS, COUNTED_LAYER = 3, 1
# Prefills continue a cached prefix, so that every query has more than top-k keys to pick from.
PREFIX = 4096


class Load(NamedTuple):
    """One step, which is the same on every DP engine."""

    phase: str  # "prefill" or "decode"
    tokens: int
    routing: str = "even"
    prompts: int = 1  # that share the tokens of a prefill, and its prefix

    def unshared_blocks(self, positions: int) -> int:
        """Those after the prefix, if a block covers so many positions."""
        return self.prompts * math.ceil(self.tokens / self.prompts / positions)


@dataclass(frozen=True)
class Layout:
    model: str
    loads: tuple[Load, ...]
    dp: int = 1
    tp: int = 1
    dcp: int = 1
    pcp: int = 1
    options: dict[str, object] = field(default_factory=dict)

    def write_model(self, folder: Path) -> None:
        """Only its description: the rank loads dummy weights."""
        config = json.loads((ROOT / "examples/configs" / self.model / "config.json").read_text())
        config |= {"num_hidden_layers": LAYERS, "first_k_dense_replace": 1}
        if "indexer_types" in config:
            config |= {"index_topk_freq": 1, "indexer_types": ["full"] * LAYERS}
        schemes = description("W8A8_DYNAMIC", config["n_routed_experts"])
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "quant_model_description.json").write_text(json.dumps(schemes))

    def engine_arguments(self) -> dict[str, Any]:
        most_tokens = max(PREFIX, *(load.tokens for load in self.loads))
        decodes = sorted({load.tokens for load in self.loads if load.phase == "decode"})
        graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": decodes}
        return {
            "load_format": "dummy",
            "quantization": "ascend",
            "skip_tokenizer_init": True,
            "data_parallel_size": self.dp,
            "data_parallel_size_local": 1,
            "tensor_parallel_size": self.tp,
            "decode_context_parallel_size": self.dcp,
            "prefill_context_parallel_size": self.pcp,
            "enable_expert_parallel": True,
            "distributed_executor_backend": "mp",
            "kv_cache_dtype": "int8",
            "attention_config": {"indexer_kv_dtype": "int8"},
            "additional_config": dict(self.options),
            "block_size": BLOCK_SIZE,
            "max_model_len": 4 * most_tokens,
            "max_num_seqs": max(*decodes, *(load.prompts for load in self.loads), 1),
            "max_num_batched_tokens": most_tokens,
            "kv_cache_memory_bytes": 256 << 20,
            "async_scheduling": False,
            "enforce_eager": not decodes,
            "compilation_config": graphs if decodes else {},
        }


def _prefills(tokens: int) -> tuple[Load, ...]:
    return tuple(
        Load("prefill", tokens, routing) for routing in ("even", "apart", "skewed", "same")
    )


_GLM, _V32 = "glm-5.2", "deepseek-v3.2"
_PREFILL, _DECODE = Load("prefill", 4096), Load("decode", 32)
_GATHERING = {"expert_exchange": "gather", "enable_dsa_cp": False}
LAYOUTS = {
    "dp2_tp8": Layout(_V32, (_PREFILL, Load("decode", 16)), dp=2, tp=8),
    "tp16_dcp16": Layout(_V32, (Load("prefill", 4096, prompts=8), _DECODE), tp=16, dcp=16),
    "dp8_tp4": Layout(_GLM, (*_prefills(4096), _DECODE), dp=8, tp=4),
    "dp8_tp4_gather": Layout(_GLM, (_PREFILL, _DECODE), dp=8, tp=4, options=_GATHERING),
    "pcp4_tp8": Layout(_GLM, (Load("prefill", 16384),), pcp=4, tp=8),
    "dp32": Layout(_GLM, (*_prefills(8192), _DECODE), dp=32),
    "dp4_tp16": Layout(_GLM, (_PREFILL, _DECODE), dp=4, tp=16),
    "dp128": Layout(_V32, (_PREFILL, _DECODE), dp=128),
}
