"""A seeded random checkpoint with the head sizes, tensor names and config of the real models."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vllm_ascend_sfa.accuracy.tiny_tokenizer import (
    BOS_TOKEN_ID,
    EOS_TOKEN_ID,
    VOCAB_SIZE,
    write_tokenizer,
)

_MARKER_FILE = "tiny_model.json"
# transformers has no MTP layer and warns of its weights. It reads only model.safetensors, while
# vLLM reads every such file.
MTP_FILE = "mtp.safetensors"

# With random weights a draft cannot know what the target's layers add to the embedding. At this
# size of the embedding it is right about half the time.
_MTP_EMBEDDING_STD = 2.0
_MTP_DENSE_GAIN = 0.25

_COMMON_CONFIG: dict[str, Any] = {
    "attention_bias": False,
    "bos_token_id": BOS_TOKEN_ID,
    "eos_token_id": EOS_TOKEN_ID,
    "first_k_dense_replace": 1,
    "hidden_act": "silu",
    "hidden_size": 192,
    "index_head_dim": 128,
    "intermediate_size": 512,
    "kv_lora_rank": 512,
    "moe_intermediate_size": 128,
    "moe_layer_freq": 1,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_attention_heads": 8,
    "num_experts_per_tok": 4,
    "num_key_value_heads": 8,
    "num_nextn_predict_layers": 0,
    "q_lora_rank": 128,
    "qk_rope_head_dim": 64,
    # GLM ships 1e-5. vLLM gives this value to the two latent norms, while transformers fixes
    # theirs at 1e-6, so only 1e-6 makes both compute the same function.
    "rms_norm_eps": 1e-6,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "tie_word_embeddings": False,
    "topk_method": "noaux_tc",
    "vocab_size": VOCAB_SIZE,
}

_ARCHITECTURE_CONFIG: dict[str, dict[str, Any]] = {
    "deepseek_v32": {
        "architectures": ["DeepseekV32ForCausalLM"],
        "index_n_heads": 64,
        "max_position_embeddings": 163840,
        "n_group": 4,
        "num_hidden_layers": 3,
        "qk_nope_head_dim": 128,
        "rope_scaling": {
            "beta_fast": 32,
            "beta_slow": 1,
            "factor": 40,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 4096,
            "type": "yarn",
        },
        "rope_theta": 10000,
        "topk_group": 2,
        "torch_dtype": "bfloat16",
        "v_head_dim": 128,
    },
    "glm_moe_dsa": {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "dtype": "bfloat16",
        "index_n_heads": 32,
        # With four layers: compute, compute, reuse, compute.
        "index_skip_topk_offset": 2,
        "index_topk_freq": 2,
        "indexer_rope_interleave": True,
        "max_position_embeddings": 202752,
        "n_group": 1,
        "num_hidden_layers": 4,
        "qk_nope_head_dim": 192,
        "rope_interleave": True,
        "rope_parameters": {"rope_theta": 1000000, "rope_type": "default"},
        "topk_group": 1,
        "v_head_dim": 256,
    },
}

ARCHITECTURES = tuple(_ARCHITECTURE_CONFIG)


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    std: float
    mean: float = 0.0


@dataclass(frozen=True)
class TinyModel:
    """The recipe of a checkpoint. A field left at None takes its architecture's default.

    DeepSeek-V3.2 defaults to three layers. GLM defaults to four, of which layer 2 reuses the top-k
    of layer 1 and has no indexer weights. `ship_unused_indexers` adds the weights of such layers,
    as GLM-5.1 does, and changes no other tensor.

    `mtp` adds a draft layer, and weights the target so that some drafts are accepted and some not.
    Without `ship_mtp_head` that layer has no copy of the head and the embedding, as in GLM-5.
    """

    architecture: str = "deepseek_v32"
    num_layers: int | None = None
    index_topk: int = 96
    seed: int = 0
    index_topk_freq: int | None = None
    index_skip_topk_offset: int | None = None
    ship_unused_indexers: bool = False
    mtp: bool = False
    ship_mtp_head: bool = True

    def __post_init__(self) -> None:
        if self.architecture not in ARCHITECTURES:
            raise ValueError(f"architecture {self.architecture!r} is not one of {ARCHITECTURES}")
        for name in ("num_layers", "index_topk", "index_topk_freq", "index_skip_topk_offset"):
            value = getattr(self, name)
            if value is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}")
        if self.seed < 0:
            raise ValueError(f"seed must not be negative, not {self.seed}")
        has_schedule = self.index_topk_freq is not None or self.index_skip_topk_offset is not None
        if has_schedule and self.architecture != "glm_moe_dsa":
            raise ValueError("transformers shares top-k between layers only in glm_moe_dsa")

    @property
    def config(self) -> dict[str, Any]:
        """The content of config.json."""
        chosen = {
            "model_type": self.architecture,
            "num_hidden_layers": self.num_layers,
            "num_nextn_predict_layers": int(self.mtp),
            "index_topk": self.index_topk,
            "index_topk_freq": self.index_topk_freq,
            "index_skip_topk_offset": self.index_skip_topk_offset,
        }
        config = _COMMON_CONFIG | _ARCHITECTURE_CONFIG[self.architecture]
        config |= {key: value for key, value in chosen.items() if value is not None}
        if "index_topk_freq" in config:
            # vLLM reads the frequency and offset; transformers reads this list.
            frequency, offset = config["index_topk_freq"], config["index_skip_topk_offset"]
            config["indexer_types"] = [
                "shared" if max(layer - offset + 1, 0) % frequency else "full"
                for layer in range(config["num_hidden_layers"])
            ]
        return config

    @property
    def indexer_layers(self) -> tuple[int, ...]:
        """The layers that compute their own top-k."""
        config = self.config
        kinds = config.get("indexer_types", ["full"] * config["num_hidden_layers"])
        return tuple(layer for layer, kind in enumerate(kinds) if kind == "full")

    def write(self, directory: str | Path) -> Path:
        """Save weights, config and tokenizer in a new or empty directory, or over a tiny model."""
        import numpy as np
        import torch
        from safetensors.torch import save_file

        directory = Path(directory)
        directory.mkdir(parents=True, exist_ok=True)
        if any(directory.iterdir()) and not (directory / _MARKER_FILE).is_file():
            raise FileExistsError(f"{directory} is not empty and does not hold a tiny model")
        # Written first, so that an interrupted write can be repeated.
        _write_json(directory / _MARKER_FILE, asdict(self))

        weights = {}
        for name, shape, std, mean in self._tensors():
            # A stream per name keeps each tensor independent of which others exist.
            generator = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
            values = torch.from_numpy(generator.standard_normal(shape, dtype=np.float32))
            # Rounded through both 16-bit types, so that every engine dtype loads the same values.
            rounded = (values * std + mean).half().bfloat16()
            weights[name] = rounded.float() if name.endswith("correction_bias") else rounded
        (directory / MTP_FILE).unlink(missing_ok=True)
        if self.mtp:
            draft = self._split_off_draft(weights)
            save_file(draft, directory / MTP_FILE, metadata={"format": "pt"})
        save_file(weights, directory / "model.safetensors", metadata={"format": "pt"})
        _write_json(directory / "config.json", self.config)
        write_tokenizer(directory)
        return directory

    def _split_off_draft(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Remove the draft's tensors, and give it what it shares with the target."""
        prefix = f"model.layers.{self.config['num_hidden_layers']}."
        names = [name for name in weights if name.startswith(prefix)]
        draft = {name.removeprefix(prefix): weights.pop(name) for name in names}
        # The embedding passes through at its size in the target, and meets a similar final norm.
        draft["eh_proj.weight"].diagonal().add_(_MTP_EMBEDDING_STD / draft["enorm.weight"])
        draft["shared_head.norm.weight"] *= weights["model.norm.weight"]
        if self.ship_mtp_head:
            draft["embed_tokens.weight"] = weights["model.embed_tokens.weight"]
            draft["shared_head.head.weight"] = weights["lm_head.weight"]
        return {prefix + name: tensor.half().to(tensor.dtype) for name, tensor in draft.items()}

    def _tensors(self) -> Iterator[_Tensor]:
        config = self.config
        hidden = config["hidden_size"]
        embedding_std, dense_gain = (_MTP_EMBEDDING_STD, _MTP_DENSE_GAIN) if self.mtp else (1, 1)
        yield _Tensor("model.embed_tokens.weight", (VOCAB_SIZE, hidden), embedding_std)
        for layer in range(config["num_hidden_layers"] + self.mtp):
            prefix = f"model.layers.{layer}"
            is_draft = layer == config["num_hidden_layers"]
            if is_draft:
                yield from _draft_ends(prefix, hidden)
            yield _norm(f"{prefix}.input_layernorm", hidden)
            yield from _attention(f"{prefix}.self_attn", config)
            if is_draft or self.ship_unused_indexers or layer in self.indexer_layers:
                yield from _indexer(f"{prefix}.self_attn.indexer", config)
            yield _norm(f"{prefix}.post_attention_layernorm", hidden)
            if layer < config["first_k_dense_replace"]:
                yield from _mlp(f"{prefix}.mlp", hidden, config["intermediate_size"], dense_gain)
            else:
                yield from _moe(f"{prefix}.mlp", config, dense_gain)
        yield _norm("model.norm", hidden)
        yield _linear("lm_head", hidden, VOCAB_SIZE, gain=2.0)


