"""A tiny model with the least hidden size that the vendor's dispatch takes on an A3."""

from vllm_ascend_sfa.tools.tiny_model.model import TinyModel


class BroadModel(TinyModel):
    @property
    def config(self):
        return super().config | {"hidden_size": 1024}
