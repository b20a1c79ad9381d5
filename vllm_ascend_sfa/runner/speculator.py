"""vLLM's MTP speculator on this plugin's graphs.

Draft steps are replayed one by one, each after its own metadata has been built, so a step's graph
updates come from the builders that have just described it.
"""

from functools import partial
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

from vllm_ascend_sfa.graph.manager import DraftGraphManager
from vllm_ascend_sfa.ops.matmul import linear


class AscendSFASpeculator(MTPSpeculator):
    def load_draft_model(self, *args: Any) -> torch.nn.Module:
        model = super().load_draft_model(*args)
        for layer in model.model.layers.values():
            # The model's one plain torch linear layer, which a CPU would multiply in 16 bits.
            layer.eh_proj.forward = partial(linear, weight=layer.eh_proj.weight)
            # In fp16 vLLM shrinks what every layer adds, and in layer 0 the residual that they add
            # to. The draft starts a residual of its own.
            layer.mtp_block.layer_idx = 0
        return model

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        config = self.vllm_config
        # vLLM accepts the draft's enforce_eager, and then reads only the target's.
        mode = CUDAGraphMode.NONE if self.speculative_config.enforce_eager else cudagraph_mode
        verified = config.get_decode_cudagraph_query_lens(self.num_speculative_steps + 1)
        self.prefill_cudagraph_manager = DraftGraphManager(config, self.device, mode, verified)
        if self.pcp_manager is not None:
            # The first step reuses the target's metadata, which under PCP is in PCP's own buffers.
            self.prefill_cudagraph_manager.capture_buffers = self.pcp_manager.step_buffers()
        self.decode_cudagraph_manager = DraftGraphManager(
            config,
            self.device,
            mode,
            decode_query_lens={1: self.max_num_reqs},
            decode_request_sizes=config.get_draft_decode_cudagraph_request_sizes(),
        )

    def propose(self, input_batch: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self.pcp_manager is not None and kwargs.get("dummy_run"):
            # Later steps read the unsplit batch's tables, which an idle rank has not cleared.
            self.block_tables.get_dummy_block_tables(input_batch.num_reqs)
        return super().propose(input_batch, *args, **kwargs)
