"""Each test edits a copy of the kernel source, and the host model has to notice."""

import re

import pytest
import torch

from tests.kernels.build import ARCH_950, KERNEL_DIR, CompileError, declared_kernels, run_compiler
from tests.kernels.cases import (
    INDEXER,
    KERNELS,
    MAIN,
    differing_bytes,
    make_arguments,
    mixed_slots,
    plain_write,
    portable_result,
)
from tests.kernels.host_library import ProgramCrash
from tests.kernels.kit import RuleViolation, planted

INDEXER_FILE, MAIN_FILE = (f"{kernel}.asc" for kernel in KERNELS)
BATCH, HELPERS = "row_batch.h", "vector_helpers.h"
ROWS, IO = "float_rows.h", "row_io.h"
QUANTIZER, SCANNER = "row_quantizer.h", "slot_scanner.h"


def hard_arguments(kernel: str) -> list[torch.Tensor]:
    # Two windows of slots, several batches a core, and every kind of tile.
    slots = torch.full((2200,), -1)
    slots[:300] = mixed_slots(300, 600, torch.int64)
    slots[(slots < 0) | (slots >= 600)] = -1
    slots[300:302] = torch.tensor([900, 2**32 + 650])  # just past the cache, and far past it
    slots[-200:] = torch.arange(700, 900)
    arguments = make_arguments(kernel, slots, 900)
    values = arguments[0]
    values[-1, 5], values[-2, 70], values[-3] = torch.nan, torch.inf, 0
    values[-4], values[-5] = 1e-38, 1e30
    return arguments


def wrong_bytes(file: str, old: str, new: str, **options) -> int:
    """Run a kernel with `file` edited: the main one if that is its file."""
    kernel = MAIN if file == MAIN_FILE else INDEXER
    arguments = hard_arguments(kernel)
    expected = portable_result(kernel, arguments)
    planted(kernel, old, new, file, **options)(*plain_write(kernel, arguments), cores=2)
    return differing_bytes(arguments, expected)


@pytest.mark.parametrize("file", [INDEXER_FILE, MAIN_FILE])
def test_without_a_fault_the_same_run_passes(file):
    assert wrong_bytes(file, "", "") == 0


# name: (file, old, new, what the model reports)
BROKEN_RULES = {
    "flag set twice": (
        HELPERS, "SetFlag<event>(id);", "SetFlag<event>(id); SetFlag<event>(id);", "set twice",
    ),
    "flag left for the next kernel": (
        MAIN_FILE, "writer.run();", "writer.run(); AscendC::SetFlag<AscendC::HardEvent::V_S>(0);",
        "left set",
    ),
    "flag never set": (HELPERS, "SetFlag<event>(id);", "", "never set"),
    "no flag": (SCANNER, "synchronize<HardEvent::V_S>(*pipe_);", "", "race in UB"),
    "event id 8": (HELPERS, "SetFlag<event>(id)", "SetFlag<event>(8)", "outside 0-7"),
    "no EnQue": (INDEXER_FILE, "inputs_.EnQue(input);", "", "queue is empty"),
    "use before DeQue": (
        INDEXER_FILE, "inputs_.EnQue(input);", "inputs_.EnQue(input); rows_.load(input, 1, 128);",
        "between EnQue and DeQue",
    ),
    "use after FreeTensor": (
        INDEXER_FILE, "rows_.load(", "inputs_.FreeTensor(input); rows_.load(",
        "after FreeTensor",
    ),
    "no FreeTensor": (MAIN_FILE, "outputs_.FreeTensor(output);", "", "no free buffer"),
    "queue deeper than declared": (MAIN_FILE, "load();", "load(); load();", "queue is full"),
    "compute without passing through the queue": (
        INDEXER_FILE, "inputs_.EnQue(input);", "rows_.load(input, 1, 128); inputs_.EnQue(input);",
        "pipe V does not wait for a write on pipe MTE2",
    ),
    "more queue buffers than event ids": (
        INDEXER_FILE, "outputs_, kQueueBuffers, kRows * kTileWidth * sizeof(uint16_t)",
        "outputs_, 9, 32", "at most 8 queue buffers",
    ),
    "UB overflow": (MAIN_FILE, "inputs_, kQueueBuffers", "inputs_, 4", "do not fit in UB"),
    "buffer too small": (
        MAIN_FILE, "kCosines * sizeof(uint16_t))", "kRows * kMainRowBytes)", "past its UB buffer",
    ),
    "unaligned copy source": (
        INDEXER_FILE, "first_row * kBlockBytes", "first_row * 2", "not 32-byte aligned",
    ),
    "copy into VECCALC": (SCANNER, "VECIN> window", "VECCALC> window", "VECIN and VECOUT"),
    "too many repeats": (ROWS, "rows, 1, 1,", "256, 1, 1,", "256 repeats"),
    "no repeats": (ROWS, "lanes() / kWordsPerBlock", "0", "0 repeats"),
    "mask wider than a repeat": (
        ROWS, "column], kWordsPerRepeat", "column], kTileWidth", "mask 128",
    ),
    "comparison of a partial repeat": (
        SCANNER, " padded_words);", " window_words_);", "whole number of repeats",
    ),
    "float to float without rounding": (
        QUANTIZER, "rows.values, RoundMode::CAST_RINT", "rows.values, RoundMode::CAST_NONE",
        "rounding mode",
    ),
    "indices among the maxima": (
        ROWS, "ORDER_ONLY_VALUE", "ORDER_VALUE_INDEX", "interleaves indices",
    ),
    "NaN in a float maximum": (
        QUANTIZER, "magnitudes, kInfinityBits", "magnitudes, 0x7FFFFFFF", "NaN is undocumented",
    ),
    "partial overlap": (
        ROWS, "Max(work, work, work[distance]", "Max(work, work, work[8]", "overlap",
    ),
    "uninitialised lanes": (ROWS, "Duplicate(results", "// Duplicate(results", "undefined bytes"),
    "two cores in a block of scales": (
        INDEXER_FILE, "kGroupShift = 5", "kGroupShift = 3", "same 32-byte block",
    ),
    "two cores in a block of rows": (
        MAIN_FILE, "kGroupShift = 4", "kGroupShift = 0", "same 32-byte block",
    ),
    "too many blocks in a copy": (
        MAIN_FILE, "slot, length,", "slot, 4096,", "blockCount is outside",
    ),
    "copy of half an element": (IO, "(width_ * sizeof(T))", "(width_ * 2 - 1)", "splits an"),
    "too many buffers": (
        HELPERS, "pipe.InitBuffer(",
        "for (int i = 0; i < 64; ++i) pipe.InitBuffer(offsets_buffer_, 32);\npipe.InitBuffer(",
        "64 buffers",
    ),
    "destination stride 0": (ROWS, "Params(1, 8)", "Params(0, 8)", "block stride is 0"),
    "integer overflow": (SCANNER, "kGroupBits = 15", "kGroupBits = 27", "overflows"),
    "slot past the cache": (SCANNER, "slot < num_slots_", "slot <= num_slots_", "out of bounds"),
}  # fmt: skip

