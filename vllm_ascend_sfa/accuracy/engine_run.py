"""Runs the tiny model in vLLM with a user's engine flags."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from vllm_ascend_sfa.accuracy.precision import Precision
from vllm_ascend_sfa.accuracy.recording import (
    NEW_TOKENS,
    Recording,
    make_prompts,
    prompt_lengths,
    run_engine,
)
from vllm_ascend_sfa.accuracy.tiny_model import TinyModel

# Fewer seats than prompts and a budget below the longest prompt give chunked and mixed batches.
_DEFAULT_SEQUENCES = 4
_DEFAULT_BATCHED_TOKENS = 256
_DEFAULT_BLOCK_SIZE = 128


@dataclass(frozen=True)
class EngineRun:
    """`ranks` holds each worker's `sfa_report`."""

    recordings: list[Recording]
    precision: Precision
    layout: str
    graphs_enabled: bool
    ranks: list[dict[str, Any]]


def parse_engine_flags(model: Path, flags: Sequence[str], device_type: str) -> Any:
    """`vllm.EngineArgs` for `model`, with small limits where the flags set none."""
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(add_help=False))
    parser.error = refuse
    parser.set_defaults(model=str(model))
    options = parser.parse_args(list(flags))
    if options.model != str(model):
        raise ValueError("--model cannot be given: the check builds its own model")

    if options.dtype == "auto":
        options.dtype = "float32" if device_type == "cpu" else "bfloat16"
    block_size = options.block_size or _DEFAULT_BLOCK_SIZE
    lengths = prompt_lengths(TinyModel.index_topk, block_size, options.decode_context_parallel_size)
    needed = max(lengths) + NEW_TOKENS
    if options.max_model_len is None:
        options.max_model_len = needed
    elif 0 < options.max_model_len < needed:
        raise ValueError(f"--max-model-len must be at least {needed} for the check's prompts")
    if options.max_num_seqs is None:
        options.max_num_seqs = min(
            _DEFAULT_SEQUENCES, options.max_num_batched_tokens or _DEFAULT_SEQUENCES
        )
    if options.max_num_batched_tokens is None and options.enable_chunked_prefill is not False:
        options.max_num_batched_tokens = max(_DEFAULT_BATCHED_TOKENS, options.max_num_seqs)
    return EngineArgs.from_cli_args(options)


def run_with_flags(model: Path, flags: Sequence[str]) -> EngineRun:
    from vllm import LLM
    from vllm.platforms import current_platform

    llm = LLM.from_engine_args(parse_engine_flags(model, flags, current_platform.device_type))
    try:
        config = llm.llm_engine.vllm_config
        lengths = prompt_lengths(
            TinyModel.index_topk,
            config.cache_config.block_size,
            config.parallel_config.decode_context_parallel_size,
        )
        recordings = run_engine(llm, make_prompts(lengths))
        return EngineRun(
            recordings=recordings,
            precision=Precision.of_engine(llm),
            layout=_describe_layout(config),
            graphs_enabled=config.compilation_config.cudagraph_mode.has_full_cudagraphs(),
            ranks=llm.collective_rpc("sfa_report"),
        )
    finally:
        llm.llm_engine.engine_core.shutdown()


def _describe_layout(config: Any) -> str:
    parallel = config.parallel_config
    parts = [
        f"TP {parallel.tensor_parallel_size}",
        f"PCP {parallel.prefill_context_parallel_size}",
        f"DCP {parallel.decode_context_parallel_size}",
    ]
    if parallel.pipeline_parallel_size > 1:
        parts.append(f"PP {parallel.pipeline_parallel_size}")
    if parallel.enable_expert_parallel:
        parts.append("EP")
    if parallel.decode_context_parallel_size > 1:
        parts.append(f"interleave {parallel.cp_kv_cache_interleave_size}")
    return ", ".join([*parts, f"block {config.cache_config.block_size}"])
