"""Python's side of csrc_ascendc/launch.h, harness/entry.h and host_model/machine.h."""

from ctypes import (
    Structure,
    c_char_p,
    c_double,
    c_int32,
    c_int64,
    c_uint8,
    c_uint32,
    c_uint64,
    c_void_p,
)

MAX_TENSORS = 16
MAX_RANK = 4
ABSENT = -1


class TensorView(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("rank", c_uint32),
        ("shape", c_int64 * MAX_RANK),
        ("strides", c_int64 * MAX_RANK),
    )


class Argument(Structure):
    _fields_ = (("tensor", TensorView), ("integer", c_int64), ("real", c_double))


class Request(Structure):
    """It starts with the fields of a Launch."""

    _fields_ = (
        ("name", c_char_p),
        ("cores", c_uint32),
        ("tensor_count", c_uint32),
        ("tensors", TensorView * MAX_TENSORS),
        ("sizes", c_uint64 * 32),
        ("span_bytes", c_uint64 * MAX_TENSORS),
        ("is_output", c_uint8 * MAX_TENSORS),
    )


class Traffic(Structure):
    """Of one tensor. `reads` and `writes` count copies."""

    _fields_ = tuple(
        (name, c_uint64) for name in ("read_bytes", "written_bytes", "reads", "writes")
    )


class Counts(Structure):
    """`counts["slots"]` is the traffic of the tensor with that name."""

    _fields_ = (
        ("tensors", Traffic * MAX_TENSORS),
        ("output_bytes", c_uint64),
        ("writing_cores", c_uint64),
        ("busiest_core_output_bytes", c_uint64),
        ("busiest_core_scalar_accesses", c_uint64),
        ("busiest_core_instructions", c_uint64),
        ("ub_bytes", c_uint64),
        ("serial_allocations", c_uint64),
    )
    names: tuple[str, ...] = ()

    def __getitem__(self, name: str) -> Traffic:
        return self.tensors[self.names.index(name)]

    def moved_bytes(self, *left_out: str) -> int:
        counted = (self[name] for name in self.names if name not in left_out)
        return sum(each.read_bytes + each.written_bytes for each in counted)

    @property
    def imbalance(self) -> float:
        """The busiest core's output over the mean of the cores that write."""
        return self.busiest_core_output_bytes * self.writing_cores / self.output_bytes
