"""Host time of both metadata builders against vllm-ascend's, on one thread. No NPU time."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

sys.path[0] = str(Path(__file__).resolve().parents[1])
# Both sides' builders are made by hand, so neither plugin is to take over vLLM.
os.environ.update(VLLM_PLUGINS="", VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1")

import torch
from vllm.utils import torch_utils

from benchmarks import measure, upstream
from benchmarks.counting import Work
from benchmarks.steps import BLOCK_SIZE, Load, host_tensors
from vllm_ascend_sfa.attention.metadata import AscendSFAMetadataBuilder
from vllm_ascend_sfa.cache.formats import indexer_format, main_format
from vllm_ascend_sfa.cache.layer import cache_spec
from vllm_ascend_sfa.cache.layouts import ReplicatedLayout, ShardedLayout
from vllm_ascend_sfa.indexer.metadata import AscendSFAIndexerMetadataBuilder

CPU = torch.device("cpu")
LOADS = [
    *(
        Load(requests, 1, context, context, dcp_size)
        for context in (4096, 131072)
        for requests in (1, 32, 256)
        for dcp_size in (4, 16)
    ),
    *(Load(1, 8192, 8192, limit, dcp_size) for limit in (8192, 131072) for dcp_size in (4, 16)),
]
TARGETS = {"decode": 8, "prefill": 5}


def settings(load: Load) -> SimpleNamespace:
    """What either side's builders read of a VllmConfig, for DeepSeek-V3.2 at TP 16."""
    model = SimpleNamespace(
        model_type="deepseek_v32",
        num_attention_heads=128,
        index_n_heads=64,
        index_head_dim=128,
        index_topk=2048,
    )
    return SimpleNamespace(
        model_config=SimpleNamespace(
            hf_config=model,
            hf_text_config=model,
            dtype=torch.bfloat16,
            max_model_len=load.max_model_len,
            runner_type="generate",
            get_head_size=lambda: 576,
        ),
        parallel_config=SimpleNamespace(
            tensor_parallel_size=16,
            decode_context_parallel_size=load.dcp_size,
            prefill_context_parallel_size=1,
            cp_kv_cache_interleave_size=BLOCK_SIZE,
            pcp_shard_decode_requests=False,
        ),
        compilation_config=SimpleNamespace(
            max_cudagraph_capture_size=256,
            static_forward_context={"attn": SimpleNamespace(qk_rope_head_dim=64)},
        ),
        scheduler_config=SimpleNamespace(max_num_seqs=256, max_num_batched_tokens=8192),
        cache_config=SimpleNamespace(block_size=BLOCK_SIZE),
        additional_config={},
        num_speculative_tokens=0,
        speculative_config=None,
        kv_transfer_config=None,
    )


def own_builders(load: Load, config: Any) -> tuple[Any, Any]:
    sharded = ShardedLayout(BLOCK_SIZE, load.dcp_size, BLOCK_SIZE)
    main = cache_spec(main_format(torch.bfloat16), sharded)
    keys = cache_spec(indexer_format(torch.bfloat16), ReplicatedLayout(BLOCK_SIZE, load.dcp_size))
    return (
        AscendSFAMetadataBuilder(main, ["attn"], config, CPU),
        AscendSFAIndexerMetadataBuilder(keys, ["indexer"], config, CPU, load.columns),
    )


def prepare(load: Load) -> tuple[dict[str, Callable[[], Any]], dict[str, Work]]:
    """Each side's step, once its addresses have been found equal to the other's, and its counts."""

    def step(builders: tuple[Any, Any], common: Any) -> Callable[[], Any]:
        attention, indexer = builders
        return lambda: (attention.build(0, common), indexer.build(0, common))

    config, common = settings(load), load.describe(CPU)
    sides = {
        "ours": step(own_builders(load, config), common),
        "upstream": step(upstream.builders(config, CPU), upstream.step_input(common, config)),
    }
    (_, ours), (_, theirs) = sides["ours"](), sides["upstream"]()
    live = -(-load.context // BLOCK_SIZE)
    same_table = torch.equal(ours.batch.block_table[:, :live], theirs.block_table[:, :live])
    if not same_table or not torch.equal(ours.slots, theirs.slot_mapping):
        sys.exit(f"The builders disagree on {load}, so nothing was timed.")
    counts = {}
    for side, build in sides.items():
        with Work(host_tensors(common)).counting() as counts[side]:
            build()
    return sides, counts


def figure(step: str, rows: list[dict[str, Any]]) -> measure.Figure:
    def span(name: str) -> str:
        low, high = (extreme(round(row[name]) for row in rows) for extreme in (min, max))
        return f"{low:,}" if low == high else f"{low:,} to {high:,}"

    units = {"microseconds": "µs", "operations": "operations"}
    units |= {"allocations": "allocations", "syncs": "syncs"}
    detail = "; ".join(
        f"{span(name)} {unit} against {span(f'upstream_{name}')}" for name, unit in units.items()
    )
    return measure.Figure(
        f"Speed of both metadata builders, {step}: the worst of {len(rows)} loads",
        upstream.REQUIREMENT.replace("==", " "),
        min(row["ratio"] for row in rows),
        at_least=TARGETS[step],
        detail=detail,
    )


def main() -> None:
    arguments = measure.parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=40, help="each takes 4 samples of a cell")
    options = arguments.parse_args()
    torch.set_num_threads(1)
    torch_utils.PIN_MEMORY = False  # with no platform, vLLM would ask CUDA for it
    with tempfile.TemporaryDirectory(prefix="sfa-upstream-") as scratch:
        upstream.install(Path(scratch))
        prepared = {load: prepare(load) for load in LOADS}
        jobs = {(load, side): job for load in LOADS for side, job in prepared[load][0].items()}
        seconds = measure.median_seconds(jobs, options.rounds, burst=4)

    rows = []
    for load, (_, counts) in prepared.items():
        row = {"step": load.step, "ratio": seconds[load, "upstream"] / seconds[load, "ours"]}
        for prefix, side in (("", "ours"), ("upstream_", "upstream")):
            row[f"{prefix}microseconds"] = seconds[load, side] * 1e6
            row[f"{prefix}operations"] = counts[side].launches.total()
            row[f"{prefix}allocations"] = counts[side].allocations
            row[f"{prefix}syncs"] = len(counts[side].syncs)
        rows.append(row | load._asdict())
        print(f"{load}: {row['microseconds']:.0f} µs, {row['ratio']:.1f} times as fast")
    figures = [figure(step, [row for row in rows if row["step"] == step]) for step in TARGETS]
    measure.report(figures, options.json, rows=rows)


if __name__ == "__main__":
    main()
