"""What one layer of a decode step asks of an NPU: launches, collectives and bytes sent.

GLM-5.2 runs at its real size on meta tensors, as the first of sixteen ranks, through the `ascend`
operators. The other ranks are simulated. These are counts, not timings.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

ROOT = Path(__file__).resolve().parents[1]
if __name__ == "__main__":
    sys.path[0] = str(ROOT)
    os.environ.update(VLLM_ASCEND_SFA_DEVICE="cpu", VLLM_LOGGING_LEVEL="ERROR")

import torch
from vllm import EngineArgs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from benchmarks.counting import Work
from benchmarks.steps import Load
from tests.vendor import vendor_operators
from vllm_ascend_sfa.attention.layer import AttentionLayer
from vllm_ascend_sfa.cache.layer import CacheLayer
from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.layers import register_layers
from vllm_ascend_sfa.runner.shims import planning_shims
from vllm_ascend_sfa.tools.plan.stages import GroupShape

META = torch.device("meta")
RANKS, REQUESTS, CONTEXT = 16, 32, 8192
# Both have experts. The first picks a top-k, and the second reuses it.
LAYERS = {"picks": 6, "reuses": 7}


class Collective(NamedTuple):
    kind: str
    sent_bytes: int  # by one rank, on a ring


@dataclass
class SimulatedGroup(GroupShape):
    log: list[Collective] = field(default_factory=list)

    @property
    def device_communicator(self) -> "SimulatedGroup":
        return self

    def all_gather(self, tensor: torch.Tensor, dim: int = -1) -> torch.Tensor:
        shape = list(tensor.shape)
        shape[dim] *= self.world_size
        self._note("gather", tensor.nbytes * self.world_size)
        return tensor.new_empty(shape)

    def all_to_all_single(self, tensor: torch.Tensor) -> torch.Tensor:
        self._note("exchange", tensor.nbytes)
        return torch.empty_like(tensor)

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        self._note("sum", 2 * tensor.nbytes)
        return tensor

    def _note(self, kind: str, size: int) -> None:
        if self.world_size > 1:
            self.log.append(Collective(kind, size * (self.world_size - 1) // self.world_size))


class LayerCounts(NamedTuple):
    work: Work
    collectives: list[Collective]


def count_layers(dcp_size: int, requests: int = REQUESTS, **options: Any) -> dict[str, LayerCounts]:
    config = EngineArgs(
        model=str(ROOT / "examples/configs/glm-5.2"),
        skip_tokenizer_init=True,
        tensor_parallel_size=RANKS,
        decode_context_parallel_size=dcp_size,
        enable_expert_parallel=True,
        distributed_executor_backend="mp",
        max_model_len=CONTEXT,
        enforce_eager=True,
        **options,
    ).create_engine_config()
    log: list[Collective] = []
    with _first_rank(config, log):
        with set_default_torch_dtype(config.model_config.dtype), META:
            model = initialize_model(config).model
        common = Load(requests, 1, CONTEXT, CONTEXT, dcp_size).describe(META)
        state = torch.empty(requests, model.config.hidden_size, dtype=torch.bfloat16, device=META)
        counts = {}
        with set_forward_context(_bind_and_build(config, common), config), torch.inference_mode():
            # What a step computes once for all layers falls to this earlier one.
            model.layers[2](common.positions, state, state)
            for name, layer in LAYERS.items():
                log.clear()
                with Work().counting() as work:
                    model.layers[layer](common.positions, state, state)
                counts[name] = LayerCounts(work, log.copy())
    return counts


@contextmanager
def _first_rank(config: VllmConfig, log: list[Collective]) -> Iterator[None]:
    sizes = {"TP": RANKS, "EP": RANKS, "PCP": 1, "DP": 1, "PP": 1}
    sizes["DCP"] = config.parallel_config.decode_context_parallel_size
    register_layers()
    with ExitStack() as stack:
        stack.enter_context(vendor_operators("A3"))
        stack.enter_context(patch.object(type(current_device()), "chip", lambda self: "A3"))
        groups = {name: SimulatedGroup(size, log=log) for name, size in sizes.items()}
        stack.enter_context(planning_shims(groups))
        stack.enter_context(set_current_vllm_config(config))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _bind_and_build(config: VllmConfig, common: Any) -> dict[str, Any]:
    """Give every layer a cache, and return each one's metadata."""
    built, by_layer = {}, {}
    for name, layer in config.compilation_config.static_forward_context.items():
        if not isinstance(layer, CacheLayer):
            continue
        layer.bind_kv_cache(
            torch.empty(8 * layer.spec.page_size_bytes, dtype=torch.uint8, device=META)
        )
        if layer.spec not in built:
            width = () if isinstance(layer, AttentionLayer) else common.block_table_tensor.shape[1:]
            builder = layer.backend.get_builder_cls()(layer.spec, [name], config, META, *width)
            built[layer.spec] = builder.build(0, common)
        by_layer[name] = built[layer.spec]
    return by_layer


def main() -> None:
    from tests.kernels.host_library import register_host_kernels

    register_host_kernels()
    int8 = {"kv_cache_dtype": "int8", "attention_config": {"indexer_kv_dtype": "int8"}}
    print("| Caches | DCP | Launches: layer that picks | that reuses | Collectives | KiB sent |")
    print("|---|--:|--:|--:|---|--:|")
    for caches, options in (("bf16", {}), ("int8", int8)):
        for dcp_size in (1, 4, 16):
            picks, reuses = count_layers(dcp_size, **options).values()
            kinds = ", ".join(each.kind for each in picks.collectives)
            sent = sum(each.sent_bytes for each in picks.collectives) / 1024
            launches = " | ".join(str(each.work.launches.total()) for each in (picks, reuses))
            print(f"| {caches} | {dcp_size} | {launches} | {kinds} | {sent:,.0f} |")


if __name__ == "__main__":
    main()
