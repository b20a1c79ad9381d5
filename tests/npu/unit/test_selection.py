"""Which implementation serves each operator, and what the user is told about it."""

import copy
import functools
import logging
import subprocess
from collections import Counter
from dataclasses import replace
from logging.handlers import BufferingHandler
from types import SimpleNamespace

import pytest
import torch

from tests.dry_npu import card
from tests.ut.ops.ascend.calls import SMALL, SMALL_FP8, STOCK, probe_cases, spoil
from tests.vendor.rules import Card, VendorRefusal
from tests.vendor.session import STAND_INS
from vllm_ascend_sfa import operators as layer_operators
from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.log import logger
from vllm_ascend_sfa.ops import kernels, selection
from vllm_ascend_sfa.ops.cache_write import WRITE_MAIN_C8, write_main
from vllm_ascend_sfa.ops.catalogue import OPERATORS
from vllm_ascend_sfa.ops.limits import CHIPS
from vllm_ascend_sfa.ops.norm_rope import ROPE
from vllm_ascend_sfa.ops.probes import ProbeResult
from vllm_ascend_sfa.ops.selection import Selector
from vllm_ascend_sfa.settings.layers import layer_spec
from vllm_ascend_sfa.settings.parsed import Settings

NPU = torch.device("npu")
FLOAT_CACHES = replace(SMALL, main_c8=None, indexer_c8=None)
# The choices that these tests follow. Other families test their own limits.
FOLLOWED = """add_rms_norm rms_norm rope write_rows write_main_c8 write_indexer_c8 select_topk
select_topk_c8 sparse_attention sparse_attention_c8 partial_attention partial_attention_c8
route_experts run_experts"""
C8_OPERATORS = [name for name in FOLLOWED.split() if name.endswith("_c8")]


@pytest.fixture(autouse=True)
def only_the_followed_operators(monkeypatch):
    monkeypatch.setattr(selection, "used_operators", followed)


def followed(shapes):
    return [OPERATORS[name] for name in FOLLOWED.split() if OPERATORS[name].used(shapes)]


@pytest.fixture
def warnings():
    """warnings() -> what the plugin has warned about so far."""
    handler = BufferingHandler(capacity=1000)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    yield lambda: [record.getMessage() for record in handler.buffer]
    logger.removeHandler(handler)


def choose_operators(shapes, chip, gives_lse=True, forced=frozenset(), new_graph=None):
    with card.posing_as(chip if chip in CHIPS else "A3", gives_lse):
        return Selector(chip, NPU, forced).operators(shapes, new_graph)


def arguments_of(name, shapes=SMALL):
    return probe_cases(name, shapes, NPU)[-1].arguments


@pytest.fixture
def vendor_calls(monkeypatch):
    """How often each of the vendor's operators has run."""
    calls = Counter()

    def counted(name, stand_in, *arguments):
        calls[name] += 1
        return stand_in(*arguments)

    for name, stand_in in STAND_INS.items():
        monkeypatch.setitem(STAND_INS, name, functools.partial(counted, name, stand_in))
    return calls


