"""The indexer and the sparse attention against this device's matmul rate.

On a CPU these are the portable operators in fp32. On an NPU they are the chosen ones, in bf16.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import torch
from vllm import EngineArgs

from benchmarks import measure
from vllm_ascend_sfa.cache.batch import PagedBatch, QueryRun
from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.operators import operators_for
from vllm_ascend_sfa.ops.attention import SPARSE_ATTENTION
from vllm_ascend_sfa.ops.indexer import SELECT_TOPK
from vllm_ascend_sfa.ops.indexer.query import IndexerQuery

BLOCK_SIZE, TOP_K, HEADS, INDEXER_HEADS = 128, 2048, 128, 64
MATMUL_SIZE = 2048
CHECKED_ROWS = 3

Job = Callable[[], object]


class Bench:
    def __init__(self) -> None:
        self.device = current_device().activate(0)
        self.dtype = torch.float32 if self.device.type == "cpu" else torch.bfloat16
        model = Path(sys.path[0]) / "examples/configs/deepseek-v3.2"
        config = EngineArgs(
            str(model),
            skip_tokenizer_init=True,
            dtype=self.dtype,
            enforce_eager=True,
            hf_overrides={"quantization_config": None},
        ).create_engine_config()
        self.ops = operators_for(config)

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape).to(self.device, self.dtype)

    def finished(self, job: Job) -> Job:
        return job if self.device.type == "cpu" else lambda: (job(), torch.npu.synchronize())

    def request(self, queries: int, context: int) -> PagedBatch:
        parts = [queries], [context], [torch.randperm(context // BLOCK_SIZE).tolist()]
        return PagedBatch(*(torch.tensor(x, dtype=torch.int32, device=self.device) for x in parts))

    def matmul(self) -> tuple[Job, float]:
        left, right, out = (self.random(MATMUL_SIZE, MATMUL_SIZE) for _ in range(3))
        return self.finished(lambda: torch.mm(left, right, out=out)), 2 * MATMUL_SIZE**3

    def indexer(self, queries: int, context: int) -> tuple[Job, float]:
        batch, runs = self.request(queries, context), [QueryRun(1, queries)]
        query = self.random(queries, INDEXER_HEADS, 128)
        weights = self.random(queries, INDEXER_HEADS)
        cache = (self.random(context // BLOCK_SIZE, BLOCK_SIZE, 128),)
        out = batch.key_lens.new_empty(queries, TOP_K)

        def select() -> None:
            self.ops[SELECT_TOPK](IndexerQuery(weights, query), cache, batch, out, runs, [context])

        select()
        keys = in_order(cache[0], batch)
        for row in range(queries - CHECKED_ROWS, queries):
            seen = keys[: context - (queries - 1 - row)]
            scores = weights[row].cpu().double() @ (query[row].cpu().double() @ seen.T).relu()
            picked = scores[out[row].cpu().long()].sort().values
            self.require_close(picked, scores.topk(TOP_K).values.flip(0))
        # A query with no more than top-k keys takes them all, so it counts as no work.
        pairs = sum(range(max(context - queries, TOP_K) + 1, context + 1))
        return self.finished(select), 2 * pairs * INDEXER_HEADS * 128

    def attention(self, tokens: int, context: int) -> tuple[Job, float]:
        batch = self.request(tokens, context)
        latent, rope = self.random(tokens, HEADS, 512), self.random(tokens, HEADS, 64)
        cache = tuple(self.random(context // BLOCK_SIZE, BLOCK_SIZE, w) for w in (512, 64))
        picks = torch.stack([torch.randperm(context - tokens)[:TOP_K] for _ in range(tokens)])
        on_device, scale = picks.to(self.device, torch.int32), 576**-0.5

        def attend() -> torch.Tensor:
            return self.ops[SPARSE_ATTENTION](latent, rope, cache, on_device, batch, scale)

        out, queries = attend().cpu().double(), torch.cat([latent, rope], -1).cpu().double()
        rows = torch.cat([in_order(plane, batch) for plane in cache], -1)
        for token in range(CHECKED_ROWS):
            keys = rows[picks[token]]
            expected = (queries[token] @ keys.T * scale).softmax(-1) @ keys[:, :512]
            self.require_close(out[token], expected)
        return self.finished(attend), 2 * tokens * HEADS * TOP_K * (576 + 512)

    def require_close(self, result: torch.Tensor, formula: torch.Tensor) -> None:
        bound = 1e-4 if self.dtype == torch.float32 else 3e-2
        if not (result - formula).abs().max() <= bound * formula.abs().max():
            sys.exit("An operator disagrees with its formula, so nothing was timed.")


def in_order(plane: torch.Tensor, batch: PagedBatch) -> torch.Tensor:
    return plane[batch.block_table[0]].flatten(0, 1).cpu().double()


@torch.inference_mode()
def main() -> None:
    arguments = measure.parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=2)
    options = arguments.parse_args()
    torch.manual_seed(0)
    bench = Bench()
    tokens, whole, last = (4, 16, 16) if options.quick else (128, 8192, 2048)
    short = {"matmul": bench.matmul()} | {n: bench.attention(tokens, n << 10) for n in (8, 32, 128)}
    # A long prefill arrives in chunks, and the last one stands for it.
    long = {
        f"{whole:,} queries of 8K": bench.indexer(whole, 8192),
        f"the last {last:,} queries of 32K": bench.indexer(last, 32768),
    }
    cases = short | long
    seconds = measure.median_seconds({name: job for name, (job, _) in long.items()}, options.rounds)
    seconds |= measure.median_seconds({n: job for n, (job, _) in short.items()}, 3 * options.rounds)
    rates = {name: flops / seconds[name] / 1e9 for name, (_, flops) in cases.items()}

    def share(what: str, rate: float, target: float) -> measure.Figure:
        detail = f"{rate:.0f} against {rates['matmul']:.0f} GFLOP/s"
        return measure.Figure(what, "matmul rate", rate / rates["matmul"], target, detail=detail)

    attending = [rates[n] for n in (8, 32, 128)]
    figures = [share(f"Indexer scoring and top-k, {name}", rates[name], 0.6) for name in long]
    figures += [
        share("Sparse attention, the slowest of 8K, 32K and 128K", min(attending), 0.5),
        measure.Figure(
            "Sparse attention's time, the slowest of those",
            "the fastest",
            max(attending) / min(attending),
            at_most=1.2,
        ),
    ]
    measure.report(figures, options.json)


if __name__ == "__main__":
    main()
