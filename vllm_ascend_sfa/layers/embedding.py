"""The token embedding. TP ranks divide its rows, and DP ranks that shard it divide its columns.

By columns, a token costs one row of bytes however many ranks there are. By rows, every rank would
send a row for every token of every other, nearly all of them zeros.
"""

from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter
from vllm.config import get_current_vllm_config
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_ascend_sfa.layers.dp_shards import gather_rows, own_shard, return_columns, shard_group
from vllm_ascend_sfa.moe.exchange import DPTokenCounts
from vllm_ascend_sfa.settings.parsed import settings_of


class RangeEmbedding(VocabParallelEmbedding):
    """Five launches in place of vLLM's fifteen, which also cover the tokens that LoRA adds."""

    def __init__(self, num_embeddings: int, embedding_dim: int, **kwargs: Any) -> None:
        self.dp_shards = settings_of(get_current_vllm_config()).embedding_dp_shards
        self.whole_width = embedding_dim
        super().__init__(num_embeddings, -(-embedding_dim // self.dp_shards), **kwargs)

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
        table = self.get_parameter("weight")
        if self.tp_size == 1:
            return table.index_select(0, tokens)
        shard = self.shard_indices
        wanted = tokens - shard.org_vocab_start_index
        held = wanted.clamp(0, max(shard.num_org_elements - 1, 0))
        return table.index_select(0, held).masked_fill_((held != wanted).unsqueeze(1), 0)
