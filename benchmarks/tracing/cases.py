"""The models and loads that are traced.

A model keeps its real widths and has three layers, of which the first is dense. Each of two ranks
holds as many heads and experts as a rank of TP 16.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.pages import ROOT

RANKS, LAYERS, EXPERTS = 2, 3, 32
# What a step computes once for all layers falls to an earlier one than these.
PICKING_LAYER, REUSING_LAYER = 2, 1
CONTEXT, BLOCK_SIZE, MAX_MODEL_LEN, STEP_TOKENS = 3000, 128, 8192, 4096
SAMPLINGS = {"greedy": {"temperature": 0}, "top_p": {"temperature": 1, "top_p": 0.95}}


@dataclass(frozen=True)
class Case:
    model: str = "deepseek-v3.2"
    experts: str = "W8A8_DYNAMIC"
    requests: int = 4
    dcp: int = 1
    drafts: int = 0
    kernels: bool = True

    @property
    def reuses_picks(self) -> bool:
        return self.model == "glm-5.2"

    @property
    def blocks(self) -> int:
        """A prime, by which a cache is known among a launch's operands."""
        return 109 if self.requests <= 4 else 211

    def config(self) -> dict[str, Any]:
        config = json.loads((ROOT / "examples/configs" / self.model / "config.json").read_text())
        heads = config["num_attention_heads"] * RANKS // 16
        config |= {"num_attention_heads": heads, "num_key_value_heads": heads}
        config |= {"num_hidden_layers": LAYERS, "first_k_dense_replace": 1}
        config["n_routed_experts"] = EXPERTS
        if self.reuses_picks:
            config |= {"index_topk_freq": 2, "index_skip_topk_offset": 1}
            config["indexer_types"] = ["full", "shared", "full"]
        return config

    def write_model(self, folder: Path) -> None:
        """Only its description: the engines load dummy weights."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config()))
        schemes = json.dumps(description(self.experts))
        (folder / "quant_model_description.json").write_text(schemes)

    def engine_arguments(self) -> dict[str, Any]:
        sizes = sorted({self.requests, self.requests * (1 + self.drafts)})
        arguments = {
            "load_format": "dummy",
            "quantization": "ascend",
            "skip_tokenizer_init": True,
            "tensor_parallel_size": RANKS,
            "decode_context_parallel_size": self.dcp,
            "enable_expert_parallel": True,
            "block_size": BLOCK_SIZE,
            "max_model_len": MAX_MODEL_LEN,
            "max_num_seqs": self.requests,
            "max_num_batched_tokens": STEP_TOKENS,
            "num_gpu_blocks_override": self.blocks,
            "kv_cache_memory_bytes": 256 << 20,
            # A decode step is the same either way, and many requests then need only one prefill.
            "enable_prefix_caching": self.requests > 4,
            "compilation_config": {
                "mode": 0,
                "cudagraph_mode": "FULL_DECODE_ONLY",
                "cudagraph_capture_sizes": sizes,
            },
        }
        if self.dcp > 1:
            arguments["cp_kv_cache_interleave_size"] = BLOCK_SIZE  # all that vllm-ascend has
        if self.drafts:
            draft = {"method": "mtp", "num_speculative_tokens": self.drafts}
            arguments["speculative_config"] = draft
        return arguments


CASES = {
    "plain": Case(),
    "dcp_mtp": Case(dcp=2, drafts=3),
    "glm": Case(model="glm-5.2"),
    "w4a8": Case(experts="W4A8_DYNAMIC"),
    "plain_64": Case(requests=64),
    "dcp_mtp_64": Case(requests=64, dcp=2, drafts=3),
    "no_kernels": Case(kernels=False),
}


# The load of `picks.py`, which is traced beside this case of ours.
WIDE_DCP, BESIDE_WIDE_DCP = Case(dcp=16), "dcp_mtp"


def description(routed: str, experts: int = EXPERTS) -> dict[str, Any]:
    """As in the published checkpoints: static attention, a float indexer and dynamic MLPs."""

    def projections(block: str, scheme: str) -> dict[str, str]:
        return {f"{block}.{name}_proj": scheme for name in ("gate", "up", "down")}

    static = "q_a_proj kv_a_proj_with_mqa q_b_proj o_proj"
    floats = "kv_b_proj q_a_layernorm kv_a_layernorm"
    floats += " indexer.wq_b indexer.wk indexer.weights_proj indexer.k_norm"
    draft = "embed_tokens enorm hnorm eh_proj shared_head.norm shared_head.head"
    schemes = dict.fromkeys(("model.embed_tokens", "model.norm", "lm_head"), "FLOAT")
    entries: dict[str, Any] = {"version": "1.0.0", "group_size": 0, "metadata": {}}
    entries |= {"model_quant_type": "W8A8", "indexer_quant_type": "INT8_DYNAMIC"}
    for index in range(LAYERS + 1):
        layer = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), "FLOAT")
        layer |= {f"self_attn.{name}": "W8A8" for name in static.split()}
        layer |= {f"self_attn.{name}": "FLOAT" for name in floats.split()}
        if index == 0:
            layer |= projections("mlp", "W8A8_DYNAMIC")
        else:
            layer |= {"mlp.gate": "FLOAT"} | projections("mlp.shared_experts", "W8A8_DYNAMIC")
            for expert in range(experts):
                layer |= projections(f"mlp.experts.{expert}", routed)
        if index == LAYERS:
            layer |= dict.fromkeys(draft.split(), "FLOAT")
        schemes |= {f"model.layers.{index}.{name}": scheme for name, scheme in layer.items()}
        entries[f"model.layers.{index}.self_attn.indexer.quant_type"] = "INT8_DYNAMIC"
    return entries | {f"{name}.weight": scheme for name, scheme in schemes.items()}
