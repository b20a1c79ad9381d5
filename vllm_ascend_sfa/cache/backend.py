"""The answers that both backends give to vLLM."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImplBase,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import KVCacheLayout, KVCacheSpec

from vllm_ascend_sfa.cache.formats import C8_DTYPES
from vllm_ascend_sfa.cache.spec import DEFAULT_BLOCK_SIZE


class SparseImpl(AttentionImplBase):
    """Only capabilities: the cache layers do the computing themselves."""

    is_sparse = True
    can_return_lse_for_decode = True
    supports_pcp = True
    supports_dcp = True
    supports_mtp_with_cp_non_trivial_interleave_size = True


class SparseBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]
    # vLLM's annotation lists only its own types, and int8 is registered by this plugin.
    supported_kv_cache_dtypes: ClassVar[list[Any]] = ["auto", "bfloat16", "float16", *C8_DTYPES]

    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl

    @staticmethod
    def get_supported_kernel_block_sizes(
        kv_cache_spec: KVCacheSpec | None = None,
    ) -> list[int | MultipleOf]:
        """Any that start-up accepts, so one block size serves the scheduler and the kernels."""
        return [MultipleOf(1)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return DEFAULT_BLOCK_SIZE

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """Layers outermost, so that a layer's memory is contiguous and can be cut into planes."""
        return (KVCacheLayout.LBNHC,)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        """Lets scripts that set VLLM_BATCH_INVARIANT start. A notice says what they get."""
        return True

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True


class SparseMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def spreads_over_pcp(self, common: CommonAttentionMetadata) -> bool:
        """Whether PCP ranks hold different tokens. Decodes are copied to all of them."""
        pcp_size = self.vllm_config.parallel_config.prefill_context_parallel_size
        if pcp_size == 1:
            return False
        assert common.is_prefilling is not None
        return bool(common.is_prefilling.numpy().any())
