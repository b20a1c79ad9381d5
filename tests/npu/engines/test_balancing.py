"""Experts move as they are stored. `engine` itself fails on any AI-CPU launch."""

from tests.checkpoints import DYNAMIC, FLOAT, mixed, write_checkpoint
from tests.e2e.balancing import balancing, placements, rearranging, skewed, stored_experts
from tests.e2e.engines import engine, layout
from tests.e2e.quantised import assert_matches_dequantised


def test_layers_in_three_formats_move_under_graphs_on_the_ai_core(checkpoint, tmp_path):
    source = skewed(checkpoint(num_layers=4), tmp_path / "skewed")
    formats = {"*layers.1.mlp.experts.*": DYNAMIC, "*layers.2.mlp.experts.*": FLOAT}
    written = write_checkpoint(source, tmp_path, mixed(formats, "v32-w4a8"))
    options = balancing(num_redundant_experts=4, log_balancedness=True, log_balancedness_interval=9)
    options["additional_config"] = {"weight_nz_mode": 2, "expert_exchange": "all_to_all"}
    with engine(written.directory, **layout(dp=2, ep=True), **options) as llm:
        experts, (first, _) = stored_experts(llm), placements(llm)
        llm.collective_rpc("watch_launches")
        with rearranging(llm, every=1, random_loads=True):
            assert_matches_dequantised(llm, written)
        last, _ = placements(llm)
        assert all(last[name] != first[name] for name in first)
        for launched in llm.collective_rpc("launched_kernels"):
            assert any("SwigluQuantWeightNz" in name for name in launched)
            assert not any("FormatCast" in name for name in launched)
        assert all("all_to_all" in each for each in llm.collective_rpc("ways"))
        assert stored_experts(llm) == experts
        assert llm.collective_rpc("mapping_launches") == [[6, 3, 3]] * 2
