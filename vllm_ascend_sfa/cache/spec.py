"""Which planes a layer's cache has, and where the bytes of a block are.

A layer's memory holds one plane after another, so a block is one run of bytes in each plane:

    latent: | block 0 | block 1 | ... |  rope: | block 0 | block 1 | ... |

vLLM takes a block for a single run. It is told only the size, and is handed `pages` wherever it
would address a block's bytes.
"""

from dataclasses import dataclass

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from vllm_ascend_sfa.cache.formats import CacheFormat, Planes, movable
from vllm_ascend_sfa.cache.layouts import CacheLayout

DEFAULT_BLOCK_SIZE = 128


@dataclass(frozen=True, kw_only=True)
class SparseCacheSpec(MLAAttentionSpec):
    """Tells vLLM the size of a page, and the layer's metadata builder how to address it."""

    format: CacheFormat
    layout: CacheLayout

    @property
    def bytes_per_position(self) -> float:
        """On one rank, which under DCP has a share of the main rows and all the indexer's."""
        return self.page_size_bytes / (self.block_size * self.layout.dcp_size)

    def planes(self, memory: torch.Tensor) -> Planes:
        """A layer's bytes as operators take them."""
        return self.format.split(memory, self.block_size)

    def pages(self, planes: Planes) -> list[torch.Tensor]:
        """Each plane with one row for each scheduler block, replicas included."""
        rows = self.layout.rows_per_page
        return [movable(plane).view(-1, rows * plane.shape[-1]) for plane in planes]


def cache_spec(cache_format: CacheFormat, layout: CacheLayout) -> SparseCacheSpec:
    copies = layout.rows_per_page // layout.block_size
    # All pages are plain bytes to vLLM. With two dtypes it would zero new pages, on the
    # assumption that a page's bytes are adjacent, and so wipe parts of other blocks.
    return SparseCacheSpec(
        block_size=layout.block_size,
        num_kv_heads=1,
        max_tp_shards=1,
        head_size=cache_format.bytes_per_token * copies,
        dtype=torch.uint8,
        format=cache_format,
        layout=layout,
    )


def frees_past_blocks(config: VllmConfig) -> bool:
    """Whether vLLM's cache manager can take back the blocks that have left a window."""
    sharded = config.parallel_config.decode_context_parallel_size > 1
    if sharded or _hands_prompts_over(config):
        return False
    return not config.scheduler_config.disable_hybrid_kv_cache_manager


def _hands_prompts_over(config: VllmConfig) -> bool:
    """A prefill keeps every block. Its decode resumes one position early, may have larger blocks,
    and under DCP puts whole prompts into its prefix cache."""
    if (transfer := config.kv_transfer_config) is None:
        return False
    outer = {"kv_connector": transfer.kv_connector, "kv_role": transfer.kv_role}
    return any(
        each.get("kv_connector") in ("MooncakeConnectorV1", "MooncakeConnectorV2")
        and each.get("kv_role") != "kv_consumer"
        for each in (outer, *transfer.kv_connector_extra_config.get("connectors", ()))
    )
