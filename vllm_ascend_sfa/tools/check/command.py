"""`vllm-ascend-sfa check [vLLM engine flags]`."""

import argparse
import math
import sys
from pathlib import Path

from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.models import families
from vllm_ascend_sfa.tools.check.record_check import (
    ROUNDED_TOLERANCE,
    compare_checkpoint,
    record_checkpoint,
)
from vllm_ascend_sfa.tools.check.tiny_check import check_tiny_models
from vllm_ascend_sfa.tools.comparison.measures import FP32_TOLERANCE
from vllm_ascend_sfa.tools.comparison.report import Outcome, format_table
from vllm_ascend_sfa.tools.engine_process import EngineError
from vllm_ascend_sfa.tools.processes import exit_on_termination
from vllm_ascend_sfa.tools.tiny_model.model import TinyModel

SUMMARY = "check that vLLM computes the right answers with the given engine flags"


def main(arguments: list[str]) -> int:
    parser = _parser()
    options, engine_flags = parser.parse_known_args(arguments)
    try:
        _refuse_misuse(options)
        with exit_on_termination():
            rows, passed = _check(options, engine_flags)
    except (ConfigurationError, EngineError, OSError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 2
    print(format_table([*rows, ("result", "PASSED" if passed else "FAILED")]))
    return 0 if passed else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-ascend-sfa check",
        usage="%(prog)s [options] [vLLM engine flags]",
        description="Compare a small random model with transformers, and score a small model that"
        " looks up links in a long list. With --model, compare two runs of your own checkpoint.",
        epilog="Engine flags are those of `vllm serve`, such as -tp 4 -dcp 4 --kv-cache-dtype int8."
        " Exit status: 0 passed, 1 mismatch, 2 the engine did not run.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--architecture", choices=list(families()), help=f"default: {TinyModel.architecture}")
    add("--verbose", action="store_true", help="show the engine's log")
    add = parser.add_argument_group("your own checkpoint").add_argument
    add("--model", metavar="DIR", type=Path, help="needs --record or --against")
    add("--record", metavar="FILE", type=Path, help="write this engine's logprobs")
    add("--against", metavar="FILE", type=Path, help="compare them with a record")
    add(
        "--tolerance",
        metavar="X",
        type=float,
        help="for the median logprob difference from the record; default: "
        f"{FP32_TOLERANCE} if both engines compute in fp32, else {ROUNDED_TOLERANCE}",
    )
    return parser


def _refuse_misuse(options: argparse.Namespace) -> None:
    if options.tolerance is not None:
        if not options.against:
            raise ConfigurationError("--tolerance", "only --against reads it", "Leave it out")
        if not 0 <= options.tolerance < math.inf:
            raise ConfigurationError(
                "--tolerance", f"{options.tolerance} is no bound", "Give a number such as 0.1"
            )
    if not options.model:
        if options.record or options.against:
            name = "--record" if options.record else "--against"
            raise ConfigurationError(name, "it is for your own checkpoint", "Add --model DIR")
    elif bool(options.record) == bool(options.against):
        raise ConfigurationError(
            "--model", "a run is either recorded or compared", "Give one of --record and --against"
        )
    elif options.architecture:
        raise ConfigurationError("--architecture", "--model has its own", "Leave it out")
    elif not (options.model / "config.json").is_file():
        raise ConfigurationError(
            "--model", f"{options.model} holds no config.json", "Give a checkpoint's directory"
        )


def _check(options: argparse.Namespace, flags: list[str]) -> Outcome:
    if options.record:
        return record_checkpoint(options.model, options.record, flags, options.verbose)
    if options.against:
        return compare_checkpoint(
            options.model, options.against, flags, options.verbose, options.tolerance
        )
    return check_tiny_models(options.architecture or TinyModel.architecture, flags, options.verbose)
