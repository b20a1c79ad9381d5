"""The dry NPU refuses what a card would, and leaves behind what a card would."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch_npu

from tests.dry_npu import card

RUN = Path(__file__).parents[2] / "dry_npu/run"


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="npu")


def test_a_refused_dtype_raises_with_the_vendors_file():
    with pytest.raises(RuntimeError, match=r"aclnnArange uint8\[8\] is refused on A3.*arange.cpp"):
        torch.arange(8, dtype=torch.uint8, device="npu")
    assert torch.arange(3, dtype=torch.int32, device="npu").tolist() == [0, 1, 2]


def test_calls_are_judged_after_torch_npus_casts():
    """torch gives the sum of a mask int64, which only the call shows."""
    mask = ones(4, 8, dtype=torch.bool)
    with card.watching() as wide:
        mask.cumsum(1)
    with card.watching() as narrow:
        mask.cumsum(1, dtype=torch.int32)
    (fault,) = card.faults(wide, ["A3"])
    assert "int64[4,8] runs on the AI-CPU" in fault
    assert narrow and not card.faults(narrow)


def test_a_scalar_argument_can_make_a_call_inexact():
    slots = ones(4, dtype=torch.int32)
    with card.watching() as launches:
        slots.add(slots, alpha=128)
    assert "is inexact" in card.faults(launches, ["A3"])[0]


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda: ones(4).erfinv(), "is not in the table"),
        (lambda: torch_npu.npu_ptiou(ones(4, 4).half(), ones(4, 4).half()), "just in time"),
        (lambda: torch.special.bessel_j0(ones(4)), "CPU fallback is disabled"),
    ],
    ids=["unlisted", "aclop", "cpu"],
)
def test_the_tests_refuse_what_the_table_cannot_judge(operation, message):
    with pytest.raises(RuntimeError, match=message):
        operation()


def test_new_and_reused_memory_holds_garbage():
    for _ in range(2):
        floats = torch.empty(1024, dtype=torch.bfloat16, device="npu")
        assert floats.cpu().isnan().all()
        floats.zero_()
        del floats
    assert torch.empty(0, device="npu").resize_(1024).cpu().isnan().all()
    assert (torch.empty(4, dtype=torch.int32, device="npu").cpu() > 2**30).all()


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: torch.tensor([1.0], device="npu"),
        lambda x: x.copy_(torch.ones(4), non_blocking=True),
        lambda x: torch_npu.npu.current_stream().synchronize(),
    ],
    ids=["item", "cpu", "mask", "upload", "pageable", "synchronize"],
)
def test_a_wait_inside_a_capture_raises(wait):
    x = ones(4)
    refusal = pytest.raises(RuntimeError, match=r"inside a capture|107027")
    with refusal, torch_npu.npu.graph(torch_npu.npu.NPUGraph()):
        x.neg_()
        wait(x)


def test_a_replay_rereads_tensors_freezes_scalars_and_counts_its_launches():
    graph, x, factor = torch_npu.npu.NPUGraph(), ones(3), torch.tensor(2.0)
    with card.watching() as capture, torch_npu.npu.graph(graph):
        y = x * factor
    x.fill_(5)
    factor.fill_(100)
    with card.watching() as replays:
        graph.replay()
        graph.replay()
    assert y.tolist() == [10, 10, 10]
    assert not capture and list(replays.values()) == [2]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (torch.neg_, torch.neg, "uses memory that `aclnnNeg.*` wrote on another stream"),
        (torch.neg_, lambda x: x.cpu(), "`blocking-copy d2h 16` uses memory"),
        (torch.neg, torch.neg_, "overwrites memory that `aclnnNeg.*` reads on another stream"),
    ],
    ids=["kernel", "copy", "overwrite"],
)
def test_two_streams_need_an_event_between_them(first, second, message):
    x, side, main = ones(4), torch_npu.npu.Stream(), torch_npu.npu.current_stream()

    def in_turn(order):
        torch_npu.npu.synchronize()
        first(x)
        order()
        with torch_npu.npu.stream(side):
            second(x)

    with pytest.raises(RuntimeError, match=message):
        in_turn(lambda: None)
    in_turn(lambda: side.wait_stream(main))
    in_turn(main.synchronize)
    torch_npu.npu.synchronize()


def test_the_allocators_polls_order_nothing_but_a_polling_loop_does():
    x, side = ones(4), torch_npu.npu.Stream()
    for _ in range(2):
        torch.ones(4).pin_memory().to("npu", non_blocking=True)
    with pytest.raises(RuntimeError, match="no event between"), torch_npu.npu.stream(side):
        x.neg()
    done = torch_npu.npu.current_stream().record_event()
    assert not done.query() and any(done.query() for _ in range(1000))
    with torch_npu.npu.stream(side):
        assert x.neg().tolist() == [-1] * 4


def test_results_that_data_sizes_are_right():
    x, out = torch.arange(5, device="npu"), torch.empty(0, dtype=torch.int64, device="npu")
    assert x[x > 2].tolist() == [3, 4]
    assert torch.nonzero(x, out=out).tolist() == out.tolist() == [[1], [2], [3], [4]]


def test_an_event_orders_only_what_came_before_it():
    x, side = ones(4), torch_npu.npu.Stream()
    side.wait_stream(torch_npu.npu.current_stream())
    x.neg_()
    with pytest.raises(RuntimeError, match="no event between"), torch_npu.npu.stream(side):
        x.neg()
    torch_npu.npu.synchronize()


def test_a_replay_is_ordered_like_its_launches():
    graph, x = torch_npu.npu.NPUGraph(), ones(4)
    with torch_npu.npu.graph(graph):
        y = x + 1
    graph.replay()
    with (
        pytest.raises(RuntimeError, match="`replay` wrote"),
        torch_npu.npu.stream(torch_npu.npu.Stream()),
    ):
        y.neg()
    torch_npu.npu.synchronize()


def test_any_command_gets_the_chip_a_trace_and_refusals_but_no_strictness(tmp_path):
    program = (
        "import torch_npu, torch\n"
        "print(torch.npu.get_device_name(0), torch.arange(2.0, device='npu').erfinv())\n"
        "torch.arange(8, dtype=torch.uint8, device='npu')"
    )
    relaxed = {name: value for name, value in os.environ.items() if name != "DRY_NPU_STRICT"}
    command = [RUN, "--chip", "A2", "--trace", tmp_path / "trace", "python", "-c", program]
    environment = relaxed | {"PYTHON": sys.executable}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    printed = "Ascend910B1 tensor([0., inf], device='npu:0')\n"
    assert (result.returncode, result.stdout) == (1, printed), result.stderr
    assert "aclnnArange uint8[8] is refused on A2" in result.stderr
    (trace,) = tmp_path.iterdir()
    assert "eager launch aclnnErfinv float32[2] float32[2] !UNLISTED\n" in trace.read_text()


def test_without_values_only_small_tensors_are_computed(monkeypatch):
    large = ones(1 << 20)
    monkeypatch.setenv("DRY_NPU_NO_VALUES", "1")
    with card.watching() as launches:
        small, total = ones(4) + 1, large.add_(1).sum()
    assert {"InplaceAdds", "ReduceSum"} <= {call.kernel for call in launches}
    assert (small.tolist(), total.item(), large[:2].tolist()) == ([2] * 4, 0, [1, 1])
