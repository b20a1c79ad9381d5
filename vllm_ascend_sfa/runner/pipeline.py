"""Handing the top-k to a pipeline stage whose first layer reuses it. vLLM does not."""

import torch
from vllm.sequence import IntermediateTensors

from vllm_ascend_sfa.layers.mla import SparseMLA
from vllm_ascend_sfa.models import ModelSpec

_TOPK = "topk_indices"


def relay_topk(model: torch.nn.Module, received: IntermediateTensors | None) -> None:
    """Add the top-k buffer to what this stage receives and sends, where a stage needs it."""
    stage = model.get_submodule("model")
    reusing = ModelSpec.of(stage.config).reusing_layers
    picks = next(
        each for each in stage.modules() if isinstance(each, SparseMLA)
    ).topk_indices_buffer
    assert picks is not None

    if stage.start_layer in reusing:
        assert received is not None
        # Idle and warm-up steps receive nothing, and must still find valid picks.
        received.tensors[_TOPK] = picks.fill_(-1)

    def send(module: torch.nn.Module, arguments: object, output: IntermediateTensors) -> None:
        output.tensors[_TOPK] = picks[: output["hidden_states"].shape[0]]

    if stage.end_layer in reusing:
        model.register_forward_hook(send)
