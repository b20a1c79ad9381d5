"""Watching the kernels that a piece of torch code launches on the CPU."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

Leaf = TypeVar("Leaf")


# torch's pytree does the next two jobs too, and takes most of a capture's time over them.
def leaves_of(kind: type[Leaf], tree: object) -> list[Leaf]:
    """Every `kind` in nested tuples, lists and dicts."""
    found, pending = [], [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, kind):
            found.append(node)
        elif isinstance(node, (tuple, list)):
            pending.extend(reversed(node))
        elif isinstance(node, dict):
            pending.extend(reversed(node.values()))
    return found


def replace_leaves(kind: type[Leaf], change: Callable[[Leaf], object], tree: object) -> Any:
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, dict):
        return {key: replace_leaves(kind, change, value) for key, value in tree.items()}
    if isinstance(tree, (tuple, list)):
        rebuild = getattr(tree, "_make", type(tree))
        return rebuild([replace_leaves(kind, change, item) for item in tree])
    return tree


def storages_of(tree: object) -> list[torch.UntypedStorage]:
    return [leaf.untyped_storage() for leaf in leaves_of(torch.Tensor, tree)]


class KernelMode(TorchDispatchMode):
    """Calls `launch` for true kernels only, looking inside operators that are made of others."""

    def launch(self, kernel: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        raise NotImplementedError

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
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


@cache
def _is_composite(func: OpOverload) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return has_kernel(func.name(), DispatchKey.CompositeImplicitAutograd) and not has_kernel(
        func.name(), DispatchKey.CPU
    )