ILLEGAL_TYPES = {
    "float to int8": (
        INDEXER_FILE, "quantizer_.quantize(rows_)", "rows_.values",
        "deleted function",
    ),
    "bf16 to half": (
        IO, "dst, src.ReinterpretCast<bf", "dst.ReinterpretCast<half>(), src.ReinterpretCast<bf",
        "deleted function",
    ),
    "Abs in bf16": (
        QUANTIZER, "Abs(rows.work, rows.values",
        "const auto x = rows.work.ReinterpretCast<bfloat16_t>(); Abs(x, x",
        "unsupported element type",
    ),
    "Or in 32 bits": (
        SCANNER, "as_bits(owner), as_bits(owner), as_bits(sign)", "owner, owner, sign",
        "unsupported element type",
    ),
    "repeat count narrowed silently": (
        MAIN_FILE, "static_cast<uint8_t>(rows)", "rows", "conversion",
    ),
}  # fmt: skip

WRONG_RESULTS = {
    "rounding through half": (QUANTIZER, "Cast(rows.values", "// Cast(rows.values"),
    "scale not saturated": (QUANTIZER, "kHalfMax = 65504.0f", "kHalfMax = 1e38f"),
    "upper word of a slot ignored": (SCANNER, "window_.GetValue(word + 1) == 0", "true"),
}  # fmt: skip


@pytest.mark.parametrize("name", BROKEN_RULES)
def test_a_broken_rule_is_reported(name):
    file, old, new, message = BROKEN_RULES[name]
    with pytest.raises(RuleViolation, match=message):
        wrong_bytes(file, old, new)


@pytest.mark.parametrize("name", ILLEGAL_TYPES)
def test_an_illegal_type_does_not_compile(name):
    file, old, new, message = ILLEGAL_TYPES[name]
    with pytest.raises(CompileError, match=f"error: .*{message}"):
        wrong_bytes(file, old, new)


@pytest.mark.parametrize("name", WRONG_RESULTS)
def test_a_legal_but_wrong_kernel_differs_from_the_portable_operator(name):
    file, old, new = WRONG_RESULTS[name]
    assert wrong_bytes(file, old, new) > 0


def test_the_950s_default_division_is_caught():
    fault = "DivAlgo::PRECISION_0ULP_FTZ_FALSE", "DivAlgo::INTRINSIC"
    assert wrong_bytes(ROWS, *fault, arch=ARCH_950) > 0


def test_the_sanitisers_watch_the_kernels_own_code():
    with pytest.raises(ProgramCrash, match=r"out of bounds|AddressSanitizer"):
        wrong_bytes(BATCH, "found_ <= kRows &&", "found_ <= 2 * kRows &&", sanitized=True)


@pytest.mark.parametrize("source", sorted(KERNEL_DIR.glob("*.asc")), ids=lambda path: path.name)
@pytest.mark.parametrize("cpu_debug", [False, True])
def test_canns_compiler_reads_the_device_launch_in_every_run_mode(source, cpu_debug, tmp_path):
    """The vendor's samples keep <<<>>> under ASCENDC_CPU_DEBUG, and include one more header."""
    for header in ("kernel_operator.h", "cpu_debug_launch.h"):
        (tmp_path / header).write_text(f"read {header}")
    mode = ["-DASCENDC_CPU_DEBUG"] * cpu_debug
    text = run_compiler("-E", "-x", "c++", *mode, f"-I{tmp_path}", source)
    launched = re.findall(r"(\w+)_kernel<<<call.cores, 0, stream>>>", text)
    assert launched == [name for name, each in declared_kernels().items() if each.source == source]
    assert launched and "host_model" not in text
    assert ("read cpu_debug_launch.h" in text.partition("read kernel_operator.h")[2]) == cpu_debug
