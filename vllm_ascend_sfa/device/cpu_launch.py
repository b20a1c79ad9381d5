"""The cheapest way to launch a recorded kernel again.

A decode step is hundreds of small kernels, and calling one through `torch.ops` takes as long as
running it.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_ascend_sfa.device.kernel_mode import leaves_of

Launch = Callable[[], object]

_aten = torch.ops.aten
# Kernels that turn a Python number into a tensor at every call, and their overload for a tensor.
_TENSOR_OVERLOADS = {
    **{op.Tensor: op.Tensor for op in (_aten.add, _aten.add_, _aten.sub, _aten.mul, _aten.mul_)},
    **{op.Scalar: op.Tensor for op in (_aten.eq, _aten.gt, _aten.lt, _aten.remainder)},
    _aten.floor_divide.default: _aten.floor_divide.default,
}
_OWNERS_OF_BINDINGS = torch, torch._C.TensorBase, torch._C._nn
_bindings: dict[tuple[Any, ...], Callable[..., Any] | None] = {}


def launch_into(
    results: Sequence[torch.Tensor], kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Launch:
    """Runs `kernel`, and leaves what it would allocate in `results`."""
    if kernel in _TENSOR_OVERLOADS and _fits(args[1], args[0]):
        number = torch.tensor(args[1], dtype=args[0].dtype)
        kernel, args = _TENSOR_OVERLOADS[kernel], (args[0], number, *args[2:])
    if not results:
        return partial(_binding(kernel, args, kwargs) or kernel, *args, **kwargs)
    if kernel in (_aten._to_copy.default, _aten.clone.default):
        return partial(results[0].copy_, args[0])
    with_out = kwargs | {"out": results[0] if len(results) == 1 else tuple(results)}
    if (writing := _writing_overload(kernel)) and (binding := _binding(writing, args, with_out)):
        return partial(binding, *args, **with_out)
    allocating = partial(_binding(kernel, args, kwargs) or kernel, *args, **kwargs)
    return lambda: torch._foreach_copy_(list(results), leaves_of(torch.Tensor, allocating()))


def _fits(number: Any, tensor: Any) -> bool:
    """Whether the kernel computes with `number` in the tensor's dtype. 16-bit ones use fp32."""
    dtype = getattr(tensor, "dtype", None)
    if dtype in (torch.int32, torch.int64):
        return type(number) is int and abs(number) < 1 << 31
    return dtype == torch.float32 and type(number) in (int, float)


@cache
def _writing_overload(kernel: Any) -> Any:
    """The overload that writes into given tensors, if there is one. It saves a copy."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(arg.name, str(arg.type)) for arg in overload._schema.arguments if not arg.is_out]

    packet = kernel.overloadpacket
    for name in packet.overloads():
        overload = getattr(packet, name)
        writes = any(arg.is_out for arg in overload._schema.arguments)
        if kernel.namespace == "aten" and writes and inputs(overload) == inputs(kernel):
            return overload
    return None


class _Dispatched(Exception):
    pass


class _StopAtDispatch(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Dispatched(func)


def _binding(kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    """The function or method of torch's that launches just this kernel for such arguments."""
    key = kernel, *kwargs, *map(_kind, (*args, *kwargs.values()))
    if key not in _bindings:
        named = (getattr(owner, kernel._opname, None) for owner in _OWNERS_OF_BINDINGS)
        found = (each for each in named if _first_kernel(each, args, kwargs) is kernel)
        _bindings[key] = next(found, None)
    return _bindings[key]


def _kind(argument: Any) -> Any:
    """What torch's argument parser goes by. It takes a tensor without axes for a number too."""
    if isinstance(argument, (tuple, list)):
        return frozenset(map(_kind, argument))
    return type(argument), getattr(argument, "ndim", None) == 0


def _first_kernel(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        with suppress(TypeError), _StopAtDispatch():
            function(*args, **kwargs)
    except _Dispatched as dispatched:
        return dispatched.args[0]
    return None
