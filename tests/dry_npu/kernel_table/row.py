"""The form of a row in the table."""

import re
from collections.abc import Callable
from typing import NamedTuple

from tests.dry_npu.calls import Call, Verdict
from tests.dry_npu.kernel_table import dtypes


class Row(NamedTuple):
    names: str  # without `aclnn`; see `expand`
    source: str  # paths that start with their repository's name; see `expand`
    takes: str = "all"  # other dtypes are refused; see `dtypes.on`
    ai_core: str | None = None  # the rest of `takes` runs on the AI-CPU; None if there is no rest
    by: Callable[[Call, str], tuple[str, ...]] = dtypes.first  # the dtypes to look up in both
    cases: tuple[Callable[[Call, str], Verdict | None], ...] = ()


def expand(words: str) -> list[str]:
    """Split at spaces and expand braces as a shell does: `Add{,s} Mul` is Add, Adds and Mul."""
    expanded = []
    for word in words.split():
        if braces := re.fullmatch(r"(.*?)\{(.*?)\}(.*)", word):
            head, choices, tail = braces.groups()
            expanded += expand(" ".join(head + choice + tail for choice in choices.split(",")))
        else:
            expanded.append(word)
    return expanded
