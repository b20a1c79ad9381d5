"""The child of `vllm-ascend-sfa check`: `python -m <this module> MODEL RESULT [engine flags]`.

RESULT receives a pickled `EngineRun`, or the reason for a refusal as a string. After any other
failure it does not exist, and the reason is in the output.
"""

import pickle
import sys
from pathlib import Path

from pydantic import ValidationError

from vllm_ascend_sfa.accuracy.engine_run import run_with_flags


def describe_refusal(error: Exception) -> str:
    """One line. vLLM's configs are pydantic models, which wrap a refusal in a long report."""
    text = str(error)
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        message = first["msg"].removeprefix("Value error, ")
        text = ": ".join([*map(str, first["loc"]), message])
    return " ".join(text.split())


def main(model: str, result: str, *flags: str) -> None:
    try:
        run = run_with_flags(Path(model), flags)
    except (ValueError, NotImplementedError) as error:
        Path(result).write_bytes(pickle.dumps(describe_refusal(error) or repr(error)))
        raise
    Path(result).write_bytes(pickle.dumps(run))


if __name__ == "__main__":
    main(*sys.argv[1:])
