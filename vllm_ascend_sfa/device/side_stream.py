"""A second stream, for work that can run beside the step's own."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch

T = TypeVar("T")


def run_aside(work: Callable[[], T], device: torch.device, overlaps: bool) -> Callable[[], T]:
    """Launch `work`, and return what waits for its result. Only with `overlaps` is it a fork.

    The caller must keep the work's inputs alive until it has waited: the allocator would hand
    their memory to the main stream at once. The result needs no such care, since only a later
    fork can reuse its memory, and a fork starts after all that the main stream has launched.
    """
    if not overlaps:
        result = work()
        return lambda: result
    streams, side = torch.get_device_module(device), _side_stream(device)
    main = streams.current_stream()
    side.wait_stream(main)
    with streams.stream(side):
        result = work()

    def wait() -> T:
        main.wait_stream(side)
        return result

    return wait


@cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.get_device_module(device).Stream(device)
