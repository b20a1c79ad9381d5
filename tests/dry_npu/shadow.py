"""Values for the dry NPU.

Each operation goes through torch_npu, which checks it, allocates its results and launches kernels
that do nothing. Then the CPU computes the values at the same addresses. A capture keeps that second
half for its replays.
"""

import enum
import functools
import os
from contextlib import suppress

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from tests.dry_npu import details
from tests.dry_npu.arithmetic import arithmetic_of
from tests.dry_npu.communicators import trace_exchange
from tests.dry_npu.graphs import graphs
from tests.dry_npu.host_views import garbage_filler, host_view, on_npu, span_bytes
from tests.dry_npu.runtime import CardError, runtime

_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_NO_VALUES = ("record_stream", "set_", "barrier", "is_pinned", "_unsafe_view")
# Under --no-values, the most elements of a tensor that still gets them.
_SMALL = 1 << 16
_NARROWED = {torch.float64: torch.float32}


class _Kind(enum.Enum):
    NO_VALUES = enum.auto()
    ALLOCATION = enum.auto()
    COMPOSITE = enum.auto()
    PYTHON = enum.auto()
    READ = enum.auto()  # of a value, or of a result's size
    KERNEL = enum.auto()


@functools.cache
def _kind_of(operator) -> _Kind:
    def has_kernel(key):
        return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)

    name, tags = operator._opname, operator.tags
    if name == "resize_":
        return _Kind.ALLOCATION
    if operator.namespace == "vllm":
        return _Kind.PYTHON
    if operator.namespace == "prim":
        return _Kind.NO_VALUES
    is_composite = has_kernel("CompositeImplicitAutograd")
    if is_composite and not has_kernel("PrivateUse1"):
        return _Kind.COMPOSITE if operator.namespace == "aten" else _Kind.KERNEL
    # A composite view, such as `contiguous`, may copy instead.
    if (
        (operator.is_view and not is_composite)
        or torch.Tag.inplace_view in tags
        or name in _NO_VALUES
    ):
        return _Kind.NO_VALUES
    if name in _ALLOCATIONS or name == "empty_with_format":
        return _Kind.ALLOCATION
    reads = torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
    return _Kind.READ if reads or name == "repeat_interleave" else _Kind.KERNEL


def _tensors_in(values) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _tensors_in(value)
    return found


