"""vLLM's MTP layer in fewer launches. A step runs it once for each draft."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vllm_ascend_sfa.ops.matmul import linear

if TYPE_CHECKING:
    from vllm.model_executor.models.deepseek_mtp import DeepSeekMultiTokenPredictorLayer


class DraftForward:
    """Takes the place of `forward` in one instance of the layer."""

    is_first_step = True
    """Later steps follow an earlier draft, so none of their tokens is at position 0."""

    def __init__(self, layer: "DeepSeekMultiTokenPredictorLayer") -> None:
        self._layer = layer
        layer.forward = self  # type: ignore[method-assign,assignment]
        # vLLM would norm the result a second time on its way to the logits.
        layer.shared_head.forward = lambda hidden_states: hidden_states  # type: ignore[method-assign]
        # In fp16 vLLM shrinks what every layer adds, and in layer 0 the residual that they add to.
        # The draft starts a residual of its own.
        layer.mtp_block.layer_idx = 0

    def __call__(
        self,
        input_ids: Tensor,
        positions: Tensor,
        previous_hidden_states: Tensor,
        inputs_embeds: Tensor,
        spec_step_index: int = 0,
    ) -> tuple[Tensor, Tensor]:
        """The normed result, both for the logits and for the next draft."""
        layer = self._layer
        if self.is_first_step:
            inputs_embeds.masked_fill_(positions.unsqueeze(-1) == 0, 0)
        both = torch.cat([layer.enorm(inputs_embeds), layer.hnorm(previous_hidden_states)], -1)
        # A CPU would multiply in 16 bits in `eh_proj` itself, which is a plain torch layer.
        hidden_states, residual = layer.mtp_block(
            positions=positions, hidden_states=linear(both, layer.eh_proj.weight), residual=None
        )
        normed, _ = layer.shared_head.norm(hidden_states, residual)
        return normed, normed
