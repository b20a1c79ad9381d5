"""A kernel call as torch_npu hands it to CANN, and what a chip makes of it."""

import enum
from typing import NamedTuple

CHIPS = ("A2", "A3", "950")


class Operand(NamedTuple):
    """An `aclTensor`."""

    dtype: str  # as torch spells it: "int32", "bfloat16", "bool"
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]{'' if self.dense else '~'}"

    @property
    def dense(self) -> bool:
        step = 1
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if size != 1 and stride != step:
                return False
            step *= size
        return True


class Scalar(NamedTuple):
    """An `aclScalar`."""

    dtype: str
    value: int | float


class Call(NamedTuple):
    """The arguments that `aclnn<kernel>GetWorkspaceSize` got, each kind in its own order."""

    kernel: str  # "Arange", "InplaceMaskedFillScalar"
    tensors: tuple[Operand, ...]  # results too; an absent optional one is left out
    tensor_lists: tuple[tuple[Operand, ...], ...]
    scalars: tuple[Scalar, ...]
    int_arrays: tuple[tuple[int, ...], ...]
    # The first arguments by position, floating-point ones not counted: a plain integer or flag as
    # its low 32 bits (signed), and None for anything else. A flag is only its lowest byte.
    integers: tuple[int | None, ...]

    def __str__(self) -> str:
        lists = (f"({' '.join(map(str, each))})" for each in self.tensor_lists)
        return " ".join([f"aclnn{self.kernel}", *map(str, self.tensors), *lists])


class Outcome(enum.Enum):
    AI_CORE = "runs on the AI Core"
    AI_CPU = "runs on the AI-CPU"
    INEXACT = "is inexact"
    REFUSED = "is refused"
    UNLISTED = "is not in the table of kernels"


class Verdict(NamedTuple):
    outcome: Outcome
    case: str = ""  # which dtype or case decides it
    source: str = ""  # the vendor's repository and file
