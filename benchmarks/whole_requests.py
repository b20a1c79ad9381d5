"""Whole requests on one rank against transformers' `generate` on the CPU, in fp32."""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import tests.conftest  # noqa: F401  (sets the environment before vLLM is imported)

# isort: split
import torch

from benchmarks import measure
from tests.e2e.engines import engine, judge
from vllm_ascend_sfa.tools.comparison.recording import make_prompts, run_engine
from vllm_ascend_sfa.tools.reference.logprobs import load_model
from vllm_ascend_sfa.tools.tiny_model.model import TinyModel

REQUESTS, INPUT_TOKENS, OUTPUT_TOKENS = 4, 2048, 64

Tokens = list[list[int]]


def transformers_answers(model: Path, prompts: Tokens) -> Callable[..., Tokens]:
    network = load_model(model)
    network.generation_config.eos_token_id = None

    def answer(**options: int) -> Tokens:
        # A request at a time: a batch is no faster, and its indexer would need many gigabytes.
        sequences = (
            network.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                do_sample=False,
                max_new_tokens=OUTPUT_TOKENS,
                **options,
            )
            for prompt in torch.tensor(prompts).split(1)
        )
        return [sequence[0, INPUT_TOKENS:].tolist() for sequence in sequences]

    return answer


def timed(job: Callable[[], Tokens]) -> tuple[Tokens, float]:
    start = time.perf_counter()
    return job(), time.perf_counter() - start


def main() -> None:
    options = measure.parser(__doc__).parse_args()
    prompts, threads = make_prompts([INPUT_TOKENS] * REQUESTS), torch.get_num_threads()
    settings = {
        "max_model_len": INPUT_TOKENS + OUTPUT_TOKENS,
        "max_num_batched_tokens": 2048,
        "num_gpu_blocks_override": None,
        "enable_prefix_caching": False,
    }
    # The engine is forked from this process, and OpenMP hangs in a child if it had threads before.
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="sfa-bench-") as scratch:
        model = TinyModel().write(scratch)
        with engine(model, **settings) as llm:
            torch.set_num_threads(threads)
            baseline = transformers_answers(model, prompts)

            def serve() -> Tokens:
                return [each.answer for each in run_engine(llm, prompts, OUTPUT_TOKENS, False)]

            recordings = run_engine(llm, prompts, OUTPUT_TOKENS, prompt_logprobs=False)
            # Our runs stand on both sides of each of theirs, so that drift slows both alike.
            ours = [timed(serve)]
            expected, plain = timed(baseline)
            ours.append(timed(serve))
            _, chunked = timed(lambda: baseline(prefill_chunk_size=128))
            ours.append(timed(serve))

            # Two greedy answers part for good at a near-tie. Such a one must match in its logprobs.
            parted = [r for r, want in zip(recordings, expected, strict=True) if r.answer != want]
            repeats = all(answers == [r.answer for r in recordings] for answers, _ in ours)
            if not repeats or len(parted) > 1 or (parted and not judge(llm, parted).passed):
                sys.exit("The outputs differ, so nothing is reported.")

    seconds = sorted(each for _, each in ours)[1]
    what = f"Speed of {REQUESTS} whole requests ({INPUT_TOKENS:,} in, {OUTPUT_TOKENS} out), fp32"
    rivals = [
        (what, "transformers' `generate`", plain, 12),
        ("The same", "with `prefill_chunk_size=128`", chunked, None),
    ]
    figures = [
        measure.Figure(*names, time / seconds, target, detail=f"{seconds:.1f} against {time:.1f} s")
        for *names, time, target in rivals
    ]
    measure.report(figures, options.json)


if __name__ == "__main__":
    main()
