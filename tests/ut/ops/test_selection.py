"""The choice of operators, as far as it needs no NPU. tests/npu/unit/ has the rest."""

import copy
import sys
from dataclasses import replace

import pytest
import torch

from tests.ut.ops.ascend.calls import SMALL
from tests.ut.settings.refusal import refused
from vllm_ascend_sfa.checkpoint.schemes import EXPERT_OPERATORS, LINEAR_OPERATORS
from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.layers import operators as layer_operators
from vllm_ascend_sfa.log import logger
from vllm_ascend_sfa.ops.ascend.limits import CHIPS, unsupported
from vllm_ascend_sfa.ops.contract import Routing
from vllm_ascend_sfa.ops.portable import PORTABLE
from vllm_ascend_sfa.ops.selection import choose_operator
from vllm_ascend_sfa.ops.shapes import OperatorShapes
from vllm_ascend_sfa.settings.operators import forced_portable

FLOAT_CACHES = replace(SMALL, main_c8=None, indexer_c8=None)


@pytest.fixture(scope="module")
def config(make_config):
    return make_config(dtype="bfloat16", tensor_parallel_size=2, decode_context_parallel_size=2)


def with_keys(config, **keys):
    changed = copy.copy(config)
    changed.additional_config = keys
    return changed


def test_a_cpu_gets_portable_operators_quietly_and_without_torch_npu(monkeypatch):
    monkeypatch.setattr(logger, "warning", pytest.fail)
    chosen = [choose_operator(name, SMALL, None, torch.device("cpu")) for name in PORTABLE]
    assert {each.source for each in chosen} == {"portable"}
    assert "torch_npu" not in sys.modules


def test_the_formats_use_every_operator_between_them():
    for_weights = {*LINEAR_OPERATORS.values(), *EXPERT_OPERATORS.values()}
    assert {*SMALL.used_operators, *FLOAT_CACHES.used_operators, *for_weights} == PORTABLE.keys()


@pytest.mark.parametrize("chip", CHIPS)
def test_the_real_model_is_within_every_limit(chip):
    assert not any(unsupported(name, OperatorShapes.typical(), chip) for name in PORTABLE)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("rope", "not a list of names"),
        (None, "not a list of names"),
        ([["rope"]], "not a list of names"),
        (["rope", "select_top_k"], "no operator 'select_top_k'. Use 'select_topk'"),
        (["?"], "Use any of rms_norm, "),
    ],
)
def test_a_bad_option_is_refused(config, value, message):
    with pytest.raises(ConfigurationError, match=f"portable_operators in .*{message}"):
        forced_portable(with_keys(config, portable_operators=value))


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
