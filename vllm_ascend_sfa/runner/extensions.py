"""Changes around methods of vLLM's runner that stay in use. Each gets vLLM's own method first."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner
from vllm.v1.worker.gpu.sample.prompt_logprob import PromptLogprobsWorker
from vllm.v1.worker.gpu.states import RequestState


def prepare_inputs(
    prepare: Callable[..., InputBatch],
    runner: GPUModelRunner,
    scheduled: SchedulerOutput,
    batch: BatchReqState,
    descriptor: BatchExecutionDescriptor,
    *args: object,
    **kw: object,
) -> InputBatch:
    """Show the token-wise replacements only this step's part of the buffers.

    vLLM hands them whole buffers and keeps the token count on the device, so one decode would
    cost as much as the largest prefill.
    """
    whole = runner.input_buffers
    num_tokens = max(batch.num_tokens, descriptor.num_tokens)
    runner.input_buffers = step = copy.copy(whole)
    step.input_ids, step.positions = whole.input_ids[:num_tokens], whole.positions[:num_tokens]
    try:
        return prepare(runner, scheduled, batch, descriptor, *args, **kw)
    finally:
        runner.input_buffers = whole


class _RowTable(Tensor):
    """Stores rows by `index_copy_`: in int64, `index_put_` of over 100 rows is for the AI-CPU."""

    # Results are plain tensors, as those of nn.Parameter are.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __setitem__(self, index: Any, values: Any) -> None:
        if isinstance(index, Tensor):
            self.index_copy_(0, index, values)
        else:
            super().__setitem__(index, values)


def init_request_state(
    init: Callable[..., None], states: RequestState, *args: object, **kwargs: object
) -> None:
    """The runner stores each step's drafts in the midst of `sample_tokens`."""
    init(states, *args, **kwargs)
    states.draft_tokens = states.draft_tokens.as_subclass(_RowTable)


class _FillBySelecting(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is Tensor.masked_fill_ and args[0].dtype == torch.int64:
            target, mask, value = args
            return torch.where(mask, target.new_full((), value), target, out=target)
        return func(*args, **(kwargs or {}))


def partition_batch(
    partition: Callable[..., InputBatch], *args: object, **kwargs: object
) -> InputBatch:
    """PCP clears its padding's int64 positions by `masked_fill_`, which is for the AI-CPU."""
    with _FillBySelecting():
        return partition(*args, **kwargs)


def init_prompt_logprobs(
    init: Callable[..., None],
    worker: PromptLogprobsWorker,
    max_num_reqs: int,
    device: torch.device,
    *args: object,
    **kwargs: object,
) -> None:
    """The worker would keep every prompt's `prompt_logprob_token_ids` on the device it is given."""
    init(worker, max_num_reqs, torch.device("cpu"), *args, **kwargs)
