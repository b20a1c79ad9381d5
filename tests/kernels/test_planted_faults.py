"""Each test edits a copy of the kernel source, and the host model has to notice."""

import re
import shutil
from pathlib import Path

import pytest
import torch

from tests.kernels import build
from tests.kernels.build import ARCH_950, ARCH_A2_A3, KERNEL_DIR, CompileError, run_compiler
from tests.kernels.cases import differing_bytes, make_arguments, mixed_slots, portable_result
from tests.kernels.program import ProgramCrash, run_program
from tests.kernels.protocol import INDEXER, KERNELS, MAIN, RuleViolation

INDEXER_FILE, MAIN_FILE = build.KERNEL_FILES
BATCH, HELPERS = "row_batch.h", "vector_helpers.h"
QUANTIZER, SCANNER = "tile_quantizer.h", "slot_scanner.h"


def wrong_bytes(tmp_path: Path, file: str, text: str, arch=ARCH_A2_A3, sanitized=False) -> int:
    """Run a kernel with `file` replaced by `text`: the main one if that is its file."""
    sources = shutil.copytree(KERNEL_DIR, tmp_path / "kernels")
    (sources / file).write_text(text)
    kernel, other = (MAIN, INDEXER) if file == MAIN_FILE else (INDEXER, MAIN)
    flags = build.SANITIZED if sanitized else build.OPTIMIZED
    # Removing a line may leave a variable unused, which is not the fault under test.
    quick_flags = [*flags, "-O0", "-Wno-unused", "-Wno-unused-parameter"]
    objects = [
        build.compile_kernel(sources / f"{kernel}.asc", quick_flags, arch),
        build.compile_kernel(KERNEL_DIR / f"{other}.asc", flags, arch),
    ]
    program = build.link_program(objects, flags)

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
    actual = run_program(program, kernel, arguments, cores=2)
    return differing_bytes(actual, portable_result(kernel, arguments))


def edited(file: str, old: str, new: str) -> str:
    text = (KERNEL_DIR / file).read_text()
    assert old in text, f"{file} no longer holds the code that this fault replaces"
    return text.replace(old, new, 1)


def synchronization_lines() -> list[tuple[str, int]]:
    # SliceCopier's S_V flag is left out: the scanner's flags happen to order those pipes as well.
    call = re.compile(r"\s*(PipeBarrier|synchronize|SetFlag|WaitFlag)<(?!HardEvent::S_V)")
    return [
        (path.name, number)
        for path in sorted(KERNEL_DIR.iterdir())
        for number, line in enumerate(path.read_text().splitlines(), start=1)
        if call.match(line)
    ]


@pytest.mark.parametrize("file", build.KERNEL_FILES)
def test_without_a_fault_the_same_run_passes(tmp_path, file):
    assert wrong_bytes(tmp_path, file, (KERNEL_DIR / file).read_text()) == 0


@pytest.mark.parametrize(("file", "number"), synchronization_lines())
def test_removing_any_one_barrier_or_flag_is_caught(tmp_path, file, number):
    lines = (KERNEL_DIR / file).read_text().splitlines(keepends=True)
    del lines[number - 1]
    with pytest.raises(RuleViolation, match=r"race in UB|is never set"):
        wrong_bytes(tmp_path, file, "".join(lines))