class Shadow(TorchDispatchMode):
    drops_launches = False
    """As torch_npu's queue does after an error on its launch thread."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that wrapper would import dynamo into every process

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        kind = _kind_of(operator)
        if kind is _Kind.NO_VALUES:
            return operator(*args, **kwargs)
        inputs = [each for each in _tensors_in((*args, *kwargs.values())) if each.is_npu]
        if not inputs and getattr(kwargs.get("device"), "type", None) != "npu":
            return operator(*args, **kwargs)

        if kind in (_Kind.COMPOSITE, _Kind.PYTHON):
            is_composite = kind is _Kind.COMPOSITE
            body = (
                DispatchKey.CompositeImplicitAutograd if is_composite else DispatchKey.PrivateUse1
            )
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                return operator._op_dk(body, *args, **kwargs)
            finally:
                torch._C._pop_torch_dispatch_stack(None)
        result = self._run(operator, kind, args, kwargs, inputs)
        if details.WANTED:
            changed = _changed_arguments(operator, args, kwargs)
            details.describe_launches(inputs, changed, _tensors_in([result]))
        if operator._opname.startswith("npu_moe_distribute_"):
            trace_exchange(operator, args, kwargs)
        return result

    def _run(self, operator, kind, args, kwargs, inputs):
        if kind is _Kind.READ and _reads_data(operator, args, kwargs):
            return _read(operator, args, kwargs, inputs[0].device)

        keeps_values = operator._opname == "resize_" and args[0].numel()
        result = operator(*args, **kwargs)
        if "DRY_NPU_NO_VALUES" in os.environ:
            if not keeps_values and not graphs.is_recording:
                self._compute_if_small(operator, kind, args, kwargs, inputs, result)
        elif kind is not _Kind.ALLOCATION:
            self._compute(operator, args, kwargs, inputs, result)
        elif on_npu(result) and result.numel() and not keeps_values:
            graphs.run_or_record(garbage_filler(result))
        return result

    def _compute_if_small(self, operator, kind, args, kwargs, inputs, result) -> None:
        """Enough for the lengths and tables that a host reads back. Other small results are 0."""
        fresh = _fresh_results(inputs, _changed_arguments(operator, args, kwargs), result).values()
        for each in fresh:
            if each.is_npu and each.numel() <= _SMALL:
                host_view(each).zero_()
        is_small = all(each.numel() <= _SMALL for each in (*inputs, *fresh))
        # The sizes of an all-to-all differ between ranks, which must all decide alike.
        is_torchs = operator.namespace in ("aten", "c10d") and "alltoall" not in operator._opname
        if is_small and is_torchs and kind is not _Kind.ALLOCATION:
            with suppress(RuntimeError, IndexError):  # an index may come from a skipped operation
                self._compute(operator, args, kwargs, inputs, result)

    def _compute(self, operator, args, kwargs, inputs, result) -> None:
        changed = _changed_arguments(operator, args, kwargs)
        fresh = _fresh_results(inputs, changed, result)
        if operator.namespace == "c10d":
            fresh = {}  # HCCL's arguments tell the runtime what is written
        elif not fresh and not changed:
            return
        else:
            for each in (*fresh.values(), *changed):
                if each.is_npu and runtime.dry_wrote(each.data_ptr(), span_bytes(each)):
                    raise CardError(runtime.aclGetRecentErrMsg().decode())
            if _moves_rows_aside(operator):
                runtime.dry_leave_table(args[0].data_ptr())
        if self.drops_launches:
            for each in filter(on_npu, fresh.values()):
                garbage_filler(each)()
            if inputs and all(map(on_npu, (*fresh.values(), *changed))):
                return

        if graphs.is_recording and operator._opname not in ("copy_", "_to_copy"):
            # Such a tensor reaches a kernel as a scalar, which a graph freezes.
            args = [a.clone() if isinstance(a, Tensor) and a.is_cpu else a for a in args]
        compute, host_args = arithmetic_of(operator), host_view(args)
        host_kwargs = {name: host_view(value) for name, value in kwargs.items()}
        targets = [(index, host_view(each)) for index, each in fresh.items()]

        def step():
            values = compute(*host_args, **host_kwargs)
            values = [values] if isinstance(values, Tensor) else _tensors_in([values])
            for index, target in targets:
                value = values[index]
                # An NPU has no fp64, and torch_npu gives fp32 in its place.
                same_type = target.dtype in (value.dtype, _NARROWED.get(value.dtype))
                if value.shape != target.shape or not same_type:
                    raise CardError(
                        f"{operator} gives {target.dtype}{list(target.shape)} through torch_npu, "
                        f"and {value.dtype}{list(value.shape)} on the CPU"
                    )
                target.copy_(value)

        graphs.run_or_record(step)


@functools.cache
def _written_parameters(operator) -> list[tuple[int, str]]:
    parameters = enumerate(operator._schema.arguments)
    return [
        (i, each.name)
        for i, each in parameters
        # torch_npu does not mark a list of results as written.
        if each.name == "out" or (each.alias_info and each.alias_info.is_write)
    ]


def _changed_arguments(operator, args, kwargs) -> list[Tensor]:
    written = _written_parameters(operator)
    values = [args[index] if index < len(args) else kwargs.get(name) for index, name in written]
    return [each for each in _tensors_in(values) if each.numel()]


def _fresh_results(inputs, changed, result) -> dict[int, Tensor]:
    storages = {each.untyped_storage().data_ptr() for each in inputs}
    return {
        index: each
        for index, each in enumerate(_tensors_in([result]))
        if each.numel()
        and each.untyped_storage().data_ptr() not in storages
        and not any(each is other for other in changed)
    }


def _reads_data(operator, args, kwargs) -> bool:
    name = operator._opname
    if name == "index":
        return any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in args[1])
    if name == "repeat_interleave":
        repeats = args[1] if len(args) > 1 else args[0]
        return on_npu(repeats) and kwargs.get("output_size") is None
    return True


def _read(operator, args, kwargs, device):
    """torch_npu's answer would come from kernels that did nothing, so it runs only to be judged."""
    if graphs.is_recording:
        raise CardError(f"{operator} waits for device data inside a capture")
    if "out" in kwargs:
        functional = getattr(torch.ops.aten, operator._opname)
        out = kwargs.pop("out")
        answer = _read(functional, args, kwargs, device).cpu()
        return out.resize_(answer.shape).copy_(answer)
    values = []
    graphs.run_or_record(lambda: values.append(operator(*host_view(args), **kwargs)))
    try:
        operator(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        if "dry NPU" in str(error):  # any other may be due to the garbage
            raise
    (answer,) = values
    if isinstance(answer, tuple):
        return tuple(each.contiguous().to(device) for each in answer)
    return answer.contiguous().to(device) if isinstance(answer, Tensor) else answer


def _moves_rows_aside(operator) -> bool:
    """Other rows of its table stay free for other streams, and operands do not say which they use.

    So it must follow all earlier work on the table, but later work need not follow it.
    """
    if operator._opname not in ("index_select", "index_copy_") or graphs.is_recording:
        return False
    return torch.npu.current_stream() != torch.npu.default_stream()
