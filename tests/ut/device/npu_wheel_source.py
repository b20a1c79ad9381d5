"""Names and signatures from the source of the torch-npu wheel, which needs CANN to be imported."""

import ast
import inspect
import re
from functools import cache
from pathlib import Path

from torch._C import DispatchKey

from tests.vendor_wheel import torch_npu_root


def dotted_name(node):
    """`a.b.c` for such an expression, else None."""
    if isinstance(node, ast.Attribute):
        owner = dotted_name(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def wheel_text(path):
    return (torch_npu_root() / "torch_npu" / path).read_text()


def find(name):
    """The module file, class or function that a dotted name stands for, or None."""
    found = torch_npu_root() / "torch_npu" / "__init__.py"
    for part in name.split(".")[1:]:
        found = _in_module(found, part) if isinstance(found, Path) else _in_class(found, part)
    return found


def signature(definition, is_method=False):
    """How a function or class of the wheel is called."""
    if isinstance(definition, ast.ClassDef):
        constructor = _in_class(definition, "__new__") or _in_class(definition, "__init__")
        return signature(constructor, is_method=True)
    # A catch-all would hide a misspelt keyword, so only named parameters count.
    names = [argument.arg for argument in definition.args.args][is_method:]
    required = len(names) - len(definition.args.defaults)
    kind, no_default = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    return inspect.Signature(
        inspect.Parameter(name, kind, default=no_default if index < required else None)
        for index, name in enumerate(names)
    )


@cache
def _statements(file):
    return ast.parse(file.read_text()).body


def _in_class(owner, name):
    return next((node for node in getattr(owner, "body", ()) if _defines(node, name)), None)


def _defines(node, name):
    return isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name


def _submodule(package, name):
    path = package.parent.joinpath(*name.split("."))
    return next((f for f in (path.with_suffix(".py"), path / "__init__.py") if f.is_file()), None)


def _exports(module):
    for node in _statements(module):
        if isinstance(node, ast.Assign) and dotted_name(node.targets[0]) == "__all__":
            return ast.literal_eval(node.value)
    return None


def _in_module(module, name):
    for node in reversed(_statements(module)):
        if _defines(node, name):
            return node
        if isinstance(node, ast.ImportFrom) and node.level == 1 and node.module:
            source, imported = _submodule(module, node.module), [each.name for each in node.names]
            if imported == ["*"]:
                imported = _exports(source) or [name]
            if name in imported and (found := _in_module(source, name)):
                return found
    return _submodule(module, name) if module.name == "__init__.py" else None


@cache
def aten_kernels():
    """The aten overloads that the wheel implements, each with whether a graph can hold it.

    torch_npu refuses to capture an "aclop", a kernel that it has only in CANN's older interface.
    """
    listing = wheel_text("csrc/aten/npu_native_functions_by_codegen.yaml")
    supported = listing[listing.index("\nsupported:") : listing.index("\nsymint:")]
    kernels = {}
    for entry in supported.split("\n- ")[1:]:
        name = re.match(r"[\w.]+", entry.rpartition("func: ")[2])[0]
        kernels[name] = "op_api" in entry or "acl_op" not in entry
    return kernels


def runs_on_npu(kernel):
    name = kernel.name().removeprefix("aten::")
    if name in aten_kernels():
        return aten_kernels()[name]
    if kernel.has_kernel_for_dispatch_key(DispatchKey.CompositeExplicitAutograd):
        return True
    # torch builds such a kernel from the overload that writes into a given tensor.
    built = kernel.has_kernel_for_dispatch_key(DispatchKey.CompositeExplicitAutogradNonFunctional)
    written = [each for each in aten_kernels() if each.startswith(f"{kernel._opname.rstrip('_')}.")]
    return built and (kernel.is_view or any("out" in e and aten_kernels()[e] for e in written))
