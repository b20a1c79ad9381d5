import json

from vllm_ascend_sfa.tools.plan.sizing import make_plan
from vllm_ascend_sfa.tools.tiny_model.model import TinyModel

REQUESTS, STEPS, VOCABULARY = 256, 3, 129280


def test_sampled_drafts_keep_a_row_of_logits_for_each_request_and_step(tmp_path):
    config = TinyModel(mtp=True).config | {"vocab_size": VOCABULARY}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def plan(method):
        draft = {"method": "mtp", "num_speculative_tokens": STEPS, "draft_sample_method": method}
        flags = "--dtype", "bfloat16", "--max-num-seqs", str(REQUESTS), "--max-model-len", "1024"
        return make_plan([str(tmp_path), *flags, "--speculative-config", json.dumps(draft)], None)

    greedy, sampled = plan("greedy"), plan("probabilistic")
    values = REQUESTS * STEPS * VOCABULARY
    assert sampled.buffers - greedy.buffers == 2 * values
    # Verification holds them in fp32 as well.
    assert sampled.profile.activations - greedy.profile.activations >= 4 * values
