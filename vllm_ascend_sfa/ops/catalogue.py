"""Every operator. A family is a folder whose `OPERATORS` lists its own."""

import importlib
import pkgutil
from typing import Any

from vllm_ascend_sfa import ops
from vllm_ascend_sfa.ops.operator import Choice, Operator, Operators
from vllm_ascend_sfa.ops.shapes import OperatorShapes

OPERATORS: dict[str, Operator[..., Any]] = {
    operator.name: operator
    for family in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}.")
    if family.ispkg
    for operator in importlib.import_module(family.name).OPERATORS
}


def used_operators(shapes: OperatorShapes) -> list[Operator[..., Any]]:
    return [operator for operator in OPERATORS.values() if operator.used(shapes)]


def portable_operators() -> Operators:
    """Plain torch throughout."""
    return Operators({each: Choice(each.candidates[-1]) for each in OPERATORS.values()})
