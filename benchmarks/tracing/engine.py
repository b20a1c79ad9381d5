"""Run cases of one plugin: `python -m benchmarks.tracing.engine PLUGIN FOLDER CASE...`.

`launches.py` starts this on the dry NPU. Each case leaves its traces in FOLDER/CASE.
"""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.tracing.cases import BESIDE_WIDE_DCP, CASES, CONTEXT, SAMPLINGS, Case
from benchmarks.tracing.children import in_a_child

_TOKEN = 5
_DECODE_STEPS = 5


def run_case(plugin: ModuleType, case: Case, folder: Path) -> None:
    from vllm import LLM, SamplingParams

    os.environ["DRY_NPU_TRACE"] = str(folder / "trace")
    if not case.kernels:
        os.environ["DRY_NPU_NO_KERNELS"] = "1"
    case.write_model(folder)
    arguments = case.engine_arguments() | plugin.ARGUMENTS
    engine = LLM(str(folder), worker_cls=f"{plugin.__name__}.Worker", **arguments).llm_engine
    try:
        _answer_with_one_token(engine.engine_core.engine_core.scheduler)
        for name, how in SAMPLINGS.items():
            sampling = SamplingParams(max_tokens=64, ignore_eos=True, detokenize=False, **how)
            prompt = {"prompt_token_ids": [_TOKEN] * CONTEXT}
            requests = [
                engine.add_request(f"{name}-{index}", prompt, sampling)
                for index in range(case.requests)
            ]
            while len(engine.step()) < case.requests:
                pass
            for _ in range(_DECODE_STEPS):
                engine.step()
            engine.abort_request(requests, internal=True)
            while engine.engine_core.engine_core.batch_queue:
                engine.step()
    finally:
        engine.engine_core.shutdown()


def _answer_with_one_token(scheduler: Any) -> None:
    """No kernel has computed a token, or how many drafts were accepted."""
    update = scheduler.update_from_output
    seen: dict[str, int] = {}

    def update_with_tokens(scheduled: Any, output: Any) -> Any:
        seen.update({new.req_id: new.num_computed_tokens for new in scheduled.scheduled_new_reqs})
        for request, count in scheduled.num_scheduled_tokens.items():
            seen[request] += count
        output.sampled_token_ids = [[_TOKEN] * (seen[each] >= CONTEXT) for each in output.req_ids]
        return update(scheduled, output)

    scheduler.update_from_output = update_with_tokens


def main() -> None:
    name, folder, *cases = sys.argv[1:]
    # Imported once here, and then shared by every engine and rank.
    plugin = importlib.import_module(f"benchmarks.tracing.{name}")
    for module in ("vllm.entrypoints.llm", "vllm.model_executor.models.deepseek_mtp"):
        importlib.import_module(module)
    for case in cases:
        in_a_child(run_case, plugin, CASES[case], Path(folder, case))
        if (name, case) == ("ours", BESIDE_WIDE_DCP):
            picks = importlib.import_module("benchmarks.tracing.picks")
            in_a_child(picks.trace, Path(folder, case, "picks"))


if __name__ == "__main__":
    main()