# name: (file, old, new, what the model reports)
BROKEN_RULES = {
    "flag set twice": (
        HELPERS, "SetFlag<event>(id);", "SetFlag<event>(id); SetFlag<event>(id);", "set twice",
    ),
    "flag left for the next kernel": (
        MAIN_FILE, "writer.run();", "writer.run(); AscendC::SetFlag<AscendC::HardEvent::V_S>(0);",
        "left set",
    ),
    "event id 8": (HELPERS, "SetFlag<event>(id)", "SetFlag<event>(8)", "outside 0-7"),
    "no EnQue": (MAIN_FILE, "inputs_.EnQue(input);", "", "queue is empty"),
    "use before DeQue": (
        MAIN_FILE, "inputs_.EnQue(input);", "inputs_.EnQue(input); quantizer_.quantize(input, 1);",
        "between EnQue and DeQue",
    ),
    "use after FreeTensor": (
        INDEXER_FILE, "quantizer_.quantize(", "inputs_.FreeTensor(input); quantizer_.quantize(",
        "after FreeTensor",
    ),
    "no FreeTensor": (MAIN_FILE, "outputs_.FreeTensor(output);", "", "no free buffer"),
    "queue deeper than declared": (MAIN_FILE, "load();", "load(); load();", "queue is full"),
    "compute without passing through the queue": (
        MAIN_FILE, "inputs_.EnQue(input);", "quantizer_.quantize(input, 1); inputs_.EnQue(input);",
        "pipe V does not wait for a write on pipe MTE2",
    ),
    "more queue buffers than event ids": (
        INDEXER_FILE, "outputs_, kQueueBuffers, kRows * (kTileWidth + kBlockBytes)",
        "outputs_, 9, 32", "at most 8 queue buffers",
    ),
    "UB overflow": (MAIN_FILE, "inputs_, kQueueBuffers", "inputs_, 4", "do not fit in UB"),
    "buffer too small": (
        MAIN_FILE, "kRows * kPaddedRowBytes)", "kRows * kMainRowBytes)", "past its UB buffer",
    ),
    "unaligned copy source": (
        INDEXER_FILE, "first_row * kBlockBytes", "first_row * 2", "not 32-byte aligned",
    ),
    "copy into VECCALC": (SCANNER, "VECIN> window", "VECCALC> window", "VECIN and VECOUT"),
    "too many repeats": (QUANTIZER, "repeats, 1, 1,", "256, 1, 1,", "256 repeats"),
    "no repeats": (QUANTIZER, "lane_blocks, Brcb", "0, Brcb", "0 repeats"),
    "mask wider than a repeat": (
        QUANTIZER, "divisors, kWordsPerRepeat", "divisors, kTileWidth", "mask 128",
    ),
    "comparison of a partial repeat": (
        SCANNER, " padded_words);", " window_words_);", "whole number of repeats",
    ),
    "float to float without rounding": (
        QUANTIZER, "(values, values, RoundMode::CAST_RINT", "(values, values, RoundMode::CAST_NONE",
        "rounding mode",
    ),
    "indices among the maxima": (
        QUANTIZER, ", ReduceOrder::ORDER_ONLY_VALUE", "", "interleaves indices",
    ),
    "NaN in a float maximum": (
        QUANTIZER, "magnitudes, kInfinityBits", "magnitudes, 0x7FFFFFFF", "NaN is undocumented",
    ),
    "partial overlap": (
        QUANTIZER, "magnitudes[kWordsPerRepeat]", "magnitudes[kWordsPerBlock]", "overlap",
    ),
    "uninitialised lanes": (QUANTIZER, "Duplicate(scales(), 0.0f, lanes);", "", "undefined bytes"),
    "two cores in a block of scales": (
        INDEXER_FILE, "kGroupShift = 5", "kGroupShift = 3", "same 32-byte block",
    ),
    "two cores in a block of rows": (
        MAIN_FILE, "kGroupShift = 4", "kGroupShift = 0", "same 32-byte block",
    ),
    "too many blocks in a copy": (
        MAIN_FILE, "static_cast<uint16_t>(length)", "4096", "blockCount is outside",
    ),
    "copy of half an element": (INDEXER_FILE, "(1, scale_bytes,", "(1, 1,", "splits an element"),
    "too many buffers": (
        HELPERS, "pipe.InitBuffer(", "for (int i = 0; i < 64; ++i) pipe.InitBuffer(", "64 buffers",
    ),
    "destination stride 0": (QUANTIZER, "Params(1, 8)", "Params(0, 8)", "block stride is 0"),
    "integer overflow": (SCANNER, "kGroupBits = 15", "kGroupBits = 27", "overflows"),
    "slot past the cache": (SCANNER, "slot < num_slots_", "slot <= num_slots_", "out of bounds"),
}  # fmt: skip

