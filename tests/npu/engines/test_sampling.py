"""Every sampling option beside sampled drafts. `engine` itself fails on any AI-CPU launch."""

import pytest

from tests.e2e.engines import engine, mtp
from tests.e2e.test_sampling import *  # noqa: F403
from tests.e2e.test_sampling import REASONING


@pytest.fixture(scope="module")
def llm(checkpoint):
    drafts = mtp(draft_sample_method="probabilistic", num_speculative_tokens=2)
    with engine(checkpoint(mtp=True), **REASONING, **drafts) as running:
        yield running
        (launched,) = running.collective_rpc("launched_kernels")
        assert {"TopKTopPSampleV2", "ascendc:race_tokens", "ascendc:accept_drafts"} <= set(launched)