def _linear(name: str, inputs: int, outputs: int, gain: float = 1.0) -> _Tensor:
    """A projection that turns values of unit variance into values of deviation `gain`."""
    return _Tensor(f"{name}.weight", (outputs, inputs), std=gain * inputs**-0.5)


def _norm(name: str, width: int) -> _Tensor:
    return _Tensor(f"{name}.weight", (width,), std=0.2, mean=1.0)


def _attention(prefix: str, config: dict[str, Any]) -> Iterator[_Tensor]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    nope, rope, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    # Attention logits get a deviation near 1.5 (YaRN multiplies them by 1.87). Flatter attention
    # would hide a RoPE fault, and sharper attention would amplify rounding from layer to layer.
    query_gain = 0.75 if "rope_scaling" in config else 1.4
    yield _linear(f"{prefix}.q_a_proj", hidden, q_rank)
    yield _norm(f"{prefix}.q_a_layernorm", q_rank)
    yield _linear(f"{prefix}.q_b_proj", q_rank, heads * (nope + rope), gain=query_gain)
    yield _linear(f"{prefix}.kv_a_proj_with_mqa", hidden, kv_rank + rope)
    yield _norm(f"{prefix}.kv_a_layernorm", kv_rank)
    yield _linear(f"{prefix}.kv_b_proj", kv_rank, heads * (nope + value))
    # A key swapped by rounding must not move the next layer's scores enough to swap many more.
    yield _linear(f"{prefix}.o_proj", heads * value, hidden, gain=0.4)


