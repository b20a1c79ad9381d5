"""Choosing the implementation of each operator."""

from vllm_ascend_sfa.ops.contract import Implementation, Operators
from vllm_ascend_sfa.ops.portable import PORTABLE


def portable_operators() -> Operators:
    return Operators({name: Implementation("portable", run) for name, run in PORTABLE.items()})
