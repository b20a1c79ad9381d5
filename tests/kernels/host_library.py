"""Run the compiled kernel source on CPU tensors, under the operator names of the real binding."""

import ctypes
import functools
import threading
from collections.abc import Sequence
from pathlib import Path

import torch

from tests.kernels import build
from tests.kernels.protocol import INDEXER, MAIN, Counts, RuleViolation, make_request

SCHEMAS = {
    INDEXER: "(Tensor key, Tensor slots, Tensor(a!) key_cache, Tensor(b!) scale_cache) -> ()",
    MAIN: "(Tensor latent, Tensor rope, Tensor slots, Tensor(a!) cache) -> ()",
}
VECTOR_CORES = 48

# The model keeps its state in globals, and ctypes releases the GIL.
_model_lock = threading.Lock()


def build_host_library() -> Path:
    """Build the kernel files and the host model, optimised, with every rule still enforced."""
    objects = [*build.compile_kernels(build.OPTIMIZED), *build.compile_model(build.OPTIMIZED)]
    return build.link("libhost_kernels.so", objects, ["-shared", "-Wl,-Bsymbolic"])


def register_host_kernels() -> None:
    """Define the `ascend_sfa::` operators for CPU and Meta tensors. A second call does nothing."""
    _operator_library()


def run_in_process(kernel: str, tensors: Sequence[torch.Tensor], cores: int) -> Counts:
    counts = Counts()
    request = make_request(kernel, tensors, cores)
    with _model_lock:
        violation = _host_library().run_kernel(ctypes.byref(request), ctypes.byref(counts))
    if violation is not None:
        raise RuleViolation(f"{kernel}: {violation.decode()}")
    return counts


@functools.cache
def _host_library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(build_host_library()))
    library.run_kernel.restype = ctypes.c_char_p
    return library


@functools.cache
def _operator_library() -> torch.library.Library:
    _host_library()
    library = torch.library.Library("ascend_sfa", "DEF")
    for kernel, schema in SCHEMAS.items():
        library.define(kernel + schema)
        library.impl(kernel, functools.partial(_write, kernel), "CPU")
        library.impl(kernel, functools.partial(_check_arguments, kernel), "Meta")
    return library


def _write(kernel: str, *tensors: torch.Tensor) -> None:
    _check_arguments(kernel, *tensors)
    caches = tensors[3:] if kernel == MAIN else tensors[2:]
    if any(cache.data_ptr() % 32 for cache in caches):
        raise RuntimeError(f"{kernel}: a cache must start on a 32-byte boundary")
    if num_tokens := len(tensors[0]):
        run_in_process(kernel, tensors, min(VECTOR_CORES, num_tokens))


def _check_arguments(kernel: str, *tensors: torch.Tensor) -> None:
    """Refuse what the binding refuses, so that a caller which passes here also passes there."""
    tokens, slots = tensors[0].shape[:1], tensors[3].shape[:1]
    slot_spec = (tokens, (torch.int32, torch.int64))
    floats = (torch.bfloat16, torch.float16)
    if kernel == MAIN:
        specs = [
            ((*tokens, 512), floats),
            ((*tokens, 64), (tensors[0].dtype,)),
            slot_spec,
            ((*slots, 656), (torch.int8,)),
        ]
    else:
        specs = [
            ((*tokens, 128), floats),
            slot_spec,
            ((*slots, 128), (torch.int8,)),
            (slots, (torch.float16,)),
        ]
    for index, (tensor, (shape, dtypes)) in enumerate(zip(tensors, specs, strict=True)):
        fits = tensor.dim() > 0 and tensor.shape == shape and tensor.dtype in dtypes
        if not (fits and tensor.is_contiguous() and tensor.device == tensors[0].device):
            raise RuntimeError(
                f"{kernel}: argument {index} must be a contiguous {tuple(shape)} tensor of "
                f"{dtypes} on {tensors[0].device}, not {tuple(tensor.shape)} of {tensor.dtype} "
                f"with strides {tensor.stride()} on {tensor.device}"
            )
