"""The quantised weight formats. A module here that defines `SCHEME` adds one."""

from importlib import import_module
from pkgutil import iter_modules

from vllm_ascend_sfa.checkpoint.scheme import Scheme

FLOAT = "FLOAT"  # no scheme: vLLM's own layers hold the matrix

_modules = [import_module(f"{__name__}.{each.name}") for each in iter_modules(__path__)]
SCHEMES: dict[str, Scheme] = {module.SCHEME.name: module.SCHEME for module in _modules}
