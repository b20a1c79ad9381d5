"""Which implementation serves each operator, and what the user is told about it."""

import copy
import functools
import logging
import subprocess
import sys
from dataclasses import replace
from logging.handlers import BufferingHandler
from types import SimpleNamespace

import pytest
import torch

from tests.kernels.host_library import register_host_kernels
from tests.ut.ops.ascend.calls import C8_OPERATORS, SMALL, SMALL_FP8, arguments_of, choose_operators
from tests.ut.options.refusal import refused
from tests.vendor import vendor_operators
from tests.vendor.rules import VendorRefusal
from tests.vendor.session import STAND_INS
from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.layers import operators as layer_operators
from vllm_ascend_sfa.log import logger
from vllm_ascend_sfa.ops.ascend import STOCK, kernels
from vllm_ascend_sfa.ops.ascend.limits import CHIPS, unsupported
from vllm_ascend_sfa.ops.contract import Routing
from vllm_ascend_sfa.ops.portable import PORTABLE
from vllm_ascend_sfa.ops.shapes import OperatorShapes
from vllm_ascend_sfa.options.operators import forced_portable
from vllm_ascend_sfa.quantization.schemes import EXPERT_OPERATORS, LINEAR_OPERATORS

FLOAT_CACHES = replace(SMALL, main_c8=None, indexer_c8=None)


@pytest.fixture
def warnings():
    """warnings() -> what the plugin has warned about so far."""
    handler = BufferingHandler(capacity=1000)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    yield lambda: [record.getMessage() for record in handler.buffer]
    logger.removeHandler(handler)


@pytest.fixture
def card():
    register_host_kernels()
    with vendor_operators() as torch_npu:
        yield torch_npu.card


