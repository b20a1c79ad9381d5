"""Run a kernel in a program of its own, which may be sanitised or have a fault planted in it."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from tests.kernels.cases import as_bytes
from tests.kernels.protocol import RuleViolation, make_request

_VIOLATION_STATUS = 3


class ProgramCrash(RuntimeError):
    """A sanitiser or a signal ended the program."""


def run_program(
    program: Path, kernel: str, arguments: Sequence[Tensor], cores: int
) -> list[Tensor]:
    """Return all four arguments as the kernel leaves them."""
    payload = [as_bytes(tensor).numpy().tobytes() for tensor in arguments]
    result = subprocess.run(
        [program],
        input=b"".join([bytes(make_request(kernel, arguments, cores)), *payload]),
        capture_output=True,
        # Kernels do not allocate, and the leak check needs ptrace, which containers often forbid.
        env={**os.environ, "ASAN_OPTIONS": "detect_leaks=0"},
        timeout=300,
    )
    if result.returncode == _VIOLATION_STATUS:
        raise RuleViolation(result.stderr.decode())
    if result.returncode != 0:
        raise ProgramCrash(f"status {result.returncode}: {result.stderr.decode()}")

    output = torch.frombuffer(bytearray(result.stdout), dtype=torch.uint8)
    parts = output.split([tensor.nbytes for tensor in arguments])
    tensors = [torch.empty_like(tensor) for tensor in arguments]
    for tensor, part in zip(tensors, parts, strict=True):
        as_bytes(tensor).copy_(part)
    return tensors
