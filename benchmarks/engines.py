"""Real engines against each other: context limit, graphs, formats, DSA-CP and memory."""

import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any

sys.path[0] = str(Path(__file__).resolve().parents[1])
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import tests.conftest  # noqa: F401  (sets the environment before vLLM is imported)

# isort: split
import torch
from vllm import SamplingParams

from benchmarks import measure
from benchmarks.measure import Figure
from tests.checkpoints import write_checkpoint
from tests.e2e.engines import INT8_CACHES, assert_matches_transformers, engine, layout
from tests.e2e.quantised import assert_matches_dequantised
from vllm_ascend_sfa.tools.comparison.recording import make_prompts
from vllm_ascend_sfa.tools.tiny_model.model import TinyModel

SHORT_CONTEXT, DECODE_CONTEXT, DECODE_STEPS = 256, 3968, 100
ROUNDS = 5


def start(model: Path, **options: Any) -> AbstractContextManager[Any]:
    defaults = {
        "max_model_len": 4096,
        "max_num_batched_tokens": 2048,
        "num_gpu_blocks_override": None,
        "kv_cache_memory_bytes": 256 << 20,
        "worker_extension_cls": "benchmarks.probes.BenchmarkProbes",
    }
    return engine(model, **defaults | options)


def answer(llm: Any, length: int, new_tokens: int) -> list[int]:
    request = {"prompt_token_ids": make_prompts([length])[0]}
    sampling = SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False
    )
    return list(llm.generate([request], sampling, use_tqdm=False)[0].outputs[0].token_ids)


def require_equal(answers: list[list[int]]) -> None:
    if any(each != answers[0] for each in answers):
        sys.exit("The engines' answers differ, so nothing is reported.")


def decode_steps(scratch: Path) -> list[Figure]:
    model = TinyModel().write(scratch)
    settings = {
        "graph": {},
        "long limit": {"max_model_len": 1 << 17, "kv_cache_memory_bytes": 1200 << 20},
        "eager": {"enforce_eager": True},
    }
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(start(model, **each)) for name, each in settings.items()
        }
        require_equal([answer(llm, DECODE_CONTEXT, DECODE_STEPS) for llm in engines.values()])
        # The prompt now comes from the prefix cache, and what is left of its cost is subtracted.
        cases = [(name, DECODE_CONTEXT) for name in settings]
        cases += [(name, SHORT_CONTEXT) for name in ("graph", "eager")]
        jobs = {
            (name, context, steps): partial(answer, engines[name], context + 1, 1 + steps)
            for name, context in cases
            for steps in (0, DECODE_STEPS)
        }
        seconds = measure.median_seconds(jobs, ROUNDS)
    step = {c: (seconds[*c, DECODE_STEPS] - seconds[*c, 0]) / DECODE_STEPS * 1e3 for c in cases}
    long_limit, usual = step["long limit", DECODE_CONTEXT], step["graph", DECODE_CONTEXT]
    return [
        Figure(
            "Time of a decode step at 4K with `max_model_len` 128K",
            "`max_model_len` 4K",
            long_limit / usual,
            at_most=1.1,
            detail=f"{long_limit:.1f} against {usual:.1f} ms",
        ),
        *(
            Figure(
                f"Speed of a one-request decode step after {context:,} tokens, replayed",
                "eager",
                step["eager", context] / step["graph", context],
                at_least=1.5,
                detail=f"{step['graph', context]:.1f} against {step['eager', context]:.1f} ms",
            )
            for context in (SHORT_CONTEXT, DECODE_CONTEXT)
        ),
    ]


def formats(scratch: Path) -> list[Figure]:
    model = TinyModel().write(scratch / "float")
    w8a8 = write_checkpoint(model, scratch, "v32-w8a8")
    settings = {
        "fp32": (model, {}),
        "bf16": (model, {"dtype": "bfloat16"}),
        "both int8 caches": (model, INT8_CACHES),
        "W8A8 weights": (w8a8.directory, {}),
    }
    with ExitStack() as stack:
        jobs = {}
        for name, (directory, options) in settings.items():
            llm = stack.enter_context(start(directory, enable_prefix_caching=False, **options))
            if directory == model:
                assert_matches_transformers(llm)
            else:
                assert_matches_dequantised(llm, w8a8)
            jobs[name] = partial(answer, llm, 2048, 64)
        seconds = measure.median_seconds(jobs, ROUNDS)
    plain = seconds.pop("fp32")
    return [
        Figure(
            f"Time of a request (2,048 in, 64 out) with {name}",
            "fp32",
            time / plain,
            at_most=1.5,
            detail=f"{time:.2f} against {plain:.2f} s",
        )
        for name, time in seconds.items()
    ]


def query_split(scratch: Path) -> list[Figure]:
    model, busiest, answers = TinyModel(num_layers=1).write(scratch), {}, []
    for split in (False, True):
        options = layout(tp=4) | {"additional_config": {"enable_dsa_cp": split}}
        with start(model, max_model_len=8200, enforce_eager=True, **options) as llm:
            llm.collective_rpc("time_indexers")
            answers.append(answer(llm, 8192, 4))
            busiest[split] = max(llm.collective_rpc("indexer_seconds"))
    require_equal(answers)
    return [
        Figure(
            "Indexer's time on the busiest rank with `enable_dsa_cp`, 8K prefill, TP 4",
            "without",
            busiest[True] / busiest[False],
            at_most=0.3,
            detail=f"{busiest[True]:.1f} against {busiest[False]:.1f} s",
        )
    ]


def peak_memory(scratch: Path) -> list[Figure]:
    # One indexer serves both layers, which halves the wait.
    model = TinyModel("glm_moe_dsa", num_layers=2, index_topk_freq=2, index_skip_topk_offset=1)
    peaks = []
    with start(model.write(scratch), max_model_len=32800, enable_prefix_caching=False) as llm:
        assert_matches_transformers(llm)
        for length in (3277, 32768):
            llm.collective_rpc("watch_peak_memory", args=("execute_model",))
            answer(llm, length, 1)
            peaks.append(max(llm.collective_rpc("peak_memory")) / 2**20)
    short, long = peaks
    what, detail = (
        "Peak memory above weights and caches, 32K prefill",
        f"{long:.0f} against {short:.0f} MiB",
    )
    return [Figure(what, "3.2K prefill", long / short, at_most=1.5, detail=detail)]


PARTS: dict[str, Callable[[Path], list[Figure]]] = {
    part.__name__: part for part in (decode_steps, formats, query_split, peak_memory)
}


def main() -> None:
    arguments = measure.parser(__doc__)
    arguments.add_argument("--only", choices=PARTS, action="append")
    options = arguments.parse_args()
    # Engines are forked from this process, and OpenMP hangs in a child if it had threads before.
    torch.set_num_threads(1)
    figures = []
    for name in options.only or PARTS:
        with tempfile.TemporaryDirectory(prefix="sfa-bench-") as scratch:
            figures += PARTS[name](Path(scratch))
    measure.report(figures, options.json)


if __name__ == "__main__":
    main()
