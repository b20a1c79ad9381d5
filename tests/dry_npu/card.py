"""What a test can ask of the dry NPU, and do to it, in its own process."""

import ctypes
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

from tests.dry_npu import judge
from tests.dry_npu.calls import CHIPS, Call, Outcome
from tests.dry_npu.runtime import runtime
from tests.dry_npu.shadow import Shadow


def launches() -> Counter[Call]:
    """How often each distinct call has run in this process. A graph's count at each replay."""
    counts = Counter()
    for number, call in list(judge.calls.items()):
        counts[call] += runtime.dry_count(number)
    return +counts


@contextmanager
def watching() -> Iterator[Counter[Call]]:
    """Yields the launches of its block, which are filled in when the block ends."""
    before, seen = launches(), Counter()
    yield seen
    seen.update(launches() - before)


def faults(calls: Iterable[Call], chips: Iterable[str] = CHIPS) -> list[str]:
    """A line for each kind of call that a chip does not run exactly on the AI Core."""
    lines = {}
    for chip in chips:
        for call in calls:
            verdict = judge.verdict_on(call, chip)
            if verdict.outcome is not Outcome.AI_CORE:
                lines.setdefault((call.kernel, verdict), judge.describe(call, chip))
    return list(lines.values())


def note(text: str) -> None:
    """Put a line into the trace."""
    runtime.dry_note(text.encode())


@contextmanager
def posing_as(chip: str, gives_lse: bool = True) -> Iterator[None]:
    """For the SoC's name, the table and the vendor's operators. torch_npu keeps its first chip."""
    with patch.dict(os.environ, DRY_NPU_CHIP=chip, DRY_NPU_NO_LSE="1"), _judging_anew():
        if gives_lse:
            del os.environ["DRY_NPU_NO_LSE"]
        yield


@contextmanager
def refusing(*kernels: str, then_drop_launches: bool = False) -> Iterator[None]:
    """Refuse these kernels, named as in the table.

    With `then_drop_launches`, nothing is computed after the first refusal, and no error says so.
    That is what an error on torch_npu's launch thread leaves behind.
    """
    admit = judge.admit

    def admit_or_die(number, description):
        try:
            admit(number, description)
        except RuntimeError:
            Shadow.drops_launches = then_drop_launches
            raise

    with (
        patch.object(judge, "refused_kernels", set(kernels)),
        patch.object(judge, "admit", admit_or_die),
        patch.object(Shadow, "drops_launches", False),
        _judging_anew(),
    ):
        yield


@contextmanager
def memory_taken(size: int) -> Iterator[None]:
    """Take device memory behind torch's back, as HCCL or another process does."""
    address = ctypes.c_void_p()
    assert runtime.aclrtMalloc(ctypes.byref(address), ctypes.c_size_t(size)) == 0
    try:
        yield
    finally:
        runtime.aclrtFree(address)


@contextmanager
def _judging_anew() -> Iterator[None]:
    runtime.dry_forget_verdicts()
    try:
        yield
    finally:
        runtime.dry_forget_verdicts()
