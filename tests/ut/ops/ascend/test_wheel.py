"""Every vendor name in ops/ascend exists in the torch-npu wheel."""

import ast
from pathlib import Path

import torch

from tests.vendor.schemas import wheel_schemas
from tests.vendor.session import STAND_INS
from vllm_ascend_sfa.ops import ascend


def keywords_of(call, module):
    """Those written out, and those in the dict that a `**function()` argument returns."""
    functions = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
    for keyword in call.keywords:
        if keyword.arg:
            yield keyword.arg
        else:
            yield from (key.value for key in functions[keyword.value.func.id].body[-1].value.keys)


def vendor_calls():
    for path in Path(ascend.__file__).parent.glob("*.py"):
        module = ast.parse(path.read_text())
        for call in (node for node in ast.walk(module) if isinstance(node, ast.Call)):
            owner, _, name = ast.unparse(call.func).rpartition(".")
            if owner in ("torch.ops.npu", "torch_npu"):
                yield name, len(call.args), set(keywords_of(call, module))


def test_operators_and_keywords_exist():
    for name, num_positional, keywords in vendor_calls():
        parameters = torch._C.parse_schema(wheel_schemas()[name]).arguments
        positional, named = parameters[:num_positional], parameters[num_positional:]
        assert not any(parameter.kwarg_only for parameter in positional), name
        required = {parameter.name for parameter in named if not parameter.has_default_value()}
        assert required <= keywords <= {parameter.name for parameter in named}, name


def test_the_stand_ins_are_exactly_the_operators_in_use():
    assert {name for name, _, _ in vendor_calls()} == STAND_INS.keys()
