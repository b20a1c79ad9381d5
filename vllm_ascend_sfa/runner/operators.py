"""The operators behind the replacements of vLLM's Triton kernels.

vLLM installs a replacement for the whole process and calls it with no configuration, so the choice
of operators is the process's too.
"""

from vllm_ascend_sfa.ops.catalogue import portable_operators
from vllm_ascend_sfa.ops.operator import Operators

_chosen = portable_operators()


def step_operators() -> Operators:
    """Portable, until a worker has chosen."""
    return _chosen


def use_step_operators(ops: Operators) -> None:
    global _chosen
    _chosen = ops
