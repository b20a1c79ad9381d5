"""Real engines against each other: context limit, graphs, formats, DSA-CP and memory."""

import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.small_engines import DTYPE, engine, require_accuracy

# isort: split
import torch
from vllm import SamplingParams

from benchmarks import measure
from benchmarks.measure import Figure
from vllm_ascend_sfa.tools.comparison.recording import make_prompts
from vllm_ascend_sfa.tools.tiny_model.model import TinyModel


class Sizes(NamedTuple):
    rounds: int = 5
    decode_steps: int = 100
    contexts: tuple[int, int] = 256, 3968
    request: tuple[int, int] = 2048, 64
    split_prefill: int = 8192
    split_ranks: int = 4
    memory_prefills: tuple[int, int] = 3277, 32768


QUICK = Sizes(1, 8, (128, 256), (256, 4), 512, 2, (128, 512))


def answer(llm: Any, length: int, new_tokens: int) -> list[int]:
    request = {"prompt_token_ids": make_prompts([length])[0]}
    sampling = SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False
    )
    return list(llm.generate([request], sampling, use_tqdm=False)[0].outputs[0].token_ids)


def require_equal(answers: list[list[int]]) -> None:
    if any(each != answers[0] for each in answers):
        sys.exit("The engines' answers differ, so nothing is reported.")


def decode_steps(scratch: Path, sizes: Sizes) -> list[Figure]:
    model, (short, long), count = TinyModel().write(scratch), sizes.contexts, sizes.decode_steps
    settings = {
        "graph": {},
        "long limit": {"max_model_len": 1 << 17, "kv_cache_memory_bytes": 1200 << 20},
        "eager": {"enforce_eager": True},
    }
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(engine(model, **each)) for name, each in settings.items()
        }
        require_equal([answer(llm, long, count) for llm in engines.values()])
        # The prompt now comes from the prefix cache, and what is left of its cost is subtracted.
        cases = [(name, long) for name in settings]
        cases += [(name, short) for name in ("graph", "eager")]
        jobs = {
            (name, context, steps): partial(answer, engines[name], context + 1, 1 + steps)
            for name, context in cases
            for steps in (0, count)
        }
        seconds = measure.median_seconds(jobs, sizes.rounds)
    step = {c: (seconds[*c, count] - seconds[*c, 0]) / count * 1e3 for c in cases}
    long_limit, usual = step["long limit", long], step["graph", long]
    return [
        Figure(
            f"Time of a decode step after {long:,} tokens with `max_model_len` 128K",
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
            for context in (short, long)
        ),
    ]


def formats(scratch: Path, sizes: Sizes) -> list[Figure]:
    model, (prompt, output) = TinyModel().write(scratch), sizes.request
    int8 = {"kv_cache_dtype": "int8", "attention_config": {"indexer_kv_dtype": "int8"}}
    settings = {DTYPE: {}, "bfloat16": {"dtype": "bfloat16"}, "both int8 caches": int8}
    with ExitStack() as stack:
        jobs = {}
        for name, options in settings.items():
            llm = stack.enter_context(engine(model, enable_prefix_caching=False, **options))
            require_accuracy(llm)
            jobs[name] = partial(answer, llm, prompt, output)
        seconds = measure.median_seconds(jobs, sizes.rounds)
    plain = seconds.pop(DTYPE)
    return [
        Figure(
            f"Time of a request ({prompt:,} in, {output} out) with {name}",
            DTYPE,
            time / plain,
            at_most=1.5,
            detail=f"{time:.2f} against {plain:.2f} s",
        )
        for name, time in seconds.items()
    ]


def query_split(scratch: Path, sizes: Sizes) -> list[Figure]:
    model, busiest, answers = TinyModel(num_layers=1).write(scratch), {}, []
    for split in (False, True):
        options = {
            "tensor_parallel_size": sizes.split_ranks,
            "additional_config": {"enable_dsa_cp": split},
        }
        with engine(model, max_model_len=8200, enforce_eager=True, **options) as llm:
            llm.collective_rpc("time_indexers")
            answers.append(answer(llm, sizes.split_prefill, 4))
            busiest[split] = max(llm.collective_rpc("indexer_seconds"))
    require_equal(answers)
    return [
        Figure(
            f"Indexer's time on the busiest of {sizes.split_ranks} ranks with `enable_dsa_cp`, "
            f"prefill of {sizes.split_prefill:,}",
            "without",
            busiest[True] / busiest[False],
            at_most=0.3,
            detail=f"{busiest[True]:.1f} against {busiest[False]:.1f} s",
        )
    ]


def peak_memory(scratch: Path, sizes: Sizes) -> list[Figure]:
    # One indexer serves both layers, which halves the wait.
    model = TinyModel("glm_moe_dsa", num_layers=2, index_topk_freq=2, index_skip_topk_offset=1)
    peaks = []
    with engine(model.write(scratch), max_model_len=32800, enable_prefix_caching=False) as llm:
        require_accuracy(llm)
        for length in sizes.memory_prefills:
            llm.collective_rpc("watch_peak_memory")
            answer(llm, length, 1)
            peaks.append(max(llm.collective_rpc("peak_memory")) / 2**20)
    short, long = peaks
    baseline, prefill = (f"prefill of {length:,}" for length in sizes.memory_prefills)
    what = f"Peak memory above weights and caches, {prefill}"
    detail = f"{long:.0f} against {short:.0f} MiB"
    return [Figure(what, baseline, long / short, at_most=1.5, detail=detail)]


PARTS: dict[str, Callable[[Path, Sizes], list[Figure]]] = {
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
            figures += PARTS[name](Path(scratch), QUICK if options.quick else Sizes())
    measure.report(figures, options.json)


if __name__ == "__main__":
    main()
