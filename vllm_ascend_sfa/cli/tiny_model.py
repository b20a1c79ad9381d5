"""`vllm-ascend-sfa tiny-model DIR`."""

import argparse
import sys
from pathlib import Path

from vllm_ascend_sfa.accuracy.tiny_model import ARCHITECTURES, TinyModel

SUMMARY = "write a small checkpoint with random weights and a tokenizer, for `vllm serve`"


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="vllm-ascend-sfa tiny-model", description=SUMMARY)
    parser.add_argument(
        "directory", metavar="DIR", type=Path, help="new, empty, or an earlier tiny model"
    )
    parser.add_argument(
        "--architecture",
        choices=ARCHITECTURES,
        default=ARCHITECTURES[0],
        help="default: %(default)s",
    )
    options = parser.parse_args(arguments)
    try:
        TinyModel(options.architecture).write(options.directory)
    except OSError as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 2
    print(f"Wrote a tiny {options.architecture} model to {options.directory}")
    return 0
