import os

import pytest

from tests.e2e.engines import mtp

MODE = "HCCL_OP_EXPANSION_MODE"


@pytest.mark.parametrize(("stages", "expected"), [(1, "AIV"), (2, None)])
def test_a_pipelines_collectives_stay_off_the_vector_cores(
    checkpoint, make_config, monkeypatch, stages, expected
):
    monkeypatch.setenv(MODE, "")  # so that it is restored
    monkeypatch.delenv(MODE)
    make_config(checkpoint(mtp=True), dtype="bfloat16", pipeline_parallel_size=stages, **mtp())
    assert os.environ.get(MODE) == expected
