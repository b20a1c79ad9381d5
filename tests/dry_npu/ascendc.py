"""Our AscendC kernels on the dry NPU: the real binding launches, and the host model computes."""

import ctypes
import os

from tests.kernels.build import declared_kernels


def load_binding() -> None:
    binding = ctypes.CDLL(os.environ["DRY_NPU_BINDING"])
    for name, (_, declaration) in declared_kernels().items():
        binding.dry_declare_kernel(name.encode(), declaration.encode())


def run_on_host_model(name: str, *arguments) -> None:
    from tests.kernels.host_library import host_kernel

    host_kernel(name)(*arguments)
