"""Compile the kernel files against the host model. Products are kept by a hash of their inputs."""

import fcntl
import functools
import hashlib
import os
import subprocess
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tests.vendor_wheel import CACHE_DIR

REPO_ROOT = Path(__file__).resolve().parents[2]
KERNEL_DIR = REPO_ROOT / "csrc_ascendc"
MODEL_DIR = Path(__file__).parent / "host_model"
HARNESS_DIR = Path(__file__).parent / "harness"
KERNEL_FILES = ("write_indexer_c8.asc", "write_main_c8.asc")

# Values of __NPU_ARCH__.
ARCH_A2_A3 = 2201
ARCH_950 = 3510

OPTIMIZED = ("-O2",)
SANITIZED = ("-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")

_COMPILER = os.environ.get("CXX", "c++")
# The model views one repeat's bytes as each element type in turn.
_COMMON_FLAGS = ("-std=c++17", "-fPIC", "-fno-strict-aliasing", "-Wall", "-Wextra", "-Werror")


class CompileError(Exception):
    pass


def run_compiler(*arguments: str | Path) -> str:
    result = subprocess.run([_COMPILER, *arguments], capture_output=True, text=True)
    if result.returncode != 0:
        raise CompileError(result.stderr)
    return result.stdout


def cached(name: str, inputs: Iterable[str | Path], build: Callable[[Path], object]) -> Path:
    """Return the file that `build` writes, building it unless one with equal inputs exists."""
    digest = hashlib.sha256(_toolchain_fingerprint())
    for item in inputs:
        digest.update(item.read_bytes() if isinstance(item, Path) else item.encode())
        digest.update(b"\0")
    product = CACHE_DIR / "kernels" / digest.hexdigest()[:20] / name
    product.parent.mkdir(parents=True, exist_ok=True)
    with open(product.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not product.exists():
            partial = product.with_name(f"partial-{name}")
            build(partial)
            partial.rename(product)
    return product


def compile_object(source: Path, flags: Sequence[str], kernel_dir: Path = KERNEL_DIR) -> Path:
    options = [*_COMMON_FLAGS, *flags, "-x", "c++", "-c"]
    header_dirs = (
        [MODEL_DIR] if source.parent == MODEL_DIR else [MODEL_DIR, HARNESS_DIR, kernel_dir]
    )
    headers = [header for directory in header_dirs for header in sorted(directory.glob("*.h"))]
    includes = [f"-I{directory}" for directory in header_dirs]
    return cached(
        f"{source.stem}.o",
        [*options, source, *headers],
        lambda output: run_compiler(*options, *includes, source, "-o", output),
    )


def compile_kernel(source: Path, flags: Sequence[str], arch: int = ARCH_A2_A3) -> Path:
    # Repeat counts and strides are 8-bit parameters, so a silent narrowing is a fault.
    return compile_object(source, [*flags, "-Wconversion", f"-D__NPU_ARCH__={arch}"], source.parent)


def compile_kernels(flags: Sequence[str], arch: int = ARCH_A2_A3) -> list[Path]:
    return [compile_kernel(KERNEL_DIR / name, flags, arch) for name in KERNEL_FILES]


def compile_model(flags: Sequence[str]) -> list[Path]:
    sources = [*sorted(MODEL_DIR.glob("*.cpp")), HARNESS_DIR / "entry.cpp"]
    return [compile_object(source, flags) for source in sources]


def link(name: str, objects: Sequence[Path], flags: Sequence[str]) -> Path:
    return cached(
        name, [*flags, *objects], lambda output: run_compiler(*objects, *flags, "-o", output)
    )


def link_program(kernels: Sequence[Path], flags: Sequence[str]) -> Path:
    main = compile_object(HARNESS_DIR / "main.cpp", flags)
    # With a randomised load address, older ASan runtimes crash at start on recent Linux kernels.
    return link("run_kernel", [*kernels, *compile_model(flags), main], [*flags, "-no-pie"])


@functools.cache
def build_sanitized_program(arch: int) -> Path:
    return link_program(compile_kernels(SANITIZED, arch), SANITIZED)


@functools.cache
def _toolchain_fingerprint() -> bytes:
    return (run_compiler("--version") + run_compiler("-dumpmachine")).encode()