@pytest.fixture
def package_dir(monkeypatch, tmp_path):
    """An installation in which no kernel is registered yet."""
    monkeypatch.setattr(torch.ops, "ascend_sfa", SimpleNamespace())
    monkeypatch.setattr(kernels, "PACKAGE_DIR", tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def config(make_config):
    return make_config(dtype="bfloat16", tensor_parallel_size=2, decode_context_parallel_size=2)


@pytest.fixture
def choosing_anew(monkeypatch):
    fresh = functools.cache(layer_operators._shared_selector.__wrapped__)
    monkeypatch.setattr(layer_operators, "_shared_selector", fresh)


def with_keys(config, **keys):
    changed = copy.copy(config)
    changed.additional_config = Settings(**keys)
    return changed


def fallbacks(operators):
    return [name for name, source in operators.sources.items() if source == "portable"]


@pytest.mark.parametrize("shapes", [SMALL, FLOAT_CACHES], ids=["int8", "float"])
def test_a_chip_gets_ascend_operators_quietly(vendor_calls, warnings, shapes):
    operators = choose_operators(shapes, "A3")
    assert set(operators.sources.values()) == {"ascend"}
    assert not operators.reasons and not warnings()
    assert set(vendor_calls) == {"npu_sparse_flash_attention"}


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
def test_an_unsupported_shape_falls_back_with_one_warning(warnings, chip, shapes, names, cause):
    operators = choose_operators(shapes, chip)
    assert fallbacks(operators) == list(operators.reasons) == names
    for name, warning in zip(names, warnings(), strict=True):
        assert f"{name} is portable" in warning and cause in warning
        with card.posing_as(chip), pytest.raises((VendorRefusal, RuntimeError)):
            STOCK[name](*arguments_of(name, shapes))


def test_fp8_on_950_runs_on_stock_operators_and_not_the_int8_kernels(vendor_calls, warnings):
    operators = choose_operators(replace(SMALL_FP8, indexer_c8=torch.int8), "950")
    assert not fallbacks(operators) and list(operators.reasons) == ["write_main_c8"]
    assert [("kernel takes only int8" in warning) for warning in warnings()] == [True]
    with card.posing_as("950"):
        latent, rope, slots, cache = arguments_of("write_main_c8", SMALL_FP8)
        vendor_calls.clear()
        write_main(operators, latent, rope, slots, (cache.view(4, 16, -1),))
    assert vendor_calls == {"npu_dynamic_quant": 1, "npu_scatter_nd_update_": 1}


def test_a_runtime_without_fp8_falls_back(monkeypatch):
    """The partial attention expands its rows, and so needs no fp8."""
    for name, stand_in in STAND_INS.items():
        monkeypatch.setitem(STAND_INS, name, lambda a, _, it=stand_in: it(a, Card("A3", True)))
    operators = choose_operators(SMALL_FP8, "950")
    assert fallbacks(operators) == C8_OPERATORS[:-1]
    assert all("the fp8 probe failed" in reason for reason in operators.reasons.values())


def test_attention_that_counts_padding_falls_back_only_under_a_window(monkeypatch):
    sound = STAND_INS["npu_kv_quant_sparse_flash_attention"]

    def counting_padding(arguments, card):
        arguments.sparse_indices = arguments.sparse_indices.clamp(min=0)
        return sound(arguments, card)

    windowed = replace(SMALL, windowed=True)
    assert fallbacks(choose_operators(windowed, "A3")) == ["select_topk_c8"]
    monkeypatch.setitem(STAND_INS, "npu_kv_quant_sparse_flash_attention", counting_padding)
    assert fallbacks(choose_operators(windowed, "A3")) == ["select_topk_c8", "sparse_attention_c8"]
    assert not fallbacks(choose_operators(SMALL, "A3"))


def test_too_many_experts_an_unknown_chip_or_fp8_before_950_fall_back():
    assert fallbacks(choose_operators(replace(SMALL, local_experts=1025), "A3")) == ["run_experts"]
    assert fallbacks(choose_operators(SMALL, "310P")) == [each.name for each in followed(SMALL)]
    assert fallbacks(choose_operators(SMALL_FP8, "A3")) == C8_OPERATORS


def test_an_unused_operator_is_neither_probed_nor_warned_about(vendor_calls, warnings):
    operators = choose_operators(replace(SMALL, dcp_heads=None), "A3")
    assert "partial_attention_c8" not in operators.sources
    assert not vendor_calls and not warnings()


@pytest.mark.parametrize(
    ("shapes", "name"), [(SMALL, "partial_attention_c8"), (FLOAT_CACHES, "partial_attention")]
)
def test_a_refused_lse_falls_back(warnings, shapes, name):
    operators = choose_operators(shapes, "A3", gives_lse=False)
    assert fallbacks(operators) == [name]
    assert warnings() == [f"Operator {name} is portable: {operators.reasons[name]}."]
    assert "only in training" in operators.reasons[name]


def test_an_lse_that_cannot_be_captured_falls_back():
    def refuse():
        raise RuntimeError("no capture")

    operators = choose_operators(SMALL, "A3", new_graph=refuse)
    assert fallbacks(operators) == ["partial_attention_c8"]
    assert "in a graph: RuntimeError: no capture" in operators.reasons["partial_attention_c8"]


def test_a_forced_operator_never_reaches_the_vendor(vendor_calls, warnings):
    forced = frozenset({"rope", "partial_attention_c8"})
    operators = choose_operators(SMALL, "A3", forced=forced)
    operators[ROPE](*arguments_of("rope"))
    assert set(fallbacks(operators)) == forced and not vendor_calls
    assert [("portable_operators" in warning) for warning in warnings()] == [True, True]


def test_without_the_kernels_stock_operators_write_and_say_so(package_dir, vendor_calls, warnings):
    operators = choose_operators(SMALL, "A3")
    assert not fallbacks(operators)
    assert list(operators.reasons) == ["write_main_c8", "write_indexer_c8"]
    assert [("kernels are not built" in warning) for warning in warnings()] == [True]
    latent, rope, slots, cache = arguments_of("write_main_c8")
    write_main(operators, latent, rope, slots, (cache.view(4, 16, -1),))
    assert vendor_calls["npu_scatter_nd_update_"] == 1


def test_a_broken_kernel_library_is_reported(package_dir, warnings):
    (package_dir / "_C.so").write_text("not a library")
    choose_operators(SMALL, "A3")
    assert [("_C.so failed to load" in warning) for warning in warnings()] == [True]


def test_the_kernel_library_is_loaded_from_the_package(package_dir):
    library = package_dir / "_C.abi3.so"
    compiler = ["g++", "-shared", "-x", "c++", "-o", library, "-"]
    subprocess.run(compiler, input="int nothing;", text=True, check=True)
    assert "lacks the kernels" in kernels.load_kernels()
    assert str(library) in torch.ops.loaded_libraries


def test_layers_share_one_choice_for_each_configuration(config, choosing_anew, warnings):
    configs = [config, with_keys(config, portable_operators=["rope"])]
    chosen = [layer_operators.operators_for(each) for each in configs * 2]
    assert [fallbacks(each) for each in chosen] == [[], ["rope"]] * 2
    assert len(warnings()) == 1


def test_only_layers_with_a_window_select_portably_and_each_warning_comes_once(
    config, choosing_anew, warnings
):
    windows = with_keys(config, max_attention_window=[64, 0, 128], portable_operators=["rope"])
    layers = None, *(layer_spec(windows, index) for index in range(3))
    chosen = [layer_operators.operators_for(windows, layer) for layer in layers]
    assert [fallbacks(each) for each in chosen] == [["rope"], ["rope", "select_topk"]] * 2
    _, warning = warnings()
    assert "select_topk is portable" in warning and "window" in warning


def test_a_kernel_that_fails_its_probe_gives_way_to_stock_operators(monkeypatch, warnings):
    spoil(monkeypatch, "write_main_c8", 0, lambda *arguments: None)
    operators = choose_operators(SMALL, "A3")
    assert operators.chosen(WRITE_MAIN_C8) is WRITE_MAIN_C8.candidates[1]
    (warning,) = warnings()
    assert "write_main_c8 takes more launches: the AscendC kernel's probe failed" in warning


def test_a_candidate_that_communicates_serves_only_after_the_ranks_agree(monkeypatch):
    monkeypatch.setitem(vars(ROPE.candidates[0]), "communicates", True)
    use = "rope", ROPE.view(SMALL)
    assert Selector("A3", NPU).choose(use).reason == "the ranks have not agreed on it"
    agreeing = Selector("A3", NPU)
    agreeing.agree([use], None, lambda probe: [probe()])
    assert agreeing.choose(use) == (ROPE.candidates[0], "")


def test_no_rank_runs_a_kernel_that_another_cannot_load(monkeypatch):
    spoil(monkeypatch, "write_main_c8", 0, lambda *arguments: pytest.fail("it was probed"))
    use, missing = (
        ("write_main_c8", WRITE_MAIN_C8.view(SMALL)),
        ProbeResult(False, "no", loaded=False),
    )
    selector = Selector("A3", NPU)
    selector.agree([use], None, lambda probe: [own := probe(), dict.fromkeys(own, missing)])
    assert selector.choose(use) == (WRITE_MAIN_C8.candidates[1], "no on rank 1")


def test_a_probe_that_leaves_the_npu_dead_stops_start_up(warnings):
    def choose():
        return Selector("A3", NPU).choose(("partial_attention", FLOAT_CACHES)).candidate

    # This leaves in memory a sum that was right.
    with card.refusing("SparseFlashAttention"):
        assert choose().source == "portable"
    with (
        card.refusing("SparseFlashAttention", then_drop_launches=True),
        pytest.raises(
            ConfigurationError, match=r"computes nothing.*SparseFlashAttention"
        ) as caught,
    ):
        choose()
    assert 'Add "partial_attention" to portable_operators' in str(caught.value)
    assert len(warnings()) == 1
