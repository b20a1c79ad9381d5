"""Split prefills on weights in NZ, which decodes give to the vendor's fused prolog."""

from tests.checkpoints import DYNAMIC, STATIC, write_checkpoint
from tests.e2e.engines import INT8_CACHES, engine, layout
from tests.e2e.quantised import assert_matches_dequantised
from tests.e2e.token_split import assert_splits, split
from vllm_ascend_sfa.tools.tiny_model.model import TinyModel

ROUNDED_BY_TOKEN = ["*q_a_proj", "*kv_a_proj*", "*q_b_proj", "*wq_b", "*mlp*_proj"]
RECIPE = dict.fromkeys(ROUNDED_BY_TOKEN, DYNAMIC) | {"*o_proj": STATIC}


class FusableModel(TinyModel):
    """The least widths that the vendor's prolog takes."""

    @property
    def config(self):
        heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "index_n_heads": 8}
        return super().config | {"hidden_size": 1024, "q_lora_rank": 1536} | heads


def test_int8_weights_that_are_held_for_the_fused_prolog(tmp_path):
    source = FusableModel(num_layers=2).write(tmp_path / "floats")
    written = write_checkpoint(source, tmp_path / "int8", RECIPE)
    with engine(written.directory, **layout(tp=2, dcp=2), **INT8_CACHES, **split()) as llm:
        with assert_splits(llm) as steps:
            assert_matches_dequantised(llm, written)
        assert any(with_decodes for _, with_decodes in steps)
        for rank in llm.collective_rpc("operator_report"):
            assert rank["mla_prolog"][0] == "ascend"
