"""How `benchmarks/launches.py` counts, on traces that are written here by hand."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks/launches.py"
# The load of its case `plain`.
TOKENS, CHOICES, TOP_K, CONTEXT, BLOCKS, HIDDEN = 4, 8, 2048, 3000, 109, 7168


def tensor(role, dtype, *shape, strides=None):
    dense = [1]
    for length in shape[:0:-1]:
        dense.insert(0, dense[0] * length)
    return [role, dtype, shape, strides or dense]


def launch(kernel, *operands):
    return [f"launch {kernel}", f"note details {json.dumps([[], [operands]])}"]


ADD = launch("aclnnAdd", tensor("read", "int32", 4), tensor("written", "int32", 4))


@pytest.fixture
def count(tmp_path):
    """count(layer, eager, later) -> the command's run on steps that replay one graph."""

    def run(layer, eager=(), later=()):
        graph = ["begin 7", "note layer 2", *layer, "note layer", *later]
        lines = ["eager note rank 0", *(f"captured {line}" for line in graph)]
        for index in range(12):
            step = [f"note step {TOKENS if index % 6 else CONTEXT}", "replay 7"]
            lines += [f"eager {line}" for line in (*step, *(eager(index) if eager else ()))]
        (folder := tmp_path / "ours/plain").mkdir(parents=True, exist_ok=True)
        (folder / "trace.1").write_text("\n".join(lines))
        flags = ["--json", "--plugin=ours", "--case=plain", f"--recount={tmp_path}"]
        result = subprocess.run([sys.executable, SCRIPT, *flags], capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(result.stderr)
        return json.loads(result.stdout.splitlines()[-1])["rows"][0]

    return run


def test_each_kind_of_work_has_its_own_count(count):
    others = ["copy h2d 16", "blocking-copy d2h 8", "sync stream", "sync event"]
    row = count(ADD * 3, lambda _: ADD * 2 + others, later=ADD)
    expected = {"layer": 3, "graph": 4, "eager": 2, "replays": 1, "copies": 2, "waits": 2}
    assert row.items() >= (expected | {"bytes_copied": 24, "bytes_read": 6 * 16}).items()


def test_steps_that_differ_are_refused(count):
    with pytest.raises(RuntimeError, match="different kernels"):
        count(ADD, lambda index: ADD * index)


@pytest.mark.parametrize(
    ("kind", "sent"),
    [("AllReduce", 1200), ("AllGather", 2400), ("ReduceScatter", 600), ("AlltoAll", 600)],
)
def test_bytes_on_the_wire_are_those_of_a_ring(count, kind, sent):
    row = count([*ADD, f"hccl {kind} sent=800 received=800 ranks=4"])
    assert (row["collectives"], row["bytes_on_wire"]) == (1, sent)


def test_the_vendors_dispatch_is_one_launch_and_no_collective(count):
    dispatch = launch("aclnnMoeDistributeDispatchV2", tensor("read", "int32", 4))
    row = count([*dispatch, "hccl MoeDispatch sent=800 received=800 ranks=4"])
    assert (row["layer"], row["collectives"], row["bytes_on_wire"]) == (1, 0, 0)


_OUT = tensor("written", "bfloat16", 4, 64)
_SLICE = tensor("read", "bfloat16", 4, 64, strides=[128, 1])
_TRANSPOSED = tensor("read", "bfloat16", 64, 4, strides=[1, 64])
_CACHE = BLOCKS, 128, 1, 656


@pytest.mark.parametrize(
    ("kernel", "operands", "read", "written", "hidden"),
    [
        ("aclnnSilu", [_SLICE, _OUT], 1024, 1024, 1024),
        ("aclnnSilu", [_TRANSPOSED, _OUT], 1024, 1024, 1024),
        ("aclnnMatmul", [_TRANSPOSED, _OUT], 512, 512, 0),
        ("ascendc:any", [_SLICE, _OUT], 512, 512, 0),
        ("aclnnInplaceMuls", [tensor("changed", "float32", 4)], 16, 16, 0),
        ("aclnnInplaceFillScalar", [tensor("changed", "float32", 4)], 0, 16, 0),
        ("aclnnEmbedding", [tensor("read", "bfloat16", 1000, 64), _OUT], 512, 512, 0),
        ("ascendc:write", [tensor("changed", "int8", BLOCKS * 128, 656)], 0, TOKENS * 656, 0),
        ("aclnnSparseAttention", [tensor("read", "int8", *_CACHE)], TOKENS * TOP_K * 656, 0, 0),
        ("aclnnLightningIndexer", [tensor("read", "int8", *_CACHE)], TOKENS * CONTEXT * 656, 0, 0),
    ],
)
def test_bytes_of_a_launch(count, kernel, operands, read, written, hidden):
    row = count(launch(kernel, *operands))
    assert (row["bytes_read"], row["bytes_written"], row["bytes_hidden"]) == (read, written, hidden)


def test_only_a_kernel_with_the_experts_counts_skips_other_ranks_rows(count):
    rows, counts = tensor("read", "bfloat16", TOKENS * CHOICES, HIDDEN), tensor("read", "int64", 16)
    assert count(launch("aclnnDynamicQuantV2", rows))["expert_rows"] == 2
    assert count(launch("aclnnDequantSwigluQuant", rows, counts))["expert_rows"] == 1
