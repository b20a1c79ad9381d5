"""GLM-5 to 5.2: wider heads, an interleaved indexer rope, and layers that reuse top-k."""

from vllm_ascend_sfa.models.spec import Family

FAMILY = Family(
    name="GLM-5",
    model_type="glm_moe_dsa",
    architecture="GlmMoeDsaForCausalLM",
    vllm_sets_dcp_exchange=True,
    tiny_config={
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
)
