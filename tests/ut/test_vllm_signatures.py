"""Everything of vLLM's that the plugin overrides or replaces, held to the signature it had.

After an upgrade, a failure shows what moved. `python -m tests.ut.test_vllm_signatures` writes the
list again, which a new override also needs.
"""

import ast
import inspect
import pkgutil
from functools import cache
from importlib import import_module
from pathlib import Path

import vllm

import vllm_ascend_sfa
from vllm_ascend_sfa.device.cpu import CpuDevice
from vllm_ascend_sfa.worker import kernels, shims

PINNED = Path(__file__).parent / "data" / "vllm_signatures.txt"
SITE = Path(vllm.__file__).parents[1]
# These need torch_npu, or know nothing of vLLM's classes.
NOT_IMPORTED = ("vllm_ascend_sfa.ops", "vllm_ascend_sfa.device.npu", "vllm_ascend_sfa._C")


def overridden():
    for found in pkgutil.walk_packages(vllm_ascend_sfa.__path__, "vllm_ascend_sfa."):
        if found.name.startswith(NOT_IMPORTED):
            continue
        for _, ours in inspect.getmembers(import_module(found.name), inspect.isclass):
            bases = [base for base in ours.__mro__ if base.__module__.startswith("vllm.")]
            for name in vars(ours) if ours.__module__ == found.name else ():
                if owner := next((base for base in bases if name in vars(base)), None):
                    yield f"{owner.__module__}.{owner.__qualname__}.{name}"


def replaced():
    yield from (f"{kernels.RUNNER_PACKAGE}.{name}" for name in kernels.FUNCTIONS | kernels.METHODS)
    for name in (name for name in vars(shims) if name.endswith("_REPLACEMENTS")):
        yield from getattr(shims, name)
    yield from (*shims.replacements(CpuDevice()), *shims.planning_replacements({}))


@cache
def statements_of(module):
    path = SITE / module.replace(".", "/")
    files = filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py"))
    return next((ast.parse(file.read_text()).body for file in files), None)


def definition(path):
    """The function at `path`, if any. From the source, since the live one may be ours by now."""
    module, names = path, []
    while (body := statements_of(module)) is None:
        module, _, name = module.rpartition(".")
        names.insert(0, name)
    node = None
    for name in names:
        for each in body:
            if isinstance(each, ast.ImportFrom) and name in (alias.name for alias in each.names):
                return definition(".".join([each.module, *names]))
        node = next((each for each in reversed(body) if getattr(each, "name", "") == name), None)
        body = getattr(node, "body", [])
    if isinstance(node, ast.ClassDef):
        return definition(f"{path}.__init__")
    return node


def signatures():
    lines = set()
    for path in (*overridden(), *replaced()):
        if path.startswith("vllm.") and ":" not in path and (function := definition(path)):
            for argument in ast.walk(function.args):
                if isinstance(argument, ast.arg):
                    argument.annotation = None
            lines.add(f"{path}({ast.unparse(function.args)})")
    return sorted(lines)


def test_what_we_override_has_not_moved():
    assert signatures() == PINNED.read_text().splitlines(), __doc__


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in signatures()))
