"""The host model's instructions against formulas, and the rules that no kernel of ours breaks.

All statements are compiled into one kernel, which runs the one that its `statement` argument names.
"""

import pytest
import torch

from tests.kernels.kit import RuleViolation, compiled

COUNT = 128
X = torch.linspace(-4, 5, COUNT)
Y = torch.linspace(3, 0.25, COUNT)
BIG = torch.arange(COUNT, dtype=torch.int32) * 16_000_000


def bits(flags: torch.Tensor) -> torch.Tensor:
    return (flags.view(-1, 8) << torch.arange(8)).sum(1).to(torch.uint8)


BARRIER = "PipeBarrier<PIPE_V>();"
FRESH = (
    "DataCacheCleanAndInvalid<float, CacheLine::ENTIRE_DATA_CACHE, DcciDst::CACHELINE_OUT>(out);"
)
LESS = f"Compare(marks, x, y, CMPMODE::LT, 128); {BARRIER}"
SUMS = "ReduceRepeat<ReduceType::{}>(z, x, 64, 2, 1, 1, 8{});"
# x, y and z are floats in UB; i holds BIG, and k is z as integers. z is copied to `out`.
RESULTS = {
    "Sub(z, x, y, 128);": X - Y,
    "Mul(z, x, y, 64, 2, BinaryRepeatParams(1, 1, 1, 8, 8, 0));": X * Y[:64].repeat(2),
    "Maxs(z, x, 0.5f, 128);": X.clamp(min=0.5),
    "Sqrt(z, y, 128);": Y.sqrt(),
    "Exp(z, x, 128);": X.exp(),
    "Ln(z, y, 128);": Y.log(),
    "CreateVecIndex(k, 5, 128);": torch.arange(5, 133, dtype=torch.int32),
    "wrapping_muls(k, i, 77, 128);": (BIG.long() * 77).int(),
    "Cast(k, x, RoundMode::CAST_FLOOR, 128);": X.floor().int(),
    "Cast(z, i, RoundMode::CAST_RINT, 128);": BIG.float(),
    "Cast(z.ReinterpretCast<int64_t>(), i, RoundMode::CAST_NONE, 64);": BIG[:64].long(),
    "Cast(z.ReinterpretCast<bfloat16_t>(), x, RoundMode::CAST_RINT, 128);": X.bfloat16(),
    "Compares(z.ReinterpretCast<uint8_t>(), x, 1.0f, CMPMODE::GE, 128);": bits(X >= 1),
    LESS + "Select(z, marks, x, y, SELMODE::VSEL_TENSOR_TENSOR_MODE, 128);": X.minimum(Y),
    LESS + "Select(z, marks, x, 9.0f, SELMODE::VSEL_TENSOR_SCALAR_MODE, 128);": X.where(X < Y, 9),
    "GatherMask(z, x, 2, false, 0, GatherMaskParams(1, 2, 8, 0), kept);": X[1::2],
    LESS + "GatherMask(z, y, words, true, 64, GatherMaskParams(1, 1, 8, 0), kept);": Y[:64],
    SUMS.format("SUM", ""): X.view(2, 64).sum(1),
    SUMS.format("MAX", ", ReduceOrder::ORDER_ONLY_INDEX"): torch.tensor([63, 63]).int(),
    "DataCopyPad(z, first, DataCopyExtParams(1, 12, 0, 0, 0), {true, 1, 1, 7});"
    "synchronize<HardEvent::MTE2_V>(pipe);": torch.tensor([7, *X[:3], 7, 7, 7, 7]),
}  # fmt: skip
BROKEN_RULES = {
    "Muls(k, i, 77, 128);": "overflows",
    "Add(z, x, y, 128); Add(x, x, y, 128);": "does not wait for a read",
    "Ln(z, x, 128);": "not positive",
    "Cast(z, i, RoundMode::CAST_NONE, 128);": "rounding mode",
    "Compares(marks, i, 1, CMPMODE::LT, 128);": "only for equality",
    "DataCopy(z, x, 12);": "partial block",
    "first.GetValue(0);": "may be stale",
    FRESH + "first.GetValue(128);": "out of bounds",
    FRESH + "first.SetValue(0, 1);": "overwrites an input",
    FRESH + "out.SetValue(0, 1); return;": "left in the data cache",
    FRESH + "out.SetValue(GetBlockIdx(), 1);" + FRESH + "return;": "64-byte line",
    "DataCopyPad(z, out, all, {}); DataCopyPad(out, x, all);": "does not wait for a read",
    "DataCopyPad(out, x, all); DataCopyPad(z, out, all, {});": "reads bytes that core 0 writes",
    "if (GetBlockIdx() == 0) { DataCopyPad(z, out, all, {}); return; }": "another core reads",
}
STATEMENTS = [*RESULTS, *BROKEN_RULES]
SOURCE = """#include "vector_helpers.h"
using namespace ascend_sfa;
ASCEND_SFA_SIZES(Sizes, uint32_t statement;);
__global__ __vector__ void run_kernel(GM_ADDR a, GM_ADDR b, GM_ADDR c, GM_ADDR d, Sizes sizes) {
  TPipe pipe;
  TBuf<TPosition::VECIN> buffer;
  pipe.InitBuffer(buffer, 4096);
  const auto x = buffer.Get<float>(), y = x[128], z = x[384];
  const auto i = x[256].ReinterpretCast<int32_t>(), k = z.ReinterpretCast<int32_t>();
  const auto marks = x[512].ReinterpretCast<uint8_t>();
  const auto words = x[512].ReinterpretCast<uint32_t>();
  const DataCopyExtParams all(1, 512, 0, 0, 0);
  GlobalTensor<float> first, other, out;
  first.SetGlobalBuffer(reinterpret_cast<float*>(a), 128);
  out.SetGlobalBuffer(reinterpret_cast<float*>(d), 128);
  DataCopyPad(x, first, all, {});
  other.SetGlobalBuffer(reinterpret_cast<float*>(b), 128);
  DataCopyPad(y, other, all, {});
  other.SetGlobalBuffer(reinterpret_cast<float*>(c), 128);
  DataCopyPad(x[256], other, all, {});
  Duplicate(z, 0.0f, 128);
  synchronize<HardEvent::MTE2_V>(pipe);
  synchronize<HardEvent::MTE2_MTE3>(pipe);
  synchronize<HardEvent::V_MTE2>(pipe);
  PipeBarrier<PIPE_V>();
  uint64_t kept = 0;
  switch (sizes.statement) { CASES }
  synchronize<HardEvent::V_MTE3>(pipe);
  DataCopyPad(out, z, all);
}
ASCEND_SFA_KERNEL(run, 4, Sizes, R"(
  in  x   float32 [128]
  in  y   float32 [128]
  in  i   int32   [128]
  out out float32 [128]
  int statement
  cores 2
)");
"""


@pytest.fixture(scope="module")
def run():
    cases = "\n".join(f"case {number}: {text} break;" for number, text in enumerate(STATEMENTS))
    kernel = compiled("run", SOURCE.replace("CASES", cases))

    def run(statement: str, cores: int) -> torch.Tensor:
        out = torch.empty(COUNT)
        kernel(X, Y, BIG, out, STATEMENTS.index(statement), cores=cores)
        return out

    return run


@pytest.mark.parametrize("statement", RESULTS)
def test_an_instruction_follows_its_formula(run, statement):
    expected = RESULTS[statement]
    actual = run(statement, cores=1).view(expected.dtype)[: len(expected)]
    # Within the rounding of one fp32 operation, or of a sum in another order.
    torch.testing.assert_close(actual, expected, rtol=3e-7 * expected.is_floating_point(), atol=0)


@pytest.mark.parametrize("statement", BROKEN_RULES)
def test_a_broken_rule_is_reported(run, statement):
    with pytest.raises(RuleViolation, match=BROKEN_RULES[statement]):
        run(statement, cores=2)
