"""Build the AscendC kernels where CANN is present. Elsewhere the package is pure Python."""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCE_DIR = Path(__file__).resolve().parent
ARCHITECTURE_BY_SOC = {
    r"ascend910b\d": "dav-2201",  # A2. Without the digit it is a first-generation 910.
    "ascend910_93": "dav-2201",  # A3
    "ascend950": "dav-3510",
}


class KernelBuildError(CompileError):
    def __init__(self, problem: str) -> None:
        super().__init__(
            f"Cannot build the AscendC kernels. {problem}\n"
            "To install without them and use stock operators, set ASCEND_SFA_BUILD_KERNELS=0."
        )


def kernels_requested() -> bool:
    choice = os.environ.get("ASCEND_SFA_BUILD_KERNELS", "")
    if choice not in ("", "0", "1"):
        raise SystemExit(f"ASCEND_SFA_BUILD_KERNELS must be 0 or 1, not {choice!r}.")
    if choice:
        return choice == "1"
    return bool(os.environ.get("ASCEND_HOME_PATH") or os.environ.get("SOC_VERSION"))


def check_cann() -> None:
    home = os.environ.get("ASCEND_HOME_PATH", "")
    if not os.path.isdir(home):
        raise KernelBuildError(
            f"ASCEND_HOME_PATH ({home!r}) is not a directory. Source CANN's set_env.sh first."
        )


def architecture() -> str:
    soc = os.environ.get("SOC_VERSION", "")
    for pattern, name in ARCHITECTURE_BY_SOC.items():
        if re.match(pattern, soc, re.IGNORECASE):
            return name
    raise KernelBuildError(
        f"SOC_VERSION ({soc!r}) names no supported chip. On an A2, put Ascend before the name "
        "that `npu-smi info` shows, as in Ascend910B1. On an A3 or a 950, join the Chip Name and "
        "the NPU Name of `npu-smi info -t board -i 0` (on an A3, add `-c 0`), as in "
        "Ascend910_9391 or Ascend950PR_9599."
    )


def package_dir(name: str) -> Path:
    # Found, not imported: importing torch_npu needs the driver, which an image build lacks.
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise KernelBuildError(
            f"{name} is not visible to the build. The kernels must be linked against the torch "
            "and torch-npu that will load them, and an isolated build hides those. Install both "
            "and setuptools>=77, then run: pip install --no-build-isolation ."
        )
    return Path(spec.origin).parent


def run_cmake(*arguments: str | Path) -> None:
    cmake = shutil.which("cmake")
    if cmake is None:
        raise KernelBuildError("cmake is not on PATH. Run: pip install cmake")
    if subprocess.run([cmake, *arguments]).returncode != 0:
        raise KernelBuildError("cmake failed; see its output above. CANN 9.1 or later is needed.")


class BuildKernels(build_ext):
    def build_extension(self, extension: Extension) -> None:
        check_cann()
        definitions = [
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_ASC_ARCHITECTURES={architecture()}",
            f"-DTORCH_PACKAGE_DIR={package_dir('torch')}",
            f"-DTORCH_NPU_PACKAGE_DIR={package_dir('torch_npu')}",
        ]
        # CMake would keep the compiler of an earlier CANN from its cache.
        build_dir = Path(self.build_temp, "kernels").resolve()
        shutil.rmtree(build_dir, ignore_errors=True)
        run_cmake("-S", SOURCE_DIR, "-B", build_dir, *definitions)
        run_cmake("--build", build_dir, "--parallel")

        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(build_dir / "_C.so", target)


setup(
    ext_modules=[Extension("vllm_ascend_sfa._C", sources=[])] if kernels_requested() else [],
    cmdclass={"build_ext": BuildKernels},
)
