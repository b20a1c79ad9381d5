"""Imported as each Python process starts. It waits for the first import of torch_npu."""

import ctypes
import os
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder, SourceFileLoader

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_ALLOCATOR_KEYS = "_ZN3c1016CachingAllocator26AcceleratorAllocatorConfig14getMutableKeysB5cxx11Ev"


class _Finder(MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name != "torch_npu":
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module):
        from unittest.mock import patch

        # torch imports torch_npu as its last step, unless torch_npu has come first.
        autoload = os.environ.get(_AUTOLOAD, "1")
        os.environ[_AUTOLOAD] = "0"
        import torch

        os.environ[_AUTOLOAD] = autoload
        from tests.dry_npu.runtime import runtime

        # torch_npu refuses a CUDA build of torch, which is what the project's environment has.
        keys = ctypes.CDLL(f"{torch.__path__[0]}/lib/libc10.so")[_ALLOCATOR_KEYS]
        keys.restype = ctypes.c_void_p
        torch.version.cuda = None
        runtime.dry_swap_allocator_keys(keys())
        with patch.object(torch._C, "_get_accelerator", lambda *_: torch.device("cpu")):
            super().exec_module(module)
        runtime.dry_swap_allocator_keys(keys())

        from tests.dry_npu import hooks

        hooks.install()


sys.meta_path.insert(0, _Finder())
