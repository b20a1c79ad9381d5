"""Which steps take their rows of logits as views."""

import numpy as np
import pytest
import torch

from tests.ut.runner.replacements.scenario import Scenario
from vllm_ascend_sfa.runner.sampling.rejection import gather_draft_sampled
from vllm_ascend_sfa.runner.sampling.scored_rows import sample_from_views


@pytest.mark.parametrize(
    ("num_reqs", "is_in_prompt", "is_view"),
    [(1, False, True), (1, True, False), (8, False, False)],
    ids=["decode", "placeholder_drafts", "unscored_tokens"],
)
def test_only_a_step_of_decodes_needs_no_gather(num_reqs, is_in_prompt, is_view):
    s = Scenario(0, num_reqs, speculative=True)
    batch, prefill_len = s.batch(), s.states.prefill_len.gpu
    batch.is_prefilling_np = np.full(num_reqs, is_in_prompt)
    prefill_len += 100 * is_in_prompt
    hidden = s.logits(batch.num_tokens_after_padding)

    def sample(runner, hidden, batch, grammar):
        rows = batch.logits_indices, batch.expanded_idx_mapping, batch.expanded_local_pos
        drafts = gather_draft_sampled(batch.input_ids, batch.positions, *rows, prefill_len)
        return hidden[batch.logits_indices], *drafts

    results = sample_from_views(sample, None, hidden, batch, None)
    assert torch.is_tensor(batch.logits_indices)
    torch.testing.assert_close(results, sample(None, hidden, batch, None))
    assert (results[0].data_ptr() == hidden.data_ptr()) == is_view
