"""vLLM's MTP speculator on this plugin's graphs: one for the first draft step, one for the rest."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor, nn
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_ascend_sfa.graph.manager import DraftGraphManager
from vllm_ascend_sfa.runner.draft_layer import DraftForward
from vllm_ascend_sfa.runner.lockstep import LockstepSpeculator
from vllm_ascend_sfa.runner.pcp import AscendSFAPCPManager

if TYPE_CHECKING:
    from vllm.model_executor.models.deepseek_mtp import DeepSeekMultiTokenPredictorLayer


class AscendSFASpeculator(LockstepSpeculator):
    pcp_manager: AscendSFAPCPManager | None

    def load_draft_model(
        self, target_model: nn.Module, target_attn_layer_names: set[str]
    ) -> nn.Module:
        model = super().load_draft_model(target_model, target_attn_layer_names)
        layers = model.get_submodule("model.layers").children()
        self._forwards = [
            DraftForward(cast("DeepSeekMultiTokenPredictorLayer", layer)) for layer in layers
        ]
        return model

    def on_prefill_begin(self, num_reqs: int) -> None:
        super().on_prefill_begin(num_reqs)
        for forward in self._forwards:
            forward.is_first_step = True

    def on_multi_step_decode_begin(self, num_reqs: int) -> None:
        super().on_multi_step_decode_begin(num_reqs)
        for forward in self._forwards:
            forward.is_first_step = False

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        config = self.vllm_config
        # vLLM accepts the draft's enforce_eager, and then reads only the target's.
        mode = CUDAGraphMode.NONE if self.speculative_config.enforce_eager else cudagraph_mode
        self.prefill_cudagraph_manager = DraftGraphManager(
            config,
            self.device,
            mode,
            decode_query_lens=config.get_decode_cudagraph_query_lens(
                self.num_speculative_steps + 1
            ),
            # The first step reuses the target's metadata, which under PCP is in PCP's own buffers.
            buffers=self.pcp_manager.step_buffers() if self.pcp_manager else None,
        )
        self.decode_cudagraph_manager = DraftGraphManager(
            config,
            self.device,
            mode,
            decode_query_lens={1: self.max_num_reqs},
            decode_request_sizes=config.get_draft_decode_cudagraph_request_sizes(),
        )

    def propose(self, input_batch: InputBatch, *args: Any, **kwargs: Any) -> Tensor:
        if self.pcp_manager is not None and kwargs.get("dummy_run"):
            # Later steps read the unsplit batch's tables, which an idle rank has not cleared.
            self.block_tables.get_dummy_block_tables(input_batch.num_reqs)
        return super().propose(input_batch, *args, **kwargs)

    def _run_fused_multi_step_decode(
        self,
        num_reqs: int,
        skip_attn: bool,
        batch_desc: BatchExecutionDescriptor,
        num_tokens_across_dp: Tensor | None,
        seq_lens_cpu_upper_bound: Tensor,
        num_speculative_steps: int,
    ) -> None:
        """Build the metadata once for all later steps, with the last one's bounds on the contexts.

        vLLM bounds them for the first, and before a replay builds nothing. A graph would then keep
        the tables, the padding and the bounds of its capture.
        """
        # Under DP an eager step is padded too. vLLM tells the builders only of a graph's padding.
        padded = replace(batch_desc, cg_mode=CUDAGraphMode.FULL, num_reqs=batch_desc.num_tokens)
        metadata = None
        if not skip_attn:
            last_step = num_speculative_steps - 1
            metadata = self._build_uniform_attn_metadata(
                padded, num_reqs, 1, seq_lens_cpu_upper_bound, last_step
            )
        self._prepare_eplb_forward(num_reqs)
        if batch_desc.cg_mode == CUDAGraphMode.FULL:
            assert self.decode_cudagraph_manager is not None
            self.decode_cudagraph_manager.run_fullgraph(batch_desc)
            return
        self._fused_multi_step_decode(
            num_reqs,
            batch_desc.num_tokens,
            metadata,
            None,  # the layers take their slots from the metadata
            num_tokens_across_dp,
            batch_desc.cg_mode,
            num_speculative_steps,
        )

    def _fused_multi_step_decode(self, *args: Any, **kwargs: Any) -> None:
        """vLLM gives the balancer the number of real rows here, where a graph would freeze it."""
        balancer, self.eplb_state = self.eplb_state, None
        try:
            super()._fused_multi_step_decode(*args, **kwargs)
        finally:
            self.eplb_state = balancer