ILLEGAL_TYPES = {
    "float to int8": (
        INDEXER_FILE, "Cast(output, quantizer_.rounded()", "Cast(output, quantizer_.scales()",
        "deleted function",
    ),
    "bf16 to half": (
        QUANTIZER, "values_.Get<float>(), input.ReinterpretCast<bf",
        "values_.Get<half>(), input.ReinterpretCast<bf", "deleted function",
    ),
    "Abs in bf16": (
        QUANTIZER, "Abs(work_.Get<float>(), values_.Get<float>()",
        "Abs(work_.Get<bfloat16_t>(), values_.Get<bfloat16_t>()", "unsupported element type",
    ),
    "Or in 32 bits": (
        SCANNER, "as_bits(owner), as_bits(owner), as_bits(sign)", "owner, owner, sign",
        "unsupported element type",
    ),
    "repeat count narrowed silently": (
        MAIN_FILE, "kRopeWidth, repeats", "kRopeWidth, rows", "conversion",
    ),
    "scalar write to global memory": (
        INDEXER_FILE, "outputs_.FreeTensor(", "scale_cache_.SetValue(0, 0); outputs_.FreeTensor(",
        "SetValue",
    ),
}  # fmt: skip

WRONG_RESULTS = {
    "rounding through half": (QUANTIZER, "Cast(values, values, RoundMode::CAST_RINT, count);", ""),
    "scale not saturated": (INDEXER_FILE, "kHalfMax = 65504.0f", "kHalfMax = 1e38f"),
    "upper word of a slot ignored": (SCANNER, "window_.GetValue(word + 1) == 0", "true"),
}  # fmt: skip


@pytest.mark.parametrize("name", BROKEN_RULES)
def test_a_broken_rule_is_reported(tmp_path, name):
    file, old, new, message = BROKEN_RULES[name]
    with pytest.raises(RuleViolation, match=message):
        wrong_bytes(tmp_path, file, edited(file, old, new))


@pytest.mark.parametrize("name", ILLEGAL_TYPES)
def test_an_illegal_type_does_not_compile(tmp_path, name):
    file, old, new, message = ILLEGAL_TYPES[name]
    with pytest.raises(CompileError, match=f"error: .*{message}"):
        wrong_bytes(tmp_path, file, edited(file, old, new))


@pytest.mark.parametrize("name", WRONG_RESULTS)
def test_a_legal_but_wrong_kernel_differs_from_the_portable_operator(tmp_path, name):
    file, old, new = WRONG_RESULTS[name]
    assert wrong_bytes(tmp_path, file, edited(file, old, new)) > 0


def test_the_950s_default_division_is_caught(tmp_path):
    text = edited(QUANTIZER, "DivAlgo::PRECISION_0ULP_FTZ_FALSE", "DivAlgo::INTRINSIC")
    assert wrong_bytes(tmp_path, QUANTIZER, text, arch=ARCH_950) > 0


def test_the_sanitisers_watch_the_kernels_own_code(tmp_path):
    text = edited(BATCH, "found_ <= kRows &&", "found_ <= 2 * kRows &&")
    with pytest.raises(ProgramCrash, match=r"out of bounds|AddressSanitizer"):
        wrong_bytes(tmp_path, BATCH, text, sanitized=True)


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_device_launch_passes_what_the_modelled_launch_passes(kernel):
    """No C++ compiler reads the one line with <<<>>>, so it is held against its twin."""
    text = (KERNEL_DIR / f"{kernel}.asc").read_text()
    ((name, arguments),) = re.findall(r"HOST_MODEL_LAUNCH\((\w+), cores, (.*)\);", text)
    assert f"#else\n  {name}<<<cores, 0, stream>>>({arguments});\n#endif" in text


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("cpu_debug", [False, True])
def test_canns_compiler_reads_the_device_launch_in_every_run_mode(kernel, cpu_debug, tmp_path):
    """The vendor's samples keep <<<>>> under ASCENDC_CPU_DEBUG, and include one more header."""
    for header in ("kernel_operator.h", "cpu_debug_launch.h"):
        (tmp_path / header).write_text(f"read {header}")
    mode = ["-DASCENDC_CPU_DEBUG"] * cpu_debug
    text = run_compiler("-E", "-x", "c++", *mode, f"-I{tmp_path}", KERNEL_DIR / f"{kernel}.asc")
    assert f"{kernel}_kernel<<<" in text and "HOST_MODEL" not in text
    assert ("read cpu_debug_launch.h" in text.partition("read kernel_operator.h")[2]) == cpu_debug
