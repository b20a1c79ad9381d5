"""DeepSeek-V3.2: YaRN, grouped routing, and an indexer in every layer."""

from vllm_ascend_sfa.models.spec import Family

FAMILY = Family(
    name="DeepSeek-V3.2",
    model_type="deepseek_v32",
    architecture="DeepseekV32ForCausalLM",
    tiny_config={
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
)
