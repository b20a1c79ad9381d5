"""The draw and the verification of drafts by this package's AscendC kernels."""

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.sampling.arguments import Odds
from vllm_ascend_sfa.ops.sampling.noise import rotated_tokens

TILE = 4096  # tokens that a core takes at a time
_WINNERS_PER_TILE = 64


def draw_tokens(
    logits: Tensor,
    requests: Tensor,
    positions: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    use_fp64: bool = False,
) -> Tensor:
    tiles = -(-logits.shape[1] // TILE)
    scores = logits.new_empty(len(logits), tiles * _WINNERS_PER_TILE, dtype=torch.float32)
    tokens = torch.empty_like(scores, dtype=torch.int64)
    words = rotated_tokens(tiles * TILE, logits.device)
    torch.ops.ascend_sfa.race_tokens(
        logits, requests, positions, temperature, seeds, words, scores, tokens
    )
    # Many cores share a row, so stock operators pick among their winners.
    return tokens.gather(1, scores.argmax(dim=1, keepdim=True)).squeeze(1)


def accept_drafts(
    chosen: Tensor, inputs: Tensor, starts: Tensor, width: int, odds: Odds | None = None
) -> tuple[Tensor, Tensor]:
    tokens, counts = chosen.new_empty(len(starts) - 1, width), starts.new_empty(len(starts) - 1)
    torch.ops.ascend_sfa.accept_drafts(
        chosen, inputs, starts, *(odds or (None, None, None)), tokens, counts
    )
    return tokens, counts
