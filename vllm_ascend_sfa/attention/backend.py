"""The sparse attention's backend."""

from vllm_ascend_sfa.attention.metadata import AscendSFAMetadataBuilder
from vllm_ascend_sfa.cache.backend import SparseBackend


class AscendSFABackend(SparseBackend):
    @staticmethod
    def get_name() -> str:
        return "ASCEND_SFA"

    @staticmethod
    def get_builder_cls() -> type[AscendSFAMetadataBuilder]:
        return AscendSFAMetadataBuilder
