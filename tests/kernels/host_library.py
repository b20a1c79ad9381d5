"""Run the kernels' own source on CPU tensors, under the host model's rules."""

import ctypes
import functools
import os
import subprocess
import threading
from pathlib import Path

import torch
from torch import Tensor

from tests.kernels import build
from tests.kernels.protocol import ABSENT, MAX_RANK, Argument, Counts, Request, TensorView

VECTOR_CORES = 48
_VIOLATION_STATUS = 3

# The model keeps its state in globals, and ctypes releases the GIL.
_model_lock = threading.RLock()


class RuleViolation(RuntimeError):
    """The kernel did something that the hardware forbids or leaves undefined."""


class ProgramCrash(RuntimeError):
    """A sanitiser or a signal ended the program."""


class HostKernel:
    """Called like the operator. It writes its outputs in place, and returns what it counted."""

    def __init__(self, name: str, library: Path, program: Path | None = None) -> None:
        self.name, self._program = name, program
        with _model_lock:
            self._declaration, self._kernel, self.schema = _load(library, name)
        self._parameters = torch._C.parse_schema(name + self.schema).arguments

    def __call__(self, *arguments, cores: int = VECTOR_CORES) -> Counts:
        """It runs on `cores`, or on as many of them as its declaration asks for."""
        request, counts = self.prepare(*arguments, cores=cores), Counts()
        if request.cores and self._program:
            counts = self._run_program(request)
        elif request.cores:
            with _model_lock:
                pointers = self._kernel, ctypes.byref(request), ctypes.byref(counts)
                if violation := _model().run_kernel(*pointers):
                    raise RuleViolation(f"{self.name}: {violation.decode()}")
        counts.names = tuple(each.name for each in self._parameters if _is_tensor(each))
        return counts

    def prepare(self, *arguments, cores: int = VECTOR_CORES) -> Request:
        """Refuses what the binding refuses."""
        given = list(zip(self._parameters, arguments, strict=True))
        packed = (Argument * len(given))(*(_pack(*each) for each in given))
        request = Request()
        with _model_lock:
            pointers = self._declaration, packed, cores, ctypes.byref(request)
            if refusal := _model().prepare_launch(*pointers):
                raise RuntimeError(refusal.decode())
        for index, (parameter, tensor) in enumerate(each for each in given if _is_tensor(each[0])):
            request.span_bytes[index] = _span_bytes(tensor)
            request.is_output[index] = parameter.alias_info is not None
        return request

    def _run_program(self, request: Request) -> Counts:
        spans = [
            (request.tensors[i].data, request.span_bytes[i]) for i in range(request.tensor_count)
        ]
        result = subprocess.run(
            [self._program, self.name],
            input=b"".join(
                [bytes(request), *(ctypes.string_at(*span) for span in spans if span[1])]
            ),
            capture_output=True,
            # The leak check needs ptrace, which containers often forbid.
            env={**os.environ, "ASAN_OPTIONS": "detect_leaks=0"},
            timeout=300,
        )
        if result.returncode == _VIOLATION_STATUS:
            raise RuleViolation(result.stderr.decode())
        if result.returncode != 0:
            raise ProgramCrash(f"status {result.returncode}: {result.stderr.decode()}")
        start = ctypes.sizeof(Counts)
        for (address, size), is_output in zip(spans, request.is_output, strict=False):
            if is_output and size:
                ctypes.memmove(address, result.stdout[start : start + size], size)
                start += size
        return Counts.from_buffer_copy(result.stdout)


@functools.cache
def host_kernel(name: str, arch: int = build.ARCH_A2_A3, sanitized: bool = False) -> HostKernel:
    """A sanitised kernel runs in a program of its own, on a separate copy of each tensor."""
    source = build.declared_kernels()[name].source
    if sanitized:
        program = build.link_sanitized_program(build.compile_kernel(source, build.SANITIZED, arch))
        return HostKernel(name, _library(source, build.ARCH_A2_A3), program)
    return HostKernel(name, _library(source, arch))


@functools.cache
def register_host_kernels() -> torch.library.Library:
    """Define the `ascend_sfa::` operators for CPU and Meta tensors."""
    library = torch.library.Library("ascend_sfa", "FRAGMENT")
    for name in build.declared_kernels():
        kernel = host_kernel(name)
        library.define(name + kernel.schema)
        library.impl(name, functools.partial(_call_for_effect, kernel), "CPU")
        library.impl(name, functools.partial(_call_for_effect, kernel.prepare), "Meta")
    return library


def leave_out_barrier(place: str | None) -> list[str]:
    """Described in host_model/pipes.cpp."""
    return _model().leave_out_barrier(None if place is None else place.encode()).decode().split()


def _call_for_effect(function, *arguments) -> None:
    function(*arguments)


def _library(source: Path, arch: int) -> Path:
    return build.link_library(build.compile_kernel(source, build.LIGHT, arch))


@functools.cache
def _model() -> ctypes.CDLL:
    model = ctypes.CDLL(str(build.model_library()))
    for function in (
        model.run_kernel,
        model.prepare_launch,
        model.read_declaration,
        model.leave_out_barrier,
    ):
        function.restype = ctypes.c_char_p
    return model


@functools.cache
def _load(library: Path, name: str) -> tuple[ctypes.c_void_p, ctypes.c_void_p, str]:
    declaration, kernel, schema = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_char_p()
    results = map(ctypes.byref, (declaration, kernel, schema))
    if refusal := _model().read_declaration(bytes(library), name.encode(), *results):
        raise build.CompileError(refusal.decode())
    return declaration, kernel, schema.value.decode()


def _is_tensor(parameter) -> bool:
    return "Tensor" in str(parameter.type)


def _pack(parameter, value) -> Argument:
    if not _is_tensor(parameter):
        return Argument(real=value) if str(parameter.type) == "float" else Argument(integer=value)
    if value is None:
        return Argument(TensorView(dtype=ABSENT))
    dtype = _model().dtype_number(str(value.dtype).removeprefix("torch.").encode())
    shape, strides = tuple(value.shape[:MAX_RANK]), value.stride()[:MAX_RANK]
    address = None if value.is_meta else value.data_ptr()
    return Argument(TensorView(address, dtype, value.dim(), shape, strides))


def _span_bytes(tensor: Tensor | None) -> int:
    if tensor is None or tensor.numel() == 0:
        return 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()
