#!/usr/bin/env bash
# GLM-5.2 W4A8 with a context of a million tokens on one A3 host (16 devices of 64 GiB).
# Checked with `plan`, not run on NPUs.
#   examples/serve_glm_5_2.sh MODEL [more flags, such as --host 0.0.0.0]
set -euo pipefail
model=${1:?usage: $0 MODEL [more flags]}

export HCCL_OP_EXPANSION_MODE=AIV

exec vllm serve "$model" \
  --host 127.0.0.1 \
  --quantization ascend \
  --tensor-parallel-size 16 \
  --decode-context-parallel-size 16 \
  --cp-kv-cache-interleave-size 128 \
  --enable-expert-parallel \
  --additional-config '{"enable_dsa_cp": true}' \
  --attention-config '{"indexer_kv_dtype": "int8"}' \
  --max-model-len 1024000 \
  --max-num-batched-tokens 16384 \
  --max-num-seqs 32 \
  --gpu-memory-utilization 0.80 \
  --speculative-config '{"method": "mtp", "num_speculative_tokens": 3}' \
  --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [4, 16, 128]}' \
  --tool-call-parser glm47 \
  --reasoning-parser glm45 \
  --enable-auto-tool-choice \
  "${@:2}"