def _indexer(prefix: str, config: dict[str, Any]) -> Iterator[_Tensor]:
    hidden, heads, width = config["hidden_size"], config["index_n_heads"], config["index_head_dim"]
    yield _linear(f"{prefix}.wq_b", config["q_lora_rank"], heads * width)
    yield _linear(f"{prefix}.wk", hidden, width)
    yield _norm(f"{prefix}.k_norm", width)
    yield _Tensor(f"{prefix}.k_norm.bias", (width,), std=0.2)
    yield _linear(f"{prefix}.weights_proj", hidden, heads)


def _mlp(prefix: str, hidden: int, width: int, gain: float = 1.0) -> Iterator[_Tensor]:
    yield _linear(f"{prefix}.gate_proj", hidden, width)
    yield _linear(f"{prefix}.up_proj", hidden, width)
    yield _linear(f"{prefix}.down_proj", width, hidden, gain)


def _moe(prefix: str, config: dict[str, Any], dense_gain: float) -> Iterator[_Tensor]:
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    experts = config["n_routed_experts"]
    yield _linear(f"{prefix}.gate", hidden, experts)
    yield _Tensor(f"{prefix}.gate.e_score_correction_bias", (experts,), std=0.1)
    # Small, so that an expert swapped by rounding does not drown the errors of attention.
    for expert in range(experts):
        yield from _mlp(f"{prefix}.experts.{expert}", hidden, width, gain=0.15)
    yield from _mlp(f"{prefix}.shared_experts", hidden, width, gain=0.5 * dense_gain)


def _draft_ends(prefix: str, hidden: int) -> Iterator[_Tensor]:
    yield _norm(f"{prefix}.enorm", hidden)
    yield _norm(f"{prefix}.hnorm", hidden)
    yield _linear(f"{prefix}.eh_proj", 2 * hidden, hidden, gain=0.15)
    yield _Tensor(f"{prefix}.shared_head.norm.weight", (hidden,), std=0.05, mean=1.0)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
