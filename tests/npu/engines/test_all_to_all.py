"""The experts' uneven all-to-all in an engine on the NPU's own operators."""

from tests.checkpoints import write_checkpoint
from tests.e2e.engines import engine, layout
from tests.e2e.expert_ranks import exchange, ways_taken
from tests.e2e.quantised import assert_matches_dequantised


def test_int8_rows_of_uneven_ranks(checkpoint, tmp_path):
    written = write_checkpoint(checkpoint(num_layers=2), tmp_path, "v32-w8a8")
    with engine(written.directory, **layout(dp=2, ep=True), **exchange("all_to_all")) as llm:
        before = ways_taken(llm)
        assert_matches_dequantised(llm, written)
        assert (ways_taken(llm) - before)["all_to_all"] > 0
        assert not any(rank["fallbacks"] for rank in llm.collective_rpc("sfa_report"))
