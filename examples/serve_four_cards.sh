#!/usr/bin/env bash
# A small DeepSeek-V3.2 on four cards, or on four CPU ranks: two engines of two ranks, with int8 caches.
#   vllm-ascend-sfa tiny-model tiny && examples/serve_four_cards.sh tiny [more flags]
set -euo pipefail
model=${1:?usage: $0 MODEL [more flags]}

exec vllm serve "$model" \
  --host 127.0.0.1 \
  --api-server-count 1 \
  --data-parallel-size 2 \
  --tensor-parallel-size 2 \
  --decode-context-parallel-size 2 \
  --enable-expert-parallel \
  --additional-config '{"enable_dsa_cp": true}' \
  --kv-cache-dtype int8 \
  --attention-config '{"indexer_kv_dtype": "int8"}' \
  --max-model-len 2048 \
  --max-num-batched-tokens 512 \
  --max-num-seqs 4 \
  --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [4]}' \
  --tokenizer-mode deepseek_v32 \
  --reasoning-parser deepseek_v3 \
  --tool-call-parser deepseek_v32 \
  --enable-auto-tool-choice \
  "${@:2}"
