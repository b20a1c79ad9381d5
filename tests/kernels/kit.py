"""What a kernel's test needs: compare it with a portable function, plant a fault, read counts.

`check(kernel, portable, arguments)` runs both on copies of the arguments and returns the counts.
`portable` takes the kernel's arguments and writes the same outputs in place.
"""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import pytest
import torch
from torch import Tensor

from tests.kernels import build
from tests.kernels.build import ARCH_950, ARCH_A2_A3
from tests.kernels.host_library import (
    VECTOR_CORES,
    HostKernel,
    RuleViolation,
    host_kernel,
    leave_out_barrier,
)
from tests.kernels.protocol import Counts

__all__ = [
    "ARCH_950",
    "RuleViolation",
    "as_bytes",
    "assert_barriers_needed",
    "assert_caught",
    "barriers",
    "check",
    "compiled",
    "copies",
    "host_kernel",
    "noise",
    "planted",
]


def noise(*shape: int, dtype: torch.dtype, seed: int = 0) -> Tensor:
    """Any bits. An output that starts so shows a stray or a missing write."""
    size = (torch.Size(shape).numel() * dtype.itemsize,)
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, size, dtype=torch.uint8, generator=generator).view(dtype).view(shape)


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().reshape(-1, 1).view(torch.uint8).flatten()


def copies(arguments: Sequence) -> list:
    """Views keep their strides and offsets, and go on sharing their storage."""
    storages = {}

    def copy(value):
        if not isinstance(value, Tensor):
            return value
        storage = value.untyped_storage()
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = storage.clone()
        layout = value.storage_offset(), value.shape, value.stride()
        return value.new_empty(0).set_(storages[storage.data_ptr()], *layout)

    return [copy(value) for value in arguments]


def check(
    kernel: str | HostKernel,
    portable: Callable,
    arguments: Sequence,
    cores: int = VECTOR_CORES,
    close: dict[str, Callable[[Tensor, Tensor], object]] | None = None,
) -> Counts:
    """Every tensor's whole storage must end equal, byte for byte.

    `close[name](actual, expected)` asserts in place of that for the named output's own elements.
    """
    kernel = host_kernel(kernel) if isinstance(kernel, str) else kernel
    actual, expected = copies(arguments), copies(arguments)
    counts = kernel(*actual, cores=cores)
    portable(*expected)
    names = [each.name for each in torch._C.parse_schema(kernel.name + kernel.schema).arguments]
    tensors = [
        each for each in zip(names, actual, expected, strict=True) if torch.is_tensor(each[1])
    ]
    for name, ours, theirs in tensors:
        if name in (close or {}):
            close[name](ours, theirs)
            ours.copy_(theirs)
    for name, ours, theirs in tensors:
        wrong = (_storage_bytes(ours) != _storage_bytes(theirs)).nonzero().flatten()
        assert not len(wrong), f"{len(wrong)} bytes of {name} differ, from byte {int(wrong[0])} on"
    return counts


def planted(
    name: str,
    old: str,
    new: str,
    file: str | None = None,
    arch: int = ARCH_A2_A3,
    sanitized: bool = False,
) -> HostKernel:
    """The kernel with the first `old` replaced, in its own source or in the header `file`."""
    source = build.declared_kernels()[name].source
    text = (build.KERNEL_DIR / (file or source.name)).read_text()
    if old not in text:
        raise LookupError(f"{file or source.name} no longer holds {old!r}")
    with tempfile.TemporaryDirectory() as folder:
        for path in build.included_files(source):
            if path.parent == build.KERNEL_DIR:
                Path(folder, path.name).write_text(path.read_text())
        Path(folder, file or source.name).write_text(text.replace(old, new, 1))
        # Removing a line may leave a variable unused, which is not the fault under test.
        flags = [*build.QUICK, "-Wno-unused", "-Wno-unused-parameter"]
        copy = Path(folder, source.name)
        library = build.link_library(build.compile_kernel(copy, flags, arch))
        if not sanitized:
            return HostKernel(name, library)
        checked = build.compile_kernel(copy, [*build.SANITIZED, *flags], arch)
        return HostKernel(name, library, build.link_sanitized_program(checked))


def compiled(name: str, text: str) -> HostKernel:
    """A kernel whose source is part of a test."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, f"{name}.asc")
        source.write_text(text)
        return HostKernel(name, build.link_library(build.compile_kernel(source, build.QUICK)))


def assert_caught(faulty: HostKernel, portable, arguments, rule: str | None = None, **options):
    """The model reports a broken `rule`, a pattern. With no rule, the results differ."""
    with pytest.raises(RuleViolation if rule else AssertionError, match=rule):
        check(faulty, portable, arguments, **options)


def assert_barriers_needed(name: str, *calls: Sequence, cores: int = 1) -> None:
    """Leaving out any one PipeBarrier that the calls reach must be reported as a race."""
    needless = [
        place for place, needed in barriers(name, *calls, cores=cores).items() if not needed
    ]
    assert not needless, f"no race shows without the barriers at {needless}"


def barriers(name: str, *calls: Sequence, cores: int = 1) -> dict[str, bool]:
    """For the "file:line" of each barrier that the calls reach, whether they race without it."""

    def races(arguments: Sequence) -> bool:
        try:
            host_kernel(name)(*copies(arguments), cores=cores)
        except RuleViolation as violation:
            if "race in" not in str(violation):
                raise
            return True
        return False

    try:
        leave_out_barrier("")
        assert not any(map(races, calls))
        needed = dict.fromkeys(leave_out_barrier(""), False)
        assert needed, "the calls reach no barrier"
        for place in needed:
            leave_out_barrier(place)
            needed[place] = any(map(races, calls))
        return needed
    finally:
        leave_out_barrier(None)


def _storage_bytes(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
