"""A user's engine flags, completed with the small limits that a check needs."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from vllm_ascend_sfa.errors import ConfigurationError

if TYPE_CHECKING:
    from vllm import AsyncEngineArgs

# Fewer seats than prompts and a budget below the longest prompt give chunked and mixed batches.
_DEFAULT_SEQUENCES = 4
_DEFAULT_BATCHED_TOKENS = 256
# vLLM stops drafting for a request whose drafts would pass the longest length.
_ROOM_FOR_DRAFTS = 32


def parse_engine_flags(model: Path, flags: Sequence[str]) -> "AsyncEngineArgs":
    from vllm import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    class Parser(FlexibleArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise ValueError(message)

    parser = AsyncEngineArgs.add_cli_args(Parser(add_help=False))
    parser.set_defaults(model=str(model))
    options = parser.parse_args(list(flags))
    if options.model != str(model):
        raise ConfigurationError("--config", "it names a model", "Give that with --model")

    # Accepted drafts are counted only among the statistics.
    options.disable_log_stats = False
    if options.max_num_seqs is None:
        options.max_num_seqs = min(
            _DEFAULT_SEQUENCES, options.max_num_batched_tokens or _DEFAULT_SEQUENCES
        )
    if options.max_num_batched_tokens is None and options.enable_chunked_prefill is not False:
        options.max_num_batched_tokens = max(_DEFAULT_BATCHED_TOKENS, options.max_num_seqs)
    return AsyncEngineArgs.from_cli_args(options)


def make_room(args: "AsyncEngineArgs", tokens: int) -> None:
    """Let the engine take a request that grows to so many tokens."""
    if args.max_model_len is None:
        args.max_model_len = tokens + _ROOM_FOR_DRAFTS
    elif 0 < args.max_model_len < tokens:
        raise ConfigurationError(
            "--max-model-len",
            f"the check's requests have up to {tokens} tokens",
            "Raise it or leave it out",
        )
