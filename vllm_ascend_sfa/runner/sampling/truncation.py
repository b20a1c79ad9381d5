"""Min-p, top-k and top-p."""

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.states import SamplingStates

from vllm_ascend_sfa.ops.indexing import take
from vllm_ascend_sfa.ops.sampling import KEEP_TOP_TOKENS
from vllm_ascend_sfa.ops.sampling.arguments import Cuts
from vllm_ascend_sfa.runner.operators import step_operators


def apply_min_p(logits: Tensor, expanded_idx_mapping: Tensor, min_p: Tensor) -> None:
    threshold = logits.amax(dim=1) + take(min_p, expanded_idx_mapping).log()
    logits.masked_fill_(logits < threshold.unsqueeze(1), -torch.inf)


def apply_top_k_top_p(
    states: SamplingStates, logits: Tensor, expanded_idx_mapping: Tensor, idx_mapping_np: np.ndarray
) -> Tensor:
    cuts = Cuts.of(
        states.top_k.np[idx_mapping_np], states.top_p.np[idx_mapping_np], logits.shape[1]
    )
    if not (cuts.largest_k or cuts.has_top_p):
        return logits
    top_k, top_p = (take(each.gpu, expanded_idx_mapping) for each in (states.top_k, states.top_p))
    return step_operators()[KEEP_TOP_TOKENS](top_p, top_k, logits, cuts)
