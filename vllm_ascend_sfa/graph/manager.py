"""vLLM's graph managers, capturing on this plugin's device.

Padding, dispatch and replay stay vLLM's. Only its capture loop is written for CUDA.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.cudagraph_utils import (
    BatchExecutionDescriptor,
    CudaGraphManager,
    ModelCudaGraphManager,
)
from vllm.v1.worker.gpu.input_batch import InputBuffers
from vllm.v1.worker.gpu.model_states.interface import ModelState
from vllm.v1.worker.gpu.spec_decode.autoregressive.cudagraph_utils import SpeculatorCudaGraphManager

from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.graph.full_graph import FullGraph
from vllm_ascend_sfa.settings.parsed import settings_of


class _DeviceCapture(CudaGraphManager):
    graphs: dict[BatchExecutionDescriptor, FullGraph]  # type: ignore[assignment]  # only replayed

    @torch.inference_mode()
    def capture(
        self,
        create_forward_fn: Callable[[BatchExecutionDescriptor], Callable[[CUDAGraphMode], None]],
        progress_bar_desc: str = "",
        stream: object = None,
    ) -> None:
        config = self.vllm_config
        max_context = config.model_config.max_model_len
        # Ranks with different contexts would replay different graphs, and HCCL does not document
        # that the collectives of such graphs meet.
        splits_queries = settings_of(config).enable_dsa_cp
        buckets = config.parallel_config.data_parallel_size == 1 and not splits_queries
        for shape in self._capture_descs.get(CUDAGraphMode.FULL, ()):
            # An eager run creates the output buffers and the communicators outside the capture.
            create_forward_fn(shape)(CUDAGraphMode.NONE)
            forward = partial(create_forward_fn(shape), CUDAGraphMode.FULL)
            self.graphs[shape] = FullGraph(
                current_device().new_graph, forward, max_context, buckets
            )
        self._graphs_captured = True


# In each of these, the first base's `capture` prepares the inputs and then calls the second's.
# mypy objects that the two take different arguments, as they do in vLLM.
class ModelGraphManager(ModelCudaGraphManager, _DeviceCapture):  # type: ignore[misc]
    """The target's graphs."""


class DraftGraphManager(SpeculatorCudaGraphManager, _DeviceCapture):  # type: ignore[misc]
    def __init__(
        self, *args: Any, buffers: tuple[InputBuffers, BlockTables] | None = None, **kwargs: Any
    ) -> None:
        """`buffers` are those that replays will read, if they are not vLLM's choice."""
        super().__init__(*args, **kwargs)
        self._buffers = buffers

    def capture(  # type: ignore[override]
        self,
        forward_fn: Callable[..., None],
        model_state: ModelState,
        input_buffers: InputBuffers,
        block_tables: BlockTables,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        buffers = self._buffers or (input_buffers, block_tables)
        super().capture(forward_fn, model_state, *buffers, *args, **kwargs)


def captured_graphs(manager: CudaGraphManager | None) -> list[FullGraph]:
    return list(cast(_DeviceCapture, manager).graphs.values()) if manager else []
