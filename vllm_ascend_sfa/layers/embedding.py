"""The token embedding. TP ranks divide its rows, and DP ranks that shard it divide its columns.

By columns, a token costs one row of bytes however many ranks there are. By rows, every rank would
send a row for every token of every other, nearly all of them zeros.
"""

from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group, tensor_model_parallel_all_reduce
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_ascend_sfa.layers.dp_shards import gather_rows, own_shard, return_columns, shard_group
from vllm_ascend_sfa.moe.exchange import DPTokenCounts
from vllm_ascend_sfa.settings.parsed import settings_of


class RangeEmbedding(VocabParallelEmbedding):
    """Two launches in place of vLLM's fifteen, which also cover the tokens that LoRA adds."""

    def __init__(self, num_embeddings: int, embedding_dim: int, **kwargs: Any) -> None:
        self.dp_shards = settings_of(get_current_vllm_config()).embedding_dp_shards
        self.whole_width = embedding_dim
        is_divided = get_tp_group().world_size > 1
        # For one added token vLLM gives every TP rank some rows more, and loads zeros into them.
        super().__init__(
            num_embeddings + is_divided,
            -(-embedding_dim // self.dp_shards),
            org_num_embeddings=num_embeddings,
            **kwargs,
        )
        self._row_of_token = self._own_rows_or_last() if is_divided else None

    def _own_rows_or_last(self) -> Tensor:
        table, shard = self.get_parameter("weight"), self.shard_indices
        rows = np.full(self.org_vocab_size, len(table) - 1, dtype=np.int32)
        own = slice(shard.org_vocab_start_index, shard.org_vocab_end_index)
        rows[own] = np.arange(shard.num_org_elements)
        return torch.from_numpy(rows).to(table.device)

    def weight_loader(self, param: Parameter, loaded_weight: Tensor) -> None:
        width = self.embedding_dim
        columns = loaded_weight[:, own_shard(self.dp_shards) * width :][:, :width]
        if missing := width - columns.shape[1]:
            columns = F.pad(columns, (0, missing))
        super().weight_loader(param, columns)

    def forward(self, input_: Tensor) -> Tensor:
        rows = self._look_up(input_) if self.dp_shards == 1 else self._look_up_together(input_)
        return rows if self.tp_size == 1 else tensor_model_parallel_all_reduce(rows)

    def _look_up_together(self, tokens: Tensor) -> Tensor:
        group = shard_group(self.dp_shards)
        most = cast(DPTokenCounts, get_forward_context().dp_metadata).most
        columns = self._look_up(gather_rows(tokens, most, group))
        return return_columns(columns, len(tokens), group)[:, : self.whole_width].contiguous()

    def _look_up(self, tokens: Tensor) -> Tensor:
        """Zeros for the tokens that other TP ranks hold."""
        rows = tokens if self._row_of_token is None else self._row_of_token.index_select(0, tokens)
        return self.get_parameter("weight").index_select(0, rows)
