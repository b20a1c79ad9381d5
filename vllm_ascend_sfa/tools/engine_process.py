"""Calls a function that starts engines in a process of its own.

That keeps vLLM's log out of the caller's output, and lets every rank be stopped. The job and its
result pass as pickles through a directory that only this user can write.
"""

import pickle
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from vllm_ascend_sfa.discovery import DEVICE_VARIABLE
from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.tools.processes import process_group

_Result = TypeVar("_Result")
_ERROR_LINE = re.compile(r"(?<![\w.])(?:\w+\.)*\w+(?:Error|Exception): .+")


class EngineError(Exception):
    """The engine refused its flags or stopped."""


def run_in_child(job: Callable[[], _Result], verbose: bool) -> _Result:
    with tempfile.TemporaryDirectory(prefix="sfa-") as scratch:
        result, log = Path(scratch, "result"), Path(scratch, "log")
        Path(scratch, "job").write_bytes(pickle.dumps(job))
        command = [sys.executable, "-P", "-m", __name__, scratch]
        # vLLM leaves sockets and other temporary files behind.
        with process_group(command, None if verbose else log, {"TMPDIR": scratch}) as child:
            stopped = f"the engine stopped with status {child.wait()}"
        if result.exists():
            refusal, outcome = pickle.loads(result.read_bytes())
            if refusal:
                raise EngineError(refusal)
            return outcome
        if verbose:
            raise EngineError(f"{stopped}; its log is above")
        raise EngineError(
            f"{root_cause(log.read_text(errors='replace')) or stopped} (see --verbose)"
        )


def root_cause(log: str) -> str | None:
    """The first exception in a log. Later ones only say that another process has died."""
    for line in log.splitlines():
        if "WARNING " not in line and (match := _ERROR_LINE.search(line)):
            return match.group().strip()
    return None


def describe_refusal(error: Exception) -> str:
    """One line. vLLM's configs are pydantic models, which wrap a refusal in a long report."""
    from pydantic import ValidationError

    text = str(error)
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        message = first["msg"].removeprefix("Value error, ")
        text = ": ".join([*map(str, first["loc"]), message])
    return " ".join(text.split())


def _require_this_plugin() -> None:
    from vllm.platforms import current_platform

    if not type(current_platform).__module__.startswith("vllm_ascend_sfa."):
        raise ConfigurationError(
            DEVICE_VARIABLE,
            f"vLLM chose {type(current_platform).__name__}, not this plugin",
            "Set it to npu or cpu, and list ascend_sfa in VLLM_PLUGINS if you use that",
        )


def _main(scratch: Path) -> None:
    result = scratch / "result"
    try:
        _require_this_plugin()
        outcome = pickle.loads((scratch / "job").read_bytes())()
    except (ValueError, NotImplementedError) as error:
        result.write_bytes(pickle.dumps((describe_refusal(error) or repr(error), None)))
        raise
    result.write_bytes(pickle.dumps((None, outcome)))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