@pytest.fixture
def package_dir(monkeypatch, tmp_path, card):
    """An installation in which no kernel is registered yet."""
    monkeypatch.setattr(torch.ops, "ascend_sfa", SimpleNamespace())
    monkeypatch.setattr(kernels, "PACKAGE_DIR", tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def config(make_config):
    return make_config(dtype="bfloat16", tensor_parallel_size=2, decode_context_parallel_size=2)


@pytest.fixture
def on_a3(monkeypatch, card):
    """Layers choose for an A3, and nothing that they chose is kept."""
    monkeypatch.setattr(type(current_device()), "chip", lambda self: "A3")
    for name in ("_choose", "_choose_one"):
        fresh = functools.cache(getattr(layer_operators, name).__wrapped__)
        monkeypatch.setattr(layer_operators, name, fresh)


def with_keys(config, **keys):
    changed = copy.copy(config)
    changed.additional_config = keys
    return changed


def fallbacks(operators):
    return [name for name, source in operators.sources.items() if source == "portable"]


def test_a_cpu_gets_portable_operators_quietly_and_without_torch_npu(warnings):
    operators = choose_operators(SMALL, None)
    assert fallbacks(operators) == SMALL.used_operators
    assert not warnings() and "torch_npu" not in sys.modules


@pytest.mark.parametrize("shapes", [SMALL, FLOAT_CACHES], ids=["int8", "float"])
def test_a_chip_gets_ascend_operators_quietly(card, warnings, shapes):
    operators = choose_operators(shapes, "A3")
    assert set(operators.sources.values()) == {"ascend"}
    assert not operators.reasons and not warnings()
    assert set(card.calls) == {"npu_sparse_flash_attention"}


def test_the_formats_use_every_operator_between_them():
    for_weights = {*LINEAR_OPERATORS.values(), *EXPERT_OPERATORS.values()}
    assert {*SMALL.used_operators, *FLOAT_CACHES.used_operators, *for_weights} == PORTABLE.keys()


@pytest.mark.parametrize("chip", CHIPS)
def test_the_real_model_is_within_every_limit(chip):
    assert not any(unsupported(name, OperatorShapes.typical(), chip) for name in PORTABLE)


@pytest.mark.parametrize(
    ("chip", "shapes", "names", "cause"),
    [
        ("A3", replace(SMALL, heads=3), ["sparse_attention_c8"], "head count of a rank is 3"),
        ("950", replace(SMALL, heads=3), ["sparse_attention_c8"], "head count of a rank is 3"),
        ("950", replace(FLOAT_CACHES, heads=3, dcp_heads=6), [], ""),
        ("950", replace(SMALL, heads=48), [], ""),
        ("A2", replace(SMALL, dcp_heads=6), ["partial_attention_c8"], "DCP group is 6"),
        ("A3", replace(SMALL, indexer_heads=65), ["select_topk_c8"], "index_n_heads is 65"),
        ("950", replace(SMALL, indexer_heads=12), ["select_topk_c8"], "index_n_heads is 12"),
        ("A3", replace(SMALL, top_k=3072, dcp_heads=None), ["select_topk_c8"], "index_topk"),
        ("A3", replace(FLOAT_CACHES, top_k=3072, dcp_heads=None), [], ""),
        ("A3", replace(FLOAT_CACHES, top_k=2049, dcp_heads=None), ["select_topk"], "index_topk"),
        ("A3", replace(SMALL, block_size=24), ["select_topk_c8", "sparse_attention_c8"], "block"),
        ("A3", replace(SMALL, num_experts=8), ["route_experts"], "group's size is 2"),
        ("A3", replace(SMALL, num_experts=2052), ["route_experts"], "padded to 32"),
        (
            "A3",
            replace(FLOAT_CACHES, dtype=torch.float32),
            ["rope", "select_topk", "sparse_attention", "partial_attention"],
            "the dtype is torch.float32",
        ),
    ],
)
def test_an_unsupported_shape_falls_back_with_one_warning(
    card, warnings, chip, shapes, names, cause
):
    card.chip = chip
    operators = choose_operators(shapes, chip)
    assert fallbacks(operators) == list(operators.reasons) == names
    for name, warning in zip(names, warnings(), strict=True):
        assert f"{name} is portable" in warning and cause in warning
        with pytest.raises(VendorRefusal):
            STOCK[name](*arguments_of(name, shapes))


def test_fp8_on_950_runs_on_stock_operators_and_never_reaches_the_int8_kernels(card, warnings):
    card.chip = "950"
    operators = choose_operators(replace(SMALL_FP8, indexer_c8=torch.int8), "950")
    assert not fallbacks(operators) and list(operators.reasons) == ["write_main_c8"]
    assert [("kernels write only int8" in warning) for warning in warnings()] == [True]
    card.calls.clear()
    latent, rope, slots, cache = arguments_of("write_main_c8", SMALL_FP8)
    operators.write_main(latent, rope, slots, (cache.view(4, 16, -1),))
    assert card.calls == {"npu_dynamic_quant": 1, "npu_scatter_nd_update_": 1}


def test_a_runtime_without_fp8_falls_back(card):
    """The stand-ins are an A3's. The partial attention expands its rows, and so needs no fp8."""
    operators = choose_operators(SMALL_FP8, "950")
    assert fallbacks(operators) == [name for name in C8_OPERATORS if "partial" not in name]
    assert all("the fp8 probe failed" in reason for reason in operators.reasons.values())


def test_attention_that_counts_padding_falls_back_only_under_a_window(card, monkeypatch):
    sound = STAND_INS["npu_kv_quant_sparse_flash_attention"]

    def counting_padding(arguments, card):
        arguments.sparse_indices = arguments.sparse_indices.clamp(min=0)
        return sound(arguments, card)

    windowed = replace(SMALL, windowed=True)
    assert fallbacks(choose_operators(windowed, "A3")) == ["select_topk_c8"]
    monkeypatch.setitem(STAND_INS, "npu_kv_quant_sparse_flash_attention", counting_padding)
    assert fallbacks(choose_operators(windowed, "A3")) == ["select_topk_c8", "sparse_attention_c8"]
    assert not fallbacks(choose_operators(SMALL, "A3"))


def test_too_many_experts_an_unknown_chip_or_fp8_before_950_fall_back(card):
    assert fallbacks(choose_operators(replace(SMALL, local_experts=1025), "A3")) == ["run_experts"]
    assert fallbacks(choose_operators(SMALL, "310P")) == SMALL.used_operators
    assert fallbacks(choose_operators(SMALL_FP8, "A3")) == C8_OPERATORS


def test_an_unused_operator_is_neither_probed_nor_warned_about(card, warnings):
    card.flat_view_lse = False
    operators = choose_operators(replace(SMALL, dcp_heads=None), "A3")
    assert "partial_attention_c8" not in operators.sources
    assert not card.calls and not warnings()


@pytest.mark.parametrize(
    ("shapes", "name"), [(SMALL, "partial_attention_c8"), (FLOAT_CACHES, "partial_attention")]
)
def test_a_refused_lse_falls_back(card, warnings, shapes, name):
    card.flat_view_lse = False
    operators = choose_operators(shapes, "A3")
    assert fallbacks(operators) == [name]
    assert warnings() == [f"Operator {name} is portable: {operators.reasons[name]}."]
    assert "only in training" in operators.reasons[name]


def test_an_lse_that_cannot_be_captured_falls_back(card):
    def refuse():
        raise RuntimeError("no capture")

    operators = choose_operators(SMALL, "A3", new_graph=refuse)
    assert fallbacks(operators) == ["partial_attention_c8"]
    assert "in a graph: RuntimeError: no capture" in operators.reasons["partial_attention_c8"]


def test_a_forced_operator_never_reaches_the_vendor(card, warnings):
    forced = frozenset({"rope", "partial_attention_c8"})
    operators = choose_operators(SMALL, "A3", forced=forced)
    operators.rope(*arguments_of("rope"))
    assert set(fallbacks(operators)) == forced and not card.calls
    assert [("portable_operators" in warning) for warning in warnings()] == [True, True]


def test_without_the_kernels_stock_operators_write_and_say_so(package_dir, card, warnings):
    operators = choose_operators(SMALL, "A3")
    assert not fallbacks(operators)
    assert list(operators.reasons) == ["write_main_c8", "write_indexer_c8"]
    assert [("kernels are not built" in warning) for warning in warnings()] == [True, True]
    latent, rope, slots, cache = arguments_of("write_main_c8")
    operators.write_main(latent, rope, slots, (cache.view(4, 16, -1),))
    assert card.calls["npu_scatter_nd_update_"] == 1


def test_a_broken_kernel_library_is_reported(package_dir, warnings):
    (package_dir / "_C.so").write_text("not a library")
    choose_operators(SMALL, "A3")
    assert [("_C.so failed to load" in warning) for warning in warnings()] == [True, True]


def test_the_kernel_library_is_loaded_from_the_package(package_dir):
    library = package_dir / "_C.abi3.so"
    compiler = ["g++", "-shared", "-x", "c++", "-o", library, "-"]
    subprocess.run(compiler, input="int nothing;", text=True, check=True)
    assert "lacks the kernels" in kernels.load_kernels()
    assert str(library) in torch.ops.loaded_libraries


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


def test_layers_share_one_choice_for_each_configuration(config, on_a3, warnings):
    configs = [config, with_keys(config, portable_operators=["rope"])]
    chosen = [layer_operators.operators_for(each) for each in configs * 2]
    assert [fallbacks(each) for each in chosen] == [[], ["rope"]] * 2
    assert len(warnings()) == 1


def test_only_layers_with_a_window_select_portably_and_each_warning_comes_once(
    config, on_a3, warnings
):
    windows = with_keys(config, max_attention_window=[64, 0, 128], portable_operators=["rope"])
    chosen = [layer_operators.operators_for(windows, layer) for layer in (None, 0, 1, 2)]
    assert [fallbacks(each) for each in chosen] == [["rope"], ["rope", "select_topk"]] * 2
    _, warning = warnings()
    assert "select_topk is portable" in warning and "window" in warning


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
