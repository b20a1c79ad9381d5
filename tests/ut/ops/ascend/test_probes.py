"""A probe passes a sound operator, and reports an unsound one without raising."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from tests.kernels.host_library import register_host_kernels
from tests.ut.ops.ascend.calls import CPU, SMALL
from tests.vendor.session import STAND_INS
from vllm_ascend_sfa.device.cpu_graph import CpuGraph
from vllm_ascend_sfa.ops.portable import PORTABLE
from vllm_ascend_sfa.ops.probes import probe_operator

pytestmark = pytest.mark.usefixtures("torch_npu")


def test_every_operator_and_kernel_passes_eagerly_and_in_a_graph(torch_npu):
    register_host_kernels()
    results = [probe_operator(name, SMALL, "A3", CPU, lambda: CpuGraph({})) for name in PORTABLE]
    assert [(each.passed, each.detail) for each in results] == [(True, "")] * len(PORTABLE)
    assert all(each.ascend_seconds > 0 and each.portable_seconds > 0 for each in results)
    assert torch_npu.card.calls.keys() == STAND_INS.keys()


def test_probes_ignore_and_keep_torchs_global_state():
    """They run while vLLM builds the model, with the device as torch's default."""
    state = torch.get_rng_state()
    with torch.device("meta"):
        result = probe_operator("partial_attention_c8", SMALL, "A3", CPU)
    assert result.passed, result.detail
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("name", "stand_in", "spoil", "detail"),
    [
        (
            "partial_attention",
            "sparse_flash_attention",
            lambda r: r[2].mul_(1.1),
            "result 1 is off",
        ),
        ("partial_attention_c8", "sparse_flash_attention", lambda r: r[1].zero_(), "result 1"),
        ("sparse_attention", "sparse_flash_attention", lambda r: r[0][0].fill_(torch.nan), "nan"),
        ("select_topk", "lightning_indexer", lambda r: r[0][0].floor_divide_(2), "token 0 lacks"),
        ("select_topk_c8", "quant_lightning_indexer", lambda r: r[0, 0, 0].fill_(-1), "a gap"),
        ("rope", "rotary_mul", lambda r: r.neg_(), "is off"),
        ("rope", "interleave_rope", lambda r: r.neg_(), "is off"),
        ("write_rows", "scatter_nd_update_", lambda r: r[0].zero_(), "is off"),
        ("route_experts", "moe_gating_top_k", lambda r: r[1].floor_divide_(2), "is off"),
        ("run_experts", "swiglu", lambda r: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_wrong_operator_fails(monkeypatch, name, stand_in, spoil, detail):
    sound = STAND_INS[f"npu_{stand_in}"]

    def unsound(arguments, card):
        result = sound(arguments, card)
        spoil(result)
        return result

    monkeypatch.setitem(STAND_INS, f"npu_{stand_in}", unsound)
    result = probe_operator(name, SMALL, "A3", CPU)
    assert not result.passed
    assert detail in result.detail


class ForgetfulGraph:
    """It runs the launches while capturing, and never again."""

    capture = staticmethod(nullcontext)

    def replay(self, updates):
        pass


@pytest.mark.parametrize("name", PORTABLE)
def test_an_operator_that_a_graph_does_not_hold_fails(name):
    result = probe_operator(name, SMALL, "A3", CPU, ForgetfulGraph)
    assert not result.passed
    assert result.detail.startswith("in a graph: ")


def test_an_unsupported_shape_is_not_run(torch_npu):
    result = probe_operator("sparse_attention", replace(SMALL, heads=3), "A3", CPU)
    assert not result.passed and result.detail.startswith("not run: the head count")
    assert not torch_npu.card.calls
