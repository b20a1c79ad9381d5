"""What computes each operator's values, given CPU tensors."""

import functools
import os
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.dry_npu.ascendc import run_on_host_model
from tests.dry_npu.communicators import communicator
from tests.dry_npu.runtime import CardError

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "matmul", "linear")
_sends_under_way = []


@functools.cache
def arithmetic_of(operator):
    name = operator._opname
    if operator.namespace == "npu":
        return _vendor_stand_in(operator)
    if operator.namespace == "ascend_sfa":
        return functools.partial(run_on_host_model, name)
    if operator.namespace == "c10d":
        return functools.partial(_send if name == "send" else _collective, operator)
    if name in _PRODUCTS and not operator._schema.is_mutable:
        return functools.partial(_product_in_fp32, operator)
    if name == "histc":  # an NPU counts integers too
        return lambda values, *rest: operator(values.float(), *rest).to(values.dtype)
    return operator


def _vendor_stand_in(operator):
    from tests.vendor.rules import Card
    from tests.vendor.session import STAND_INS

    name = operator._opname
    if name in ("_npu_dtype_cast", "npu_dtype_cast"):
        return lambda values, dtype: values.to(dtype, copy=True)
    if name not in STAND_INS:
        raise CardError(f"{operator} has no stand-in in tests/vendor")
    defaults = {each.name: each.default_value for each in operator._schema.arguments}

    def compute(*args, **kwargs):
        arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        card = Card(os.environ["DRY_NPU_CHIP"], "DRY_NPU_NO_LSE" not in os.environ)
        card.communicator = communicator
        return STAND_INS[name](SimpleNamespace(**arguments), card)

    return compute


def _collective(operator, *args, **kwargs):
    result = operator(*args, **kwargs)
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()


def _send(operator, tensors, *args):
    """A card's host does not wait for the receiver."""
    copies = [tensor.clone() for tensor in tensors]
    _sends_under_way.append((copies, dist.Work.unbox(operator(copies, *args))))
    # gloo learns that a send is over only by waiting for it.
    if len(_sends_under_way) > 64:
        _sends_under_way.pop(0)[1].wait()


def _product_in_fp32(operator, *args, **kwargs):
    """As an NPU accumulates, and a hundred times faster than a CPU's 16-bit product."""
    if args[0].dtype not in (torch.bfloat16, torch.float16):
        return operator(*args, **kwargs)
    wide = [each.float() if isinstance(each, torch.Tensor) else each for each in args]
    return operator(*wide, **kwargs).to(args[0].dtype)
