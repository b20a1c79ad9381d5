"""What each chip makes of a CANN kernel call, read from the vendor's source.

A call is judged as the `aclnn` function receives it, so a row accounts for that function's own
casts. A verdict never depends on a tensor's values. Shapes are left to torch_npu and the stand-ins.
"""

from collections.abc import Iterator

from tests.dry_npu.calls import CHIPS, Call, Outcome, Verdict
from tests.dry_npu.kernel_table import cases, dtypes
from tests.dry_npu.kernel_table.kernels import ROWS
from tests.dry_npu.kernel_table.row import Row, expand

__all__ = ["KERNELS", "judge"]

KERNELS: dict[str, Row] = {name: row for row in ROWS for name in expand(row.names)}

_WORST_FIRST = (Outcome.UNLISTED, Outcome.REFUSED, Outcome.INEXACT, Outcome.AI_CPU, Outcome.AI_CORE)


def judge(call: Call, chip: str) -> Verdict:
    if chip not in CHIPS:
        raise ValueError(f"The chip is {chip!r}, and must be one of {CHIPS}")
    row = KERNELS.get(call.kernel)
    if row is None:
        return Verdict(Outcome.UNLISTED)
    verdict = min(_findings(row, call, chip), key=lambda each: _WORST_FIRST.index(each.outcome))
    return verdict._replace(source=verdict.source or row.source)


def _findings(row: Row, call: Call, chip: str) -> Iterator[Verdict]:
    yield Verdict(Outcome.AI_CORE)
    deciding = row.by(call, chip)
    for dtype in deciding:
        if dtype not in dtypes.KNOWN:
            yield Verdict(Outcome.UNLISTED, dtype)
        elif dtype not in dtypes.on(chip, row.takes):
            yield Verdict(Outcome.REFUSED, dtype)
    # With nothing to compute, the functions return once they have checked their arguments.
    if any(0 in tensor.shape for tensor in call.tensors):
        return
    for dtype in deciding:
        if dtype not in dtypes.on(chip, row.takes if row.ai_core is None else row.ai_core):
            yield Verdict(Outcome.AI_CPU, dtype)
    for case in (*row.cases, cases.strided_result):
        if found := case(call, chip):
            yield found
