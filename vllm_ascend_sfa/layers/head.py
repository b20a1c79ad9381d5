"""The LM head. DP ranks that shard it divide each TP rank's range of the vocabulary further.

Each then multiplies the rows of all of them, so all must take part in every call, with equally
many rows. `runner/lockstep.py` sees to that.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.distributed.parallel_state import get_tp_group
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_ascend_sfa.layers.dp_shards import gather_rows, own_shard, return_columns, shard_group
from vllm_ascend_sfa.settings.parsed import settings_of

# A shard is a whole number of the matrix unit's tiles.
_ROW_MULTIPLE = 16


class HeadRanks:
    """The DP ranks that shard a head, and how they settle on the rows of a call."""

    def __init__(self, shards: int) -> None:
        self.group = shard_group(shards)
        self._agreed_rows: int | None = None

    @contextmanager
    def agreed_on(self, rows: int) -> Iterator[None]:
        """For calls in which every rank knows this bound on every rank's rows."""
        self._agreed_rows = rows
        try:
            yield
        finally:
            self._agreed_rows = None

    def rows_of_call(self, own_rows: int) -> int:
        return self.ask_for_most(own_rows) if self._agreed_rows is None else self._agreed_rows

    def ask_for_most(self, own_rows: int) -> int:
        """A collective of the hosts, which does not wait for the device."""
        most = torch.tensor([own_rows], device="cpu")
        dist.all_reduce(most, dist.ReduceOp.MAX, group=self.group.cpu_group)
        return int(most)


# One for the target's head and the draft's.
_head_ranks = cache(HeadRanks)


def head_ranks(config: VllmConfig) -> HeadRanks | None:
    shards = settings_of(config).head_dp_shards
    return _head_ranks(shards) if shards > 1 else None


class _Place(NamedTuple):
    """All that vLLM reads of a head's process group."""

    rank_in_group: int
    world_size: int


class _DPShard(VocabParallelEmbedding):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if (shards := settings_of(get_current_vllm_config()).head_dp_shards) > 1:
            tp = get_tp_group()
            place = _Place(tp.rank_in_group * shards + own_shard(shards), tp.world_size * shards)
            vocabulary, width, dtype, original_vocabulary, _padding, *rest = args
            padding = _ROW_MULTIPLE * place.world_size
            args = vocabulary, width, dtype, original_vocabulary, padding, *rest
            kwargs["parallel_group"] = place
        super().__init__(*args, **kwargs)


class ShardedHead(ParallelLMHead, _DPShard):
    """vLLM's head takes no group. Its constructor calls the second base's, which adds one."""


class ShardedLogits(LogitsProcessor):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.dp_shards = settings_of(get_current_vllm_config()).head_dp_shards

    def _apply_head(
        self, lm_head: VocabParallelEmbedding, hidden_states: Tensor, embedding_bias: Tensor | None
    ) -> Tensor:
        """The logits of this TP rank's range, which vLLM goes on to gather."""
        if self.dp_shards == 1:
            return super()._apply_head(lm_head, hidden_states, embedding_bias)
        ranks, own_rows = _head_ranks(self.dp_shards), len(hidden_states)
        gathered = gather_rows(hidden_states, ranks.rows_of_call(own_rows), ranks.group)
        logits = super()._apply_head(lm_head, gathered, embedding_bias)
        del gathered
        return return_columns(logits, own_rows, ranks.group)
