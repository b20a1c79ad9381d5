"""Results that several layers of one forward pass share."""

from collections.abc import Callable
from typing import TypeVar

from vllm.forward_context import get_forward_context

Result = TypeVar("Result")


def shared_result(
    name: str, source: object, compute: Callable[[], Result], *, renew: bool = False
) -> Result:
    """The last result under `name` if it came from the same `source`, or else a new one.

    Results live in the forward context, so none outlasts its step, or passes from one capture to
    the next.
    """
    results = get_forward_context().additional_kwargs
    if renew or name not in results or results[name][0] is not source:
        results[name] = source, compute()
    return results[name][1]
