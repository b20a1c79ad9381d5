"""A probe passes a sound operator, and reports an unsound one without raising."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from tests.dry_npu import card
from tests.ut.ops.ascend.calls import SMALL
from tests.vendor.session import STAND_INS
from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.ops.portable import PORTABLE
from vllm_ascend_sfa.ops.probes import probe_operator, probe_portable

NPU = torch.device("npu")


@pytest.mark.parametrize("name", PORTABLE)
def test_every_operator_passes_eagerly_and_in_a_graph(name):
    new_graph = current_device().new_graph
    ascend = probe_operator(name, SMALL, "A3", NPU, new_graph)
    portable = probe_portable(name, SMALL, NPU, new_graph)
    assert [(each.passed, each.detail) for each in (ascend, portable)] == [(True, "")] * 2
    assert min(ascend.ascend_seconds, ascend.portable_seconds, portable.portable_seconds) > 0


def test_the_probes_reach_every_operator_of_the_vendors_and_both_kernels(monkeypatch):
    reached = set()
    for name, stand_in in STAND_INS.items():
        monkeypatch.setitem(
            STAND_INS, name, lambda *given, name=name, it=stand_in: reached.add(name) or it(*given)
        )
    with card.watching() as launches:
        assert all(probe_operator(name, SMALL, "A3", NPU).passed for name in PORTABLE)
    assert reached == STAND_INS.keys()
    assert len({call.kernel for call in launches if call.kernel.startswith("ascendc:")}) == 2


def test_a_portable_operator_is_held_against_the_hosts(monkeypatch):
    monkeypatch.setitem(PORTABLE, "rms_norm", lambda x, *_: x.clone() if x.is_cpu else -x)
    result = probe_portable("rms_norm", SMALL, NPU)
    assert result.portable_failed and "is off by" in result.detail


def test_probes_ignore_and_keep_torchs_global_state():
    """They run while vLLM builds the model, with the device as torch's default."""
    state = torch.get_rng_state()
    with NPU:
        result = probe_operator("partial_attention_c8", SMALL, "A3", NPU)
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
    result = probe_operator(name, SMALL, "A3", NPU)
    assert not result.passed
    assert detail in result.detail


class ForgetfulGraph:
    """It runs the launches while capturing, and never again."""

    capture = staticmethod(nullcontext)

    def replay(self, updates):
        pass


@pytest.mark.parametrize("name", PORTABLE)
def test_an_operator_that_a_graph_does_not_hold_fails(name):
    result = probe_operator(name, SMALL, "A3", NPU, ForgetfulGraph)
    assert not result.passed
    assert result.detail.startswith("in a graph: ")


def test_an_unsupported_shape_is_not_run():
    with card.watching() as launches:
        result = probe_operator("sparse_attention", replace(SMALL, heads=3), "A3", NPU)
    assert not result.passed and result.detail.startswith("not run: the head count")
    assert not launches
