#!/usr/bin/env bash
# DeepSeek-V3.2 W8A8 on one A3 host (16 devices of 64 GiB). Checked with `plan`, not run on NPUs.
#   examples/serve_deepseek_v32.sh MODEL [more flags, such as --host 0.0.0.0]
set -euo pipefail
model=${1:?usage: $0 MODEL [more flags]}

export HCCL_OP_EXPANSION_MODE=AIV

exec vllm serve "$model" \
  --host 127.0.0.1 \
  --quantization ascend \
  --data-parallel-size 2 \
  --tensor-parallel-size 8 \
  --enable-expert-parallel \
  --max-model-len 8192 \
  --max-num-batched-tokens 4096 \
  --max-num-seqs 16 \
  --gpu-memory-utilization 0.92 \
  --speculative-config '{"method": "mtp", "num_speculative_tokens": 3}' \
  --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY"}' \
  --tokenizer-mode deepseek_v32 \
  --reasoning-parser deepseek_v3 \
  "${@:2}"
