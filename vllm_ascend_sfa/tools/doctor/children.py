"""Calls functions in processes of their own, which may hang, crash or see another device.

Jobs and results pass as pickles through a directory that only this user can write.
"""

import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from subprocess import Popen
from typing import TypeVar

from vllm_ascend_sfa.discovery import DEVICE_VARIABLE, PLUGIN_NAME
from vllm_ascend_sfa.tools.engine_process import describe_refusal, root_cause
from vllm_ascend_sfa.tools.processes import process_group

_Result = TypeVar("_Result")
_HOST_SECONDS = 600
_MAIN = f"from {__name__} import _main; _main()"


class ChildError(Exception):
    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


def run_on_host(job: Callable[[], _Result]) -> _Result:
    """vLLM puts some buffers on its platform's device, which is fixed for a process."""
    on_cpu = {DEVICE_VARIABLE: "cpu", "VLLM_PLUGINS": PLUGIN_NAME}
    return run_together([job], _HOST_SECONDS, on_cpu)[0]


def run_together(
    jobs: Sequence[Callable[[], _Result]],
    seconds: float,
    environment: Mapping[str, str] | None = None,
) -> list[_Result]:
    """The first job to fail ends the others, which may be waiting for it."""
    with ExitStack() as stack:
        folders, running = [], {}
        for index, job in enumerate(jobs):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sfa-")))
            (folder / "job").write_bytes(pickle.dumps(job))
            command = [sys.executable, "-P", "-c", _MAIN, str(folder)]
            folders.append(folder)
            running[index] = stack.enter_context(
                process_group(command, folder / "log", environment)
            )
        deadline = time.monotonic() + seconds
        while running:
            for index, child in list(running.items()):
                if problem := _problem(child, folders[index]):
                    raise ChildError(index, problem)
                if (folders[index] / "result").exists():
                    del running[index]
            if running and time.monotonic() > deadline:
                raise ChildError(min(running), f"no answer within {seconds:g} s")
            time.sleep(0.05)
        return [pickle.loads((folder / "result").read_bytes()) for folder in folders]


def _problem(child: Popen[bytes], folder: Path) -> str | None:
    has_ended = child.poll() is not None
    if (folder / "error").exists():
        return (folder / "error").read_text()
    if has_ended and not (folder / "result").exists():
        log = (folder / "log").read_text(errors="replace")
        return root_cause(log) or f"its process ended with status {child.returncode}"
    return None


def _main() -> None:
    """The answer is a file and not the exit, at which a vendor's library may wait for others."""
    folder = Path(sys.argv[1])
    try:
        name, answer = "result", pickle.dumps(pickle.loads((folder / "job").read_bytes())())
    except Exception as error:
        name, answer = "error", (describe_refusal(error) or repr(error)).encode()
    (folder / "answer").write_bytes(answer)
    (folder / "answer").rename(folder / name)
