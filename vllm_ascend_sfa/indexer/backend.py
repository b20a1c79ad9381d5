"""The indexer's backend. It shares nothing with the attention's but the top-k positions."""

from vllm_ascend_sfa.cache.backend import SparseBackend
from vllm_ascend_sfa.indexer.metadata import AscendSFAIndexerMetadataBuilder


class AscendSFAIndexerBackend(SparseBackend):
    @staticmethod
    def get_name() -> str:
        return "ASCEND_SFA_INDEXER"

    @staticmethod
    def get_builder_cls() -> type[AscendSFAIndexerMetadataBuilder]:
        return AscendSFAIndexerMetadataBuilder
