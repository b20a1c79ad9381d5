"""Spare the gathers of a step of decodes, in which every token has a row of logits."""

import copy
from collections.abc import Callable

from torch import Tensor
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.output import SamplerOutput

Sampled = tuple[SamplerOutput, Tensor, Tensor]


def sample_from_views(
    sample: Callable[[GPUModelRunner, Tensor, InputBatch, GrammarOutput | None], Sampled],
    runner: GPUModelRunner,
    hidden_states: Tensor,
    input_batch: InputBatch,
    grammar_output: GrammarOutput | None,
) -> Sampled:
    scores_all = input_batch.cu_num_logits_np[-1] == input_batch.num_tokens
    if scores_all and not input_batch.is_prefilling_np.any():
        input_batch = copy.copy(input_batch)
        # vLLM only indexes with it: the hidden states, the positions and the input tokens.
        input_batch.logits_indices = slice(input_batch.num_tokens)  # type: ignore[assignment]
    return sample(runner, hidden_states, input_batch, grammar_output)
