"""Watching the kernels that a piece of torch code launches on the CPU."""

from typing import Any

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def storages_of(tree: Any) -> list[torch.UntypedStorage]:
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class KernelMode(TorchDispatchMode):
    """Calls `launch` for true kernels only, looking inside operators that are made of others."""

    def launch(self, kernel: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "vllm":
            # vLLM wraps Python code, such as its MoE layer, in operators of its own.
            body = DispatchKey.CPU
        elif func.namespace == "aten" and _is_composite(func):
            body = DispatchKey.CompositeImplicitAutograd
        else:
            return self.launch(func, args, kwargs)
        with self:
            return func._op_dk(body, *args, **kwargs)


def _is_composite(func: Any) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return has_kernel(func.name(), DispatchKey.CompositeImplicitAutograd) and not has_kernel(
        func.name(), DispatchKey.CPU
    )
