"""What KV connectors move, and what offload keeps on the host."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from vllm.config import VllmConfig

from vllm_ascend_sfa.runner.report import CacheSummary, cache_bytes_per_token
from vllm_ascend_sfa.settings.connectors import OFFLOAD, PAIR, connectors_of
from vllm_ascend_sfa.settings.offload import check_room

_Stages = Sequence[Sequence[CacheSummary]]


class Offload(NamedTuple):
    tokens: int  # of one engine
    host_bytes_per_rank: int  # in the stage that needs most


def handover_bytes(config: VllmConfig, stages: _Stages) -> int | None:
    """What a rank of a decode reads for a prompt of the greatest length."""
    if (pair := connectors_of(config).get(PAIR)) is None or not pair.is_kv_consumer:
        return None
    return ceil(cache_bytes_per_token(stages) * config.model_config.max_model_len)


def offload(config: VllmConfig, stages: _Stages) -> Offload | None:
    if (connector := connectors_of(config).get(OFFLOAD)) is None:
        return None
    keys, parallel = connector.kv_connector_extra_config, config.parallel_config
    block = config.cache_config.block_size * parallel.decode_context_parallel_size
    chunk = int(keys.get("block_size") or block * int(keys.get("blocks_per_chunk") or 1))
    # vLLM gives every rank an equal share, and counts chunks by the first stage's.
    chunk_bytes = round(cache_bytes_per_token(stages[:1]) * chunk) * parallel.world_size
    chunks = int(keys["cpu_bytes_to_use"]) // chunk_bytes
    check_room(chunks, chunk_bytes)
    return Offload(chunks * chunk, round(cache_bytes_per_token(stages) * chunks * chunk))
