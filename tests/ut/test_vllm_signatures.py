"""Everything of vLLM's that the plugin overrides or replaces, held to its signature and its body.

A line that differs names a function that is new to the list, or that vLLM has changed. Compare ours
with vLLM's, and take over what applies. Then write the list again:

    python -m tests.ut.test_vllm_signatures
"""

import ast
import hashlib
import inspect
import pkgutil
from copy import deepcopy
from functools import cache
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest
import vllm

import vllm_ascend_sfa
from vllm_ascend_sfa.device.cpu import CpuDevice
from vllm_ascend_sfa.runner import replacements as kernels
from vllm_ascend_sfa.runner import shims
from vllm_ascend_sfa.runner.refused_calls import GUARDS

PINNED = Path(__file__).parent / "data" / "vllm_signatures.txt"
SITE = Path(vllm.__file__).parents[1]
# These need torch_npu, or know nothing of vLLM's classes.
NOT_IMPORTED = ("vllm_ascend_sfa.ops", "vllm_ascend_sfa.device.npu", "vllm_ascend_sfa._C")
# What ours stands in for without inheriting from it or being assigned over it.
BYPASSED = (
    "vllm.model_executor.models.deepseek_mtp.DeepSeekMultiTokenPredictor.compute_logits",
    "vllm.model_executor.models.deepseek_mtp.DeepSeekMultiTokenPredictorLayer.forward",
    "vllm.model_executor.models.deepseek_mtp.SharedHead.forward",
    "vllm.model_executor.models.deepseek_v2.Indexer.forward",
    "vllm.profiler.wrapper.TorchProfilerWrapper",
    "vllm.profiler.wrapper.WorkerProfiler",
    "vllm.v1.worker.gpu.spec_decode.autoregressive.speculator.AutoRegressiveSpeculator"
    ".init_cudagraph_manager",
    "vllm.v1.worker.gpu.spec_decode.speculator_config.get_speculator_config_class",
)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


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
    for name in kernels.FUNCTIONS | kernels.SKIPPED | kernels.METHODS | kernels.EXTENSIONS:
        yield f"{kernels.RUNNER_PACKAGE}.{name}"
    for name in (name for name in vars(shims) if name.endswith("_REPLACEMENTS")):
        yield from getattr(shims, name)
    yield from (*shims.replacements(CpuDevice()), *shims.planning_replacements({}))
    yield from (f"{module}.{name}" for module, names in GUARDS.items() for name in names)
    yield from BYPASSED


@cache
def parsed(module, site):
    """The lines and the statements of a module, or None if there is none of that name."""
    path = site / module.replace(".", "/")
    for file in filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py")):
        source = file.read_text()
        return source.split("\n"), ast.parse(source).body
    return None


def definition(path, site):
    """The function or class at `path`, its file's lines, and the definitions that it can name.

    From the source, since the live one may be ours by now.
    """
    module, names = path, []
    while parsed(module, site) is None:
        module, _, name = module.rpartition(".")
        names.insert(0, name)
    (lines, body), node, in_scope = parsed(module, site), None, {}
    for name in names:
        for each in body:
            if isinstance(each, ast.ImportFrom) and name in (alias.name for alias in each.names):
                # vLLM's relative imports are in its packages' `__init__.py`.
                origin = resolve_name("." * each.level + each.module, module)
                return definition(".".join([origin, *names]), site)
        here = {each.name: each for each in body if isinstance(each, DEFINITIONS)}
        node, in_scope = here.get(name), in_scope | here
        body = getattr(node, "body", [])
    return node, lines, in_scope


def digest(node, lines, in_scope):
    """Covers the private helpers too: most of what a wrapper does is in its Triton kernel."""
    reached = [node]
    for each in reached:
        for part in ast.walk(each):
            name = getattr(part, "id", None) or getattr(part, "attr", "")
            if name.startswith("_") and name in in_scope and in_scope[name] not in reached:
                reached.append(in_scope[name])
    text = []
    for each in reached:
        first = min(part.lineno for part in (each, *each.decorator_list))
        text += lines[first - 1 : each.end_lineno]
    return hashlib.sha256("\n".join(text).encode()).hexdigest()[:12]


def pin(path, site=SITE):
    """None for what is no function and no class."""
    node, lines, in_scope = definition(path, site)
    if node is None:
        return None
    arguments = deepcopy(getattr(node, "args", None))
    for argument in ast.walk(arguments) if arguments else ():
        if isinstance(argument, ast.arg):
            argument.annotation = None
    signature = f"({ast.unparse(arguments)})" if arguments else ""
    return f"{path}{signature} {digest(node, lines, in_scope)}"


def pins():
    paths = {path.replace(":", ".") for path in (*overridden(), *replaced())}
    return sorted(filter(None, (pin(path) for path in paths if path.startswith("vllm."))))


def test_what_we_override_has_not_changed():
    assert pins() == PINNED.read_text().splitlines(), __doc__


SAMPLE = """
def _kernel(x):
    return x + 1

def unrelated():
    return 2

class Worker:
    @traced
    def start(self, size=3):
        self._seed()
        return _kernel(4)

    def _seed(self):
        seed(5)
"""


@pytest.mark.parametrize(
    ("old", "is_noticed"),
    [("1", True), ("2", False), ("3", True), ("4", True), ("5", True), ("traced", True)],
)
def test_a_change_in_a_body_or_its_helpers_is_noticed(tmp_path, old, is_noticed):
    found = set()
    for release, source in {"old": SAMPLE, "new": SAMPLE.replace(old, "other")}.items():
        (tmp_path / release).mkdir()
        (tmp_path / release / "sample.py").write_text(source)
        found.add(pin("sample.Worker.start", tmp_path / release))
    assert len(found) == 1 + is_noticed


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in pins()))
