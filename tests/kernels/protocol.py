"""Python's side of harness/entry.h."""

import ctypes
from collections.abc import Sequence

import torch

INDEXER = "write_indexer_c8"
MAIN = "write_main_c8"
KERNELS = (INDEXER, MAIN)


class RuleViolation(RuntimeError):
    """The kernel did something that the hardware forbids or leaves undefined."""


class Request(ctypes.Structure):
    _fields_ = (
        ("is_main", ctypes.c_uint32),
        ("cores", ctypes.c_uint32),
        ("num_tokens", ctypes.c_uint32),
        ("num_slots", ctypes.c_uint32),
        ("words_per_slot", ctypes.c_uint32),
        ("is_bf16", ctypes.c_uint32),
        ("tensors", ctypes.c_void_p * 4),
        ("tensor_bytes", ctypes.c_uint64 * 4),
    )


class Counts(ctypes.Structure):
    """Described in host_model/machine.h."""

    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            "input_bytes",
            "slot_bytes",
            "output_bytes",
            "input_copies",
            "output_copies",
            "writing_cores",
            "busiest_core_output_bytes",
            "busiest_core_scalar_reads",
            "ub_bytes",
            "serial_allocations",
        )
    )


def make_request(kernel: str, tensors: Sequence[torch.Tensor], cores: int) -> Request:
    """`tensors` are the operator's arguments, in its order."""
    slots = tensors[2 if kernel == MAIN else 1]
    return Request(
        is_main=kernel == MAIN,
        cores=cores,
        num_tokens=len(slots),
        num_slots=len(tensors[3]),
        words_per_slot=slots.element_size() // 4,
        is_bf16=tensors[0].dtype == torch.bfloat16,
        tensors=tuple(tensor.data_ptr() for tensor in tensors),
        tensor_bytes=tuple(tensor.nbytes for tensor in tensors),
    )
