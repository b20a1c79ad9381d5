"""Building what poses as an installation of CANN. This must not import torch."""

import os
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from tests.kernels import build
from tests.vendor_wheel import torch_npu_root

HERE = Path(__file__).resolve().parent
_LIBRARIES = (
    *("ascendcl", "ascend_hal", "acl_op_compiler", "acl_tdt_channel", "ge_runner", "graph"),
    *("hccl", "hcomm", "msprofiler", "nnopbase", "opapi"),
)
# What an extension that CANN's own tools have built links besides.
_EXTENSION_LIBRARIES = (
    *("ascend_dump", "ascendalog", "c_sec", "error_manager", "ge_common_base", "mmpa"),
    *("platform", "profapi", "register", "runtime", "unified_dlog"),
)
_EXTENSION_FUNCTION = re.compile(
    rb"\b(_ZNK?2fe\w+|CheckLogLevel|DlogRecord|mmGetTid|strcpy_s|direct_kernel_soc\w+)\0"
)
# torch_npu links a few of CANN's functions and looks the rest up, so its binary names them all.
_FUNCTION = re.compile(rb"\b((?:acl(?:nn|rt|mdl|op|prof|sys)?|Hccl|Msprof|rt)[A-Z]\w+)\0")


def environment(extensions: Sequence[Path] = ()) -> dict[str, str]:
    """The variables under which a Python process finds the dry NPU.

    `extensions` are another plugin's binaries, which then take the place of our binding.
    """
    wheel = _package_folder("torch_npu") or torch_npu_root() / "torch_npu"
    with ThreadPoolExecutor() as pool:
        binding = pool.submit(str) if extensions else pool.submit(_binding, wheel)
        home, site = _cann_home(wheel, extensions), _site()

    def before(variable: str, *folders: Path) -> dict[str, str]:
        return {variable: os.pathsep.join(filter(None, [*map(str, folders), os.getenv(variable)]))}

    sites = [site] if _package_folder("torch_npu") else [site, wheel.parent]
    return {
        **before("PATH", Path(sys.executable).parent),
        **before("PYTHONPATH", *sites),
        **before("LD_LIBRARY_PATH", home / "lib64"),
        "ASCEND_HOME_PATH": str(home),
        "ASCEND_OPP_PATH": str(home / "opp"),
        "DRY_NPU_BINDING": str(binding.result()),
        # On torch_npu's launch thread, a copy could overtake the shadow's values.
        "TASK_QUEUE_ENABLE": "0",
        # With a CUDA build of torch, merely looking for GPUs would stop vLLM from forking.
        "CUDA_VISIBLE_DEVICES": "-1",
    }


def _package_folder(name: str) -> Path | None:
    spec = find_spec(name)
    return Path(spec.origin).parent if spec else None


def _cann_home(wheel: Path, extensions: Sequence[Path]) -> Path:
    sources = sorted((HERE / "cann").glob("*.cpp"))

    def write(home: Path) -> None:
        for folder in ("lib64", "opp", "runtime", "compiler"):
            (home / folder).mkdir(parents=True, exist_ok=True)
        stubs = home / "stubs.c"
        stubs.write_text(_stubs(wheel / "lib/libtorch_npu.so", extensions))
        build.run_compiler("-x", "c", "-fPIC", "-c", stubs, "-o", stubs.with_suffix(".o"))
        flags = ["-std=c++17", "-O1", "-Wall", "-fPIC", "-shared"]
        library = home / "lib64/libdry.so"
        build.run_compiler(*flags, *sources, stubs.with_suffix(".o"), "-o", library)
        for name in (*_LIBRARIES, *(_EXTENSION_LIBRARIES if extensions else ())):
            library.with_name(f"lib{name}.so").symlink_to(library.name)

    inputs = [Path(__file__), *sorted((HERE / "cann").iterdir()), wheel / "version.py"]
    return build.cached("cann", [*inputs, *extensions], write)


def _stubs(binary: Path, extensions: Sequence[Path]) -> str:
    """C for every function that torch_npu may ask for. A definition in cann/ wins over these."""
    names = {name.decode() for name in _FUNCTION.findall(binary.read_bytes())}
    for content in map(Path.read_bytes, extensions):
        found = _FUNCTION.findall(content) + _EXTENSION_FUNCTION.findall(content)
        names.update(map(bytes.decode, found))
    kernels = {n[5:].removesuffix("GetWorkspaceSize") for n in names if n.startswith("aclnn")}
    kernels.discard("NpuFormatCastCalculateSizeAndFormat")  # a query, which formats.cpp answers
    lines = [
        "#include <stdarg.h>",
        "int dry_plan(const char*, long, va_list), dry_launch(long, long, long, long);",
    ]
    for kernel in sorted(kernels):
        lines += [
            f"int aclnn{kernel}GetWorkspaceSize(long first, ...) {{",
            f'  va_list rest; va_start(rest, first); return dry_plan("{kernel}", first, rest); }}',
            f"int aclnn{kernel}(long a, long b, long c, long d) {{ return dry_launch(a,b,c,d); }}",
        ]
    for name in sorted(names):
        if not name.startswith("aclnn"):
            handle_or_success = 16 if re.match(r"acl(op|prof)?Create", name) else 0
            lines.append(f"__attribute__((weak)) long {name}() {{ return {handle_or_success}; }}")
    return "\n".join(lines)


def _binding(wheel: Path) -> Path:
    """The package's own binding, on torch_npu's real library."""
    torch = _package_folder("torch")
    includes = [
        torch / "include",
        torch / "include/torch/csrc/api/include",
        wheel / "include",
        wheel / "include/third_party/acl/inc",
    ]
    sources = [build.KERNEL_DIR / "torch_binding.cpp", HERE / "ascendc_launches.cpp"]
    flags = ["-std=c++20", "-fPIC", "-shared", f"-I{build.KERNEL_DIR}"]
    flags += [f"-isystem{folder}" for folder in includes]
    # The loader finds all three among the libraries that torch_npu has brought into the process.
    needed = [f"-L{torch}/lib", f"-L{wheel}/lib", "-lc10", "-ltorch_cpu", "-ltorch_npu"]
    headers = [build.KERNEL_DIR / "launch.h", build.KERNEL_DIR / "declaration.h"]
    return build.cached(
        "binding.so",
        [*sources, *headers, torch / "version.py", wheel / "version.py"],
        lambda output: build.run_compiler(*flags, *sources, *needed, "-o", output),
    )


def _site() -> Path:
    """Starts the dry NPU in each process, and makes torch look like its CPU build.

    The project's root stays off the path, so that a command gets the installed package.
    """
    torch = metadata.distribution("torch")
    version = f"{torch.version.partition('+')[0]}+cpu"
    entry_points = torch.read_text("entry_points.txt")  # torch finds gloo by these

    def write(site: Path) -> None:
        record = site / f"torch-{version}.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
        )
        (record / "entry_points.txt").write_text(entry_points)
        (site / "tests").symlink_to(HERE.parent)
        (site / "sitecustomize.py").write_text("import tests.dry_npu.boot\n")

    return build.cached("site", [Path(__file__), str(HERE), version], write)
