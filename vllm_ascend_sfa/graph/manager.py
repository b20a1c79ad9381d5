"""vLLM's graph managers, capturing on this plugin's device.

Padding, dispatch and replay stay vLLM's. Only its capture loop is written for CUDA.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager, ModelCudaGraphManager
from vllm.v1.worker.gpu.spec_decode.autoregressive.cudagraph_utils import SpeculatorCudaGraphManager

from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.graph.full_graph import FullGraph
from vllm_ascend_sfa.settings.additional import splits_selection


class _DeviceCapture(CudaGraphManager):
    @torch.inference_mode()
    def capture(
        self, create_forward_fn: Callable[..., Any], progress_bar_desc: str = "", stream: Any = None
    ) -> None:
        config = self.vllm_config
        max_context = config.model_config.max_model_len
        # Ranks with different contexts would replay different graphs, and HCCL does not document
        # that the collectives of such graphs meet.
        buckets = config.parallel_config.data_parallel_size == 1 and not splits_selection(config)
        for shape in self._capture_descs.get(CUDAGraphMode.FULL, ()):
            # An eager run creates the output buffers and the communicators outside the capture.
            create_forward_fn(shape)(CUDAGraphMode.NONE)
            forward = partial(create_forward_fn(shape), CUDAGraphMode.FULL)
            self.graphs[shape] = FullGraph(
                current_device().new_graph, forward, max_context, buckets
            )
        self._graphs_captured = True


class ModelGraphManager(ModelCudaGraphManager, _DeviceCapture):
    """The first base prepares the inputs, then hands over to the second's `capture`."""


class DraftGraphManager(SpeculatorCudaGraphManager, _DeviceCapture):
    capture_buffers: tuple[Any, Any] | None = None
    """The input buffers and block tables that replays will read, if they are not vLLM's choice."""

    def capture(  # type: ignore[override]
        self, forward: Any, state: Any, inputs: Any, tables: Any, *args: Any, **kwargs: Any
    ) -> None:
        buffers = self.capture_buffers or (inputs, tables)
        super().capture(forward, state, *buffers, *args, **kwargs)  # type: ignore[call-arg]
