"""Counting the vendor's operators, and giving the routing the values that nothing computes here."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.simulation.memory import SMALL, on_host
from benchmarks.simulation.routing import choices
from benchmarks.simulation.tally import tally
from vllm_ascend_sfa.ops.shapes import Routing

# In CANN's kernel, a dispatched row is followed by 32 bytes for its scale and three int32 ids.
_DISPATCH_TRAILER = 32 + 12
_MOST_COMPUTED = 1 << 24


class Operators(TorchDispatchMode):
    """A method that has an operator's name gets its arguments and its results."""

    def __init__(self, routing: str) -> None:
        super().__init__()
        self._routing = routing
        self._is_in_experts = False

    def __torch_dispatch__(self, operator: Any, types: object, args=(), kwargs=None) -> Any:
        name, kwargs = operator._opname, kwargs or {}
        result = operator(*args, **kwargs)
        if operator.namespace == "npu" and (watch := getattr(self, name, None)):
            defaults = {each.name: each.default_value for each in operator._schema.arguments}
            given = dict(zip(defaults, args, strict=False)) | kwargs
            watch(SimpleNamespace(**defaults | given), result)
        elif operator.namespace == "aten":
            tally.counts.host_reads += _is_host_read(name, args, result)
            if self._is_in_experts:
                _compute_on_ids(operator, args, kwargs, result)
        return result

    def npu_kv_quant_sparse_flash_attention(self, call: Any, results: object) -> None:
        """A core fetches a token's picked rows once for all its heads."""
        self._is_in_experts = False
        tally.counts.picked_rows += call.sparse_indices.numel()

    def npu_moe_gating_top_k(self, call: Any, results: tuple[Tensor, ...]) -> None:
        self._is_in_experts = True
        routing = Routing(call.k, call.group_count, call.k_group, renormalise=True)
        tally.counts.choices = choices(self._routing, *call.x.shape, routing)
        on_host(results[1]).copy_(tally.counts.choices)

    def npu_grouped_matmul_swiglu_quant_v2(self, call: Any, results: object) -> None:
        tally.counts.expert_rows.append(len(call.x))

    def npu_moe_distribute_dispatch_v2(self, call: Any, results: tuple[Tensor, ...]) -> None:
        """Each choice of another rank's expert is a row that leaves."""
        leaving = call.expert_ids.numel() - _own_choices(call)
        tally.send("dispatch", leaving * (results[0][0].nbytes + _DISPATCH_TRAILER), call.group_ep)

    def npu_moe_distribute_combine_v2(self, call: Any, result: Tensor) -> None:
        """Each peer has chosen this rank's experts as often as this rank has."""
        returning = (call.ep_world_size - 1) * _own_choices(call)
        tally.send("combine", returning * call.expand_x[0].nbytes, call.group_ep)


def _own_choices(call: Any) -> int:
    ranks = on_host(call.expert_ids) // (call.moe_expert_num // call.ep_world_size)
    return int((ranks == call.ep_rank_id).sum())


def _is_host_read(name: str, args: tuple[Any, ...], result: Any) -> bool:
    if name in ("item", "_local_scalar_dense", "is_nonzero"):
        return not args[0].is_cpu
    if name in ("to", "_to_copy", "copy_"):
        return result.is_cpu and not args[name == "copy_"].is_cpu
    return False


def _compute_on_ids(operator: Any, args: tuple[Any, ...], kwargs: Any, result: object) -> None:
    """The sizes of an all-to-all come from the ids, by tensors that are large for the dry NPU."""
    if operator.is_view or not isinstance(result, Tensor):
        return
    tensors = [each for each in tree_leaves((args, result)) if isinstance(each, Tensor)]
    sizes = [each.numel() for each in tensors]
    are_ids = all(each.is_npu and each.dtype in (torch.int32, torch.bool) for each in tensors)
    # The dry NPU has computed the small ones.
    if are_ids and len(tensors) > 1 and SMALL < max(sizes) <= _MOST_COMPUTED:
        on_host(result).copy_(operator(*tree_map_only(Tensor, on_host, args), **kwargs))
