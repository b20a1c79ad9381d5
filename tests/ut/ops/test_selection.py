"""The choice of operators, as far as it needs no NPU. tests/npu/unit/ has the rest."""

import sys
from dataclasses import replace

import pytest
import torch

from tests.ut.ops.ascend.calls import SMALL
from tests.ut.settings.refusal import refused
from vllm_ascend_sfa import operators as layer_operators
from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.log import logger
from vllm_ascend_sfa.ops.catalogue import OPERATORS, used_operators
from vllm_ascend_sfa.ops.limits import CHIPS
from vllm_ascend_sfa.ops.selection import Selector, trials
from vllm_ascend_sfa.ops.shapes import OperatorShapes, Routing

FLOAT_CACHES = replace(SMALL, main_c8=None, indexer_c8=None)


def test_a_cpu_gets_portable_operators_quietly_and_without_torch_npu(monkeypatch):
    monkeypatch.setattr(logger, "warning", pytest.fail)
    selector = Selector(None, torch.device("cpu"))
    chosen = [selector.choose((name, SMALL)).candidate for name in OPERATORS]
    assert {each.source for each in chosen} <= {"portable", "composed"}
    assert "torch_npu" not in sys.modules


def test_the_formats_use_every_operator_between_them():
    any_weights = replace(SMALL, weight_operators=frozenset(OPERATORS), dispatched_tokens=8)
    layers = any_weights, FLOAT_CACHES, replace(SMALL, dcp_heads=None, dcp_size=1, ep_size=2)
    assert {each.name for shapes in layers for each in used_operators(shapes)} == OPERATORS.keys()


def test_the_released_names_are_still_operators():
    released = """rms_norm add_rms_norm rope write_rows write_main_c8 write_indexer_c8 select_topk
    select_topk_c8 sparse_attention sparse_attention_c8 partial_attention partial_attention_c8
    route_experts run_experts linear_w8a8 linear_w8a8_static run_experts_w8a8 run_experts_w4a8"""
    assert set(released.split()) <= OPERATORS.keys()


@pytest.mark.parametrize("chip", CHIPS)
def test_the_real_model_is_within_every_limit(chip):
    shapes = replace(OperatorShapes.typical(), ep_size=16, local_experts=16, expert_width=2048)
    uses = ((name, each.view(shapes)) for name, each in OPERATORS.items())
    assert [broken for use in uses for _, broken in trials(use, chip) if broken] == []


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("rope", "list"),
        ([["rope"]], "list"),
        (["rope", "select_top_k"], "no operator 'select_top_k'. Use 'select_topk'"),
        (["?"], "Use any of sparse_attention, "),
    ],
)
def test_a_bad_option_is_refused(make_config, value, message):
    with pytest.raises(ValueError, match=f"portable_operators in .*{message}"):
        make_config(additional_config={"portable_operators": value})


@pytest.mark.parametrize("chip", ["A2", "A3"])
@pytest.mark.parametrize(
    ("option", "given"),
    [
        ("--kv-cache-dtype", {"kv_cache_dtype": "fp8"}),
        ("indexer_kv_dtype", {"attention_config": {"indexer_kv_dtype": "fp8"}}),
    ],
)
def test_fp8_is_refused_before_950(make_config, monkeypatch, chip, option, given):
    monkeypatch.setattr(type(current_device()), "chip", lambda self: chip)
    with refused(option, f"{chip} has no fp8", "int8"):
        make_config(**given)


@pytest.mark.parametrize(
    ("tp", "pcp", "dcp", "ep", "expected"),
    [
        (1, 1, 1, False, (8, None, 16, 128)),
        (4, 1, 2, False, (2, 4, 16, 32)),
        (2, 2, 2, True, (4, 4, 4, 128)),
        (2, 2, 4, True, (4, 8, 4, 128)),
    ],
)
def test_shapes_are_one_ranks_share(make_config, tp, pcp, dcp, ep, expected):
    config = make_config(
        tensor_parallel_size=tp,
        prefill_context_parallel_size=pcp,
        decode_context_parallel_size=dcp,
        enable_expert_parallel=ep,
        kv_cache_dtype="int8",
    )
    shapes = layer_operators.operator_shapes(config)
    assert (shapes.heads, shapes.dcp_heads, shapes.local_experts, shapes.expert_width) == expected
    assert (shapes.main_c8, shapes.indexer_c8) == (torch.int8, None)
    assert shapes.routing == Routing(4, 4, 2, True)


def test_what_the_ranks_agreed_on_holds_after_vllm_fits_an_automatic_length(make_config):
    config = make_config(max_model_len=-1)
    agreed = layer_operators.operator_uses(config)
    config.model_config.max_model_len -= 128
    assert layer_operators.operator_uses(config) == agreed
