"""Running a recorded kernel again, with its results at the recorded addresses."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import torch
from torch._ops import OpOverload

from vllm_ascend_sfa.device.kernel_mode import leaves_of

Launch = Callable[[], object]

_COPIES = (torch.ops.aten._to_copy.default, torch.ops.aten.clone.default)


def launch_into(
    results: Sequence[torch.Tensor],
    kernel: OpOverload,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> Launch:
    """Runs `kernel`, and leaves what it would allocate in `results`."""
    if not results:
        return partial(kernel._op, *args, **kwargs)
    if kernel in _COPIES:
        return partial(results[0].copy_, leaves_of(torch.Tensor, args)[0])
    if writing := _writing_overload(kernel):
        names = (argument.name for argument in writing._schema.arguments if argument.is_out)
        return partial(writing._op, *args, **kwargs, **dict(zip(names, results, strict=True)))
    allocating = partial(kernel._op, *args, **kwargs)
    return lambda: torch._foreach_copy_(list(results), leaves_of(torch.Tensor, allocating()))


@cache
def _writing_overload(kernel: OpOverload) -> OpOverload | None:
    """The overload that writes into given tensors, if there is one. It saves a copy."""

    def inputs(overload: OpOverload) -> list[tuple[str, str]]:
        return [(arg.name, str(arg.type)) for arg in overload._schema.arguments if not arg.is_out]

    packet = kernel.overloadpacket
    for overload in (getattr(packet, name) for name in packet.overloads()):
        outputs = [str(arg.type) for arg in overload._schema.arguments if arg.is_out]
        if set(outputs) == {"Tensor"} and inputs(overload) == inputs(kernel):
            return overload
    return None
