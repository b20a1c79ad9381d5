"""The settings of vllm-ascend's two four-card accuracy runs."""

from tests.e2e.engines import INT8_CACHES, layout, mtp

_SHARED = {
    "enable_prefix_caching": True,
    "block_size": 128,
    "max_model_len": 1024,
    "max_num_batched_tokens": 1024,
    "max_num_seqs": 4,
    "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [4]},
}

DP2_TP2_DCP2 = (
    _SHARED
    | layout(dp=2, tp=2, dcp=2, ep=True)
    | INT8_CACHES
    | mtp()
    | {"additional_config": {"enable_dsa_cp": True}, "long_prefill_token_threshold": 128}
)

TP2_PCP2_DCP4 = _SHARED | layout(tp=2, pcp=2, dcp=4, ep=True, interleave=128)
