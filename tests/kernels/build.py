"""Compile the kernel files against the host model. Products are kept by a hash of their inputs."""

import fcntl
import functools
import hashlib
import os
import re
import subprocess
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from tests.vendor_wheel import CACHE_DIR

REPO_ROOT = Path(__file__).resolve().parents[2]
KERNEL_DIR = REPO_ROOT / "csrc_ascendc"
MODEL_DIR = Path(__file__).parent / "host_model"
HARNESS_DIR = Path(__file__).parent / "harness"

# Values of __NPU_ARCH__.
ARCH_A2_A3 = 2201
ARCH_950 = 3510

OPTIMIZED = ("-O3", "-fno-semantic-interposition")
LIGHT = ("-O1",)
QUICK = ("-O0",)
SANITIZED = ("-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")

_COMPILER = os.environ.get("CXX", "c++")
# The model views one repeat's bytes as each element type in turn.
_COMMON_FLAGS = ("-std=c++17", "-fPIC", "-fno-strict-aliasing", "-Wall", "-Wextra", "-Werror")
_DECLARATION = re.compile(r'^ASCEND_SFA_KERNEL\((\w+), \d+, \w+, R"\((.*?)\)"\);', re.M | re.S)
_INCLUDE = re.compile(r'^#include "(.+)"', re.M)


class Declared(NamedTuple):
    source: Path
    declaration: str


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
    product = CACHE_DIR.resolve() / "kernels" / digest.hexdigest()[:20] / name
    product.parent.mkdir(parents=True, exist_ok=True)
    with open(product.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not product.exists():
            partial = product.with_name(f"partial-{name}")
            build(partial)
            partial.rename(product)
    return product


@functools.cache
def declared_kernels() -> dict[str, Declared]:
    return {
        name: Declared(source, declaration)
        for source in sorted(KERNEL_DIR.glob("*.asc"))
        for name, declaration in _DECLARATION.findall(source.read_text())
    }


def included_files(source: Path) -> list[Path]:
    """The file and every header of ours that it reaches."""
    files = [source]
    for file in files:
        for name in _INCLUDE.findall(file.read_text()):
            header = next((p for d in _header_dirs(source) if (p := d / name).exists()), None)
            if header and header not in files:
                files.append(header)
    return files


def compile_object(source: Path, flags: Sequence[str]) -> Path:
    options = [*_COMMON_FLAGS, *flags, "-x", "c++", "-c"]
    includes = [f"-I{directory}" for directory in _header_dirs(source)]
    return cached(
        f"{source.stem}.o",
        [*options, *included_files(source)],
        lambda output: run_compiler(*options, *includes, source, "-o", output),
    )


def compile_kernel(source: Path, flags: Sequence[str], arch: int = ARCH_A2_A3) -> Path:
    # Repeat counts and strides are 8-bit parameters, so a silent narrowing is a fault. Hidden
    # symbols keep apart the copies of one kernel that a process loads.
    extra = ["-Wconversion", "-fvisibility=hidden", f"-D__NPU_ARCH__={arch}"]
    return compile_object(source, [*flags, *extra])


def compile_model(flags: Sequence[str]) -> list[Path]:
    sources = [*sorted(MODEL_DIR.glob("*.cpp")), HARNESS_DIR / "entry.cpp"]
    return [compile_object(source, flags) for source in sources]


def link(name: str, objects: Sequence[Path], flags: Sequence[str]) -> Path:
    # The path of a cached product names its content.
    inputs = [*flags, *map(str, objects)]
    return cached(name, inputs, lambda output: run_compiler(*objects, *flags, "-o", output))


@functools.cache
def model_library() -> Path:
    objects = [*compile_model(OPTIMIZED), compile_object(HARNESS_DIR / "declarations.cpp", QUICK)]
    return link("libhost_model.so", objects, ["-shared", "-Wl,-Bsymbolic", "-ldl"])


def link_library(kernel: Path) -> Path:
    return link(f"lib{kernel.stem}.so", [kernel, model_library()], ["-shared", "-Wl,-z,defs"])


def link_sanitized_program(kernel: Path) -> Path:
    objects = [
        kernel,
        *compile_model(SANITIZED),
        compile_object(HARNESS_DIR / "main.cpp", SANITIZED),
    ]
    # With a randomised load address, older ASan runtimes crash at start on recent Linux kernels.
    return link("run_kernel", objects, [*SANITIZED, "-no-pie"])


def _header_dirs(source: Path) -> list[Path]:
    return [source.parent, MODEL_DIR, HARNESS_DIR, KERNEL_DIR]


@functools.cache
def _toolchain_fingerprint() -> bytes:
    return (run_compiler("--version") + run_compiler("-dumpmachine")).encode()
