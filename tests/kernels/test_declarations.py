"""What a declaration accepts, refuses and hands to its kernel."""

import re
import struct

import pytest
import torch

from tests.kernels.build import REPO_ROOT, CompileError
from tests.kernels.kit import check, compiled

SOURCE = """#include "vector_helpers.h"
ASCEND_SFA_SIZES(Sizes, uint32_t rows, x_stride0, has_bias;  // a comment
                 int64_t seed; int32_t x_dtype; float factor; uint32_t flag, ends_itemsize;);
__global__ __vector__ void example_kernel(GM_ADDR, GM_ADDR, GM_ADDR, GM_ADDR, Sizes) {}
ASCEND_SFA_KERNEL(example, 4, Sizes, R"(
  in  ends int32|int64      [rows + 1]
  in  x    bfloat16|float16 [rows~, width]
  int seed
  in? bias x                [width]
  out y    float32          [rows, 2 * width] unaligned
  float factor
  bool flag
  require width % 8 == 0
  require rows <= 90 + 10
  let groups rows / 4
  cores groups
  cores rows - 40
)");
"""


@pytest.fixture(scope="module")
def kernel():
    return compiled("example", SOURCE)


def arguments(rows=9, width=8, **changes):
    given = {
        "ends": torch.empty(rows + 1, dtype=torch.int64),
        "x": torch.empty(rows, 50, dtype=torch.half)[:, 3 : 3 + width],
        "seed": -(2**40),
        "bias": None,
        "y": torch.empty(rows * 2 * width + 1)[1:].view(rows, 2 * width),
        "factor": 0.5,
        "flag": True,
    }
    return (given | changes).values()


def test_the_schema(kernel):
    tensors = "Tensor ends, Tensor x, int seed, Tensor? bias, Tensor(y!) y"
    assert kernel.schema == f"({tensors}, float factor, bool flag) -> ()"


@pytest.mark.parametrize("bias", [None, torch.empty(8, dtype=torch.half)])
def test_each_size_is_filled_by_its_name(kernel, bias):
    launch = kernel.prepare(*arguments(bias=bias))
    sizes = struct.unpack_from("IIIqifII", bytes(launch.sizes))
    assert sizes == (9, 50, bias is not None, -(2**40), 5, 0.5, 1, 8)
    assert launch.tensors[2].data == (None if bias is None else bias.data_ptr())


@pytest.mark.parametrize(("rows", "cores"), [(0, 0), (1, 1), (9, 3), (57, 17), (100, 20)])
def test_the_largest_count_of_cores_holds_up_to_the_cards(kernel, rows, cores):
    assert kernel.prepare(*arguments(rows), cores=20).cores == cores


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"width": 12}, "it must hold that width % 8 == 0"),
        ({"rows": 101}, "it must hold that rows <= 90"),
        ({"ends": torch.empty(9, dtype=torch.int32)}, "ends must have shape 10 on axis 0, not 9"),
        ({"bias": torch.empty(8, dtype=torch.bfloat16)}, "bias must have a dtype of x"),
        ({"x": None}, "x must be a tensor"),
        ({"x": torch.empty(8, 9, dtype=torch.half).T}, "x must be contiguous on axis 1"),
        ({"x": torch.empty(8, dtype=torch.half).expand(9, 8)}, "x must not overlap itself"),
        (
            {"x": torch.empty(9, 2**31, dtype=torch.half, device="meta")[:, :8]},
            "x_stride0 must lie",
        ),
    ],
)
def test_a_bad_call_is_refused(kernel, change, message):
    with pytest.raises(RuntimeError, match=f"example: {message}"):
        kernel.prepare(*arguments(**change))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("x_stride0", "x_stride", "nothing gives a value to `x_stride`"),
        ("  float factor\n", "  int factor\n", "must be a float in both places"),
        ("(GM_ADDR, ", "(", "error: "),
        ("  in? bias x                [width]\n", "", "static assertion"),
    ],
)
def test_a_declaration_that_does_not_fit_its_kernel_is_refused(old, new, message):
    with pytest.raises(CompileError, match=message):
        compiled("example", SOURCE.replace(old, new))


def test_the_manuals_example_works():
    (source,) = re.findall(r"```cpp\n(.*?)```", (REPO_ROOT / "docs/kernels.md").read_text(), re.S)
    x, y = torch.arange(5000.0).view(100, 50)[:, 3:27], torch.zeros(100, 24)
    counts = check(compiled("double_rows", source), lambda x, y: y.copy_(2 * x), [x, y])
    assert (counts.moved_bytes(), counts.writing_cores) == (2 * y.nbytes, 48)
