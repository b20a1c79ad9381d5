"""What a candidate derives from a step's own tensors, and so need not derive in every layer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol, TypeVar

from torch import Tensor

Result = TypeVar("Result")


class Memory(Protocol):
    def __call__(self, name: str, source: object, compute: Callable[[], Result], /) -> Result: ...


_memory: ContextVar[Memory | None] = ContextVar("memory", default=None)


@contextmanager
def remembering(memory: Memory) -> Iterator[None]:
    """`memory` must forget its results before any source's values change."""
    token = _memory.set(memory)
    try:
        yield
    finally:
        _memory.reset(token)


def once(name: str, source: Tensor, compute: Callable[[], Result]) -> Result:
    """Outside `remembering`, as in a probe, every call computes."""
    memory = _memory.get()
    return compute() if memory is None else memory(f"{name} of {id(source)}", source, compute)
