"""Counting the vendor's operators, and giving the routing the values that nothing computes here."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.simulation.memory import on_host
from benchmarks.simulation.routing import choices
from benchmarks.simulation.tally import tally
from vllm_ascend_sfa.ops.shapes import Routing


def _is_host_read(name: str, args: tuple[Any, ...], result: Any) -> bool:
    if name in ("item", "_local_scalar_dense", "is_nonzero"):
        return not args[0].is_cpu
    if name in ("to", "_to_copy", "copy_"):
        return result.is_cpu and not args[name == "copy_"].is_cpu
    return False


class Operators(TorchDispatchMode):
    """A method that has an operator's name gets its arguments and its results."""

    def __init__(self, routing: str) -> None:
        super().__init__()
        self._routing = routing

    def __torch_dispatch__(self, operator: Any, types: object, args=(), kwargs=None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if operator.namespace == "npu" and (watch := getattr(self, operator._opname, None)):
            defaults = {each.name: each.default_value for each in operator._schema.arguments}
            given = dict(zip(defaults, args, strict=False)) | (kwargs or {})
            watch(SimpleNamespace(**defaults | given), result)
        tally.counts.host_reads += _is_host_read(operator._opname, args, result)
        return result

    def npu_moe_gating_top_k(self, call: Any, results: tuple[Tensor, ...]) -> None:
        routing = Routing(call.k, call.group_count, call.k_group, renormalise=True)
        on_host(results[1]).copy_(choices(self._routing, *call.x.shape, routing))

    def npu_moe_init_routing_v2(self, call: Any, results: tuple[Tensor, ...]) -> None:
        first, last = call.active_expert_range or (0, call.expert_num)
        ids = on_host(call.expert_idx).flatten()
        held = ids[(ids >= first) & (ids < last)] - first
        on_host(results[2]).copy_(held.bincount(minlength=last - first))

    def npu_grouped_matmul_swiglu_quant_v2(self, call: Any, results: object) -> None:
        tally.counts.expert_rows.append(len(call.x))

    def npu_kv_quant_sparse_flash_attention(self, call: Any, results: object) -> None:
        """A core fetches a token's picked rows once for all its heads."""
        tally.counts.picked_rows += call.sparse_indices.numel()
