"""Whole requests on one rank against transformers' `generate` on the CPU in fp32."""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.small_engines import DTYPE, engine, require_accuracy

# isort: split
import torch

from benchmarks import measure
from vllm_ascend_sfa.tools.comparison.recording import make_prompts, run_engine
from vllm_ascend_sfa.tools.reference.logprobs import load_model
from vllm_ascend_sfa.tools.tiny_model.model import TinyModel

# Requests, and the tokens in and out of each.
LOAD, QUICK_LOAD = (4, 2048, 64), (2, 256, 4)

Tokens = list[list[int]]


def transformers_answers(model: Path, prompts: Tokens, outputs: int) -> Callable[..., Tokens]:
    network = load_model(model)
    network.generation_config.eos_token_id = None

    def answer(**options: int) -> Tokens:
        # A request at a time: a batch is no faster, and its indexer would need many gigabytes.
        sequences = (
            network.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                do_sample=False,
                max_new_tokens=outputs,
                **options,
            )
            for prompt in torch.tensor(prompts).split(1)
        )
        return [sequence[0, -outputs:].tolist() for sequence in sequences]

    return answer


def timed(job: Callable[[], Tokens]) -> tuple[Tokens, float]:
    start = time.perf_counter()
    return job(), time.perf_counter() - start


def main() -> None:
    options = measure.parser(__doc__).parse_args()
    requests, inputs, outputs = QUICK_LOAD if options.quick else LOAD
    prompts, threads = make_prompts([inputs] * requests), torch.get_num_threads()
    # The engine is forked from this process, and OpenMP hangs in a child if it had threads before.
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="sfa-bench-") as scratch:
        model = TinyModel().write(scratch)
        with engine(model, enable_prefix_caching=False) as llm:
            torch.set_num_threads(threads)
            baseline = transformers_answers(model, prompts, outputs)

            def serve() -> Tokens:
                return [each.answer for each in run_engine(llm, prompts, outputs, False)]

            recordings = run_engine(llm, prompts, outputs, prompt_logprobs=False)
            # Our runs stand on both sides of each of theirs, so that drift slows both alike.
            ours = [timed(serve)]
            expected, plain = timed(baseline)
            ours.append(timed(serve))
            _, chunked = timed(lambda: baseline(prefill_chunk_size=128))
            ours.append(timed(serve))

            # Two greedy answers part for good at a near-tie. Such a one must match in its logprobs.
            parted = [r for r, want in zip(recordings, expected, strict=True) if r.answer != want]
            if parted:
                require_accuracy(llm, parted)
            if any(answers != [r.answer for r in recordings] for answers, _ in ours):
                sys.exit("The engine's answers differ between runs, so nothing is reported.")

    seconds = sorted(each for _, each in ours)[1]
    what = f"Speed of {requests} whole requests ({inputs:,} in, {outputs} out), {DTYPE}"
    rivals = [
        (what, "transformers' `generate`", plain),
        ("The same", "with `prefill_chunk_size=128`", chunked),
    ]
    figures = [
        measure.Figure(*names, time / seconds, detail=f"{seconds:.1f} against {time:.1f} s")
        for *names, time in rivals
    ]
    measure.report(figures, options.json)


if __name__ == "__main__":
    main()
