"""The CPU path's prefill and decode speed, as a ratio against another checkout's.

Each checkout serves the same small model in fp32, in a process of one thread. They take turns, and
the process's own CPU time is taken, so other work on the machine matters little.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
REQUESTS, CONTEXT, DECODE_STEPS, ROUNDS = 4, 1024, 32, 5
LEAST_RATIO = 0.8
_RESULT = "seconds "


def serve(model: str) -> None:
    """For each line of input, one round. This uses only vLLM, so it suits any checkout."""
    import random

    from vllm import LLM, SamplingParams

    engine = LLM(
        model,
        dtype="float32",
        max_model_len=2 * CONTEXT,
        max_num_seqs=REQUESTS,
        max_num_batched_tokens=REQUESTS * CONTEXT,
        kv_cache_memory_bytes=256 << 20,
        enable_prefix_caching=False,
        async_scheduling=False,
        compilation_config={"cudagraph_capture_sizes": [REQUESTS]},
    ).llm_engine
    sampling = SamplingParams(temperature=0, max_tokens=1 + DECODE_STEPS, ignore_eos=True)
    for _ in sys.stdin:
        for index in range(REQUESTS):
            prompt = random.Random(index).choices(range(16, 128), k=CONTEXT)
            engine.add_request(str(index), {"prompt_token_ids": prompt}, sampling)
        steps = []
        while engine.has_unfinished_requests():
            start = time.process_time()
            engine.step()
            steps.append(time.process_time() - start)
        print(f"{_RESULT}{steps[0]} {statistics.median(steps[1:])}", flush=True)


def start(checkout: Path, model: Path) -> subprocess.Popen[str]:
    from vllm_ascend_sfa.tools.processes import LOCAL_ENVIRONMENT

    if not (checkout / "vllm_ascend_sfa").is_dir():
        sys.exit(f"{checkout} is not a checkout of vllm-ascend-sfa.")
    environment = os.environ | LOCAL_ENVIRONMENT | {"PYTHONPATH": str(checkout.resolve())}
    environment |= {"VLLM_ASCEND_SFA_DEVICE": "cpu", "VLLM_LOGGING_LEVEL": "ERROR"}
    environment |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", __file__, "--serve", model]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True)


def one_round(side: subprocess.Popen[str]) -> list[float]:
    print(file=side.stdin, flush=True)
    for line in side.stdout:
        if line.startswith(_RESULT):
            return [float(word) for word in line.split()[1:]]
    sys.exit("An engine has failed, so nothing is reported.")


def main() -> None:
    sys.path[0] = str(ROOT)
    from benchmarks import measure
    from vllm_ascend_sfa.tools.tiny_model.model import TinyModel

    arguments = measure.parser(__doc__, can_be_quick=False)
    arguments.add_argument("checkout", type=Path, help="the other one's root")
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory(prefix="sfa-bench-") as scratch, ExitStack() as stack:
        model = TinyModel().write(scratch)
        sides = [stack.enter_context(start(each, model)) for each in (ROOT, options.checkout)]
        _, *rounds = ([one_round(side) for side in sides] for _ in range(1 + ROUNDS))
    figures = []
    for part, what in enumerate(("prefill", "decode step")):
        ours, theirs = (statistics.median(each[i][part] for each in rounds) for i in (0, 1))
        figures.append(
            measure.Figure(
                f"Speed of a {what} of {REQUESTS} requests at {CONTEXT:,} tokens",
                str(options.checkout),
                theirs / ours,
                at_least=LEAST_RATIO,
                detail=f"{ours * 1e3:,.1f} against {theirs * 1e3:,.1f} ms",
            )
        )
    measure.report(figures, options.json)
    sys.exit(0 if all(each.met for each in figures) else 1)


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1:2] == ["--serve"] else main()
