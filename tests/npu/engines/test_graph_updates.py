"""`update_full_graph_params` in a real engine, for the target and for both kinds of draft step."""

from tests.e2e.drafts import assert_drafts_match_reference, run_with_drafts
from tests.e2e.engines import DRAFT_STEPS, engine, mtp
from vllm_ascend_sfa.tools.comparison.recording import make_prompts


def test_windowed_graphs_switch_buckets_and_update_a_launch(checkpoint):
    """Layers with a window, the draft's among them, select with the portable indexer."""
    options = mtp() | {
        "worker_cls": "tests.npu.engines.updating_worker.UpdatingWorker",
        "additional_config": {"max_attention_window": [150, -1, 40]},
        "max_model_len": 4096,
        "max_num_batched_tokens": 600,
        "num_gpu_blocks_override": 128,
    }
    with engine(checkpoint(mtp=True), **options) as llm:
        llm.collective_rpc("record_replays")
        # The longer answer crosses 1,024, where the first bucket ends.
        assert_drafts_match_reference(llm, run_with_drafts(llm, make_prompts([130, 1012])))
        (replays,) = llm.collective_rpc("recorded_replays")

    assert replays.keys() == {"target", "first_draft_step", "later_draft_steps"}
    for name, entries in replays.items():
        assert {bucket for bucket, _, _ in entries} == {1024, 4096}, name
        assert len({told for _, told, _ in entries}) > 2, name
        for bucket, told, context in entries:
            assert bucket == (1024 if told <= 1024 else 4096), name
            # The host counts the drafts of this step and of the last as accepted.
            assert context <= told <= context + 2 * DRAFT_STEPS, name
