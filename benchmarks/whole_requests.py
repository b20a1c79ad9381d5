"""Whole requests on one CPU rank against transformers' `generate`: same checkpoint, same cores."""

import argparse
import os
import platform
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from vllm_ascend_sfa.accuracy.compare import compare
from vllm_ascend_sfa.accuracy.processes import LOCAL_ENVIRONMENT
from vllm_ascend_sfa.accuracy.recording import Recording, make_prompts, run_engine
from vllm_ascend_sfa.accuracy.reference import load_model
from vllm_ascend_sfa.accuracy.tiny_model import TinyModel

Tokens = list[list[int]]


@dataclass(frozen=True)
class Contender:
    """`answer` serves the whole batch. `expected` is what it gave when its output was checked."""

    answer: Callable[[], Tokens]
    expected: Tokens

    def time(self) -> float:
        start = time.perf_counter()
        answers = self.answer()
        seconds = time.perf_counter() - start
        if answers != self.expected:
            sys.exit("A timed run gave other tokens than the run that was checked.")
        return seconds


def main() -> None:
    options = parse_arguments()
    for name, value in {**LOCAL_ENVIRONMENT, "VLLM_LOGGING_LEVEL": "WARNING"}.items():
        os.environ.setdefault(name, value)
    os.environ["VLLM_ASCEND_SFA_DEVICE"] = "cpu"
    # This process uses torch's thread pool before the engine starts, and OpenMP hangs after a fork.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"

    prompts = make_prompts([options.input_tokens] * options.requests)
    with tempfile.TemporaryDirectory(prefix="sfa-bench-") as scratch:
        model = TinyModel().write(scratch)
        # Building a contender runs it once, which is also its warm-up.
        engine, recordings = start_engine(model, prompts, options.output_tokens)
        baseline = start_transformers(model, prompts, options)
        require_equal_answers(model, recordings, baseline.expected)
        # Taking turns spreads any drift of the machine over both.
        rounds = [(engine.time(), baseline.time()) for _ in range(options.repeats)]

    ours, theirs = zip(*rounds, strict=True)
    workload = f"{options.requests} x ({options.input_tokens:,} in, {options.output_tokens} out)"
    ratio = statistics.median(theirs) / statistics.median(ours)
    print(f"Median of {options.repeats} runs, with the range:\n")
    print("| Whole requests, fp32 | vllm-ascend-sfa | transformers | Speed-up | Machine |")
    print("|---|---|---|---|---|")
    print(f"| {workload} | {spread(ours)} | {spread(theirs)} | {ratio:.2f}x | {machine()} |")


def parse_arguments() -> argparse.Namespace:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be at least 1")
        return int(text)

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--requests", type=positive, default=4, help="sent together")
    parser.add_argument("--input-tokens", type=positive, default=2048, help="per request")
    parser.add_argument("--output-tokens", type=positive, default=64, help="per request")
    parser.add_argument("--repeats", type=positive, default=3, help="timed runs of each side")
    parser.add_argument(
        "--prefill-chunk",
        type=positive,
        default=128,
        help="transformers' prefill_chunk_size; unchunked, its indexer needs gigabytes",
    )
    parser.add_argument(
        "--baseline-batch",
        type=positive,
        default=1,
        help="requests per `generate` call; batching them gained nothing on a CPU",
    )
    return parser.parse_args()


def start_engine(
    model: Path, prompts: Tokens, new_tokens: int
) -> tuple[Contender, list[Recording]]:
    from vllm import LLM, SamplingParams

    llm = LLM(
        str(model),
        dtype="float32",
        max_model_len=len(prompts[0]) + new_tokens,
        max_num_seqs=len(prompts),
        enable_prefix_caching=False,
    )
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    sampling = SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False
    )

    def answer() -> Tokens:
        outputs = llm.generate(requests, sampling, use_tqdm=False)
        return [list(output.outputs[0].token_ids) for output in outputs]

    recordings = run_engine(llm, prompts, new_tokens)
    return Contender(answer, [recording.answer for recording in recordings]), recordings


def start_transformers(model: Path, prompts: Tokens, options: argparse.Namespace) -> Contender:
    network = load_model(model)
    network.generation_config.eos_token_id = None

    def answer() -> Tokens:
        answers = []
        for batch in torch.tensor(prompts).split(options.baseline_batch):
            sequences = network.generate(
                batch,
                attention_mask=torch.ones_like(batch),
                do_sample=False,
                max_new_tokens=options.output_tokens,
                prefill_chunk_size=options.prefill_chunk,
            )
            answers += sequences[:, batch.shape[1] :].tolist()
        return answers

    return Contender(answer, answer())


def require_equal_answers(model: Path, recordings: list[Recording], expected: Tokens) -> None:
    """Two greedy answers part for good at a near-tie. Such an answer must match in its logprobs."""
    parted = [each for each, want in zip(recordings, expected, strict=True) if each.answer != want]
    print(f"{len(recordings) - len(parted)} of {len(recordings)} answers equal transformers'.")
    if not parted:
        return
    report = compare(model, parted)
    print(f"The others, teacher-forced:\n{report}")
    if not report.passed or 2 * len(parted) > len(recordings):
        sys.exit("The outputs differ, so nothing was timed.")


def spread(seconds: tuple[float, ...]) -> str:
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def machine() -> str:
    name = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"CPU: {name[1] if name else platform.machine()}, {len(os.sched_getaffinity(0))} cores"


if __name__ == "__main__":
    main()
