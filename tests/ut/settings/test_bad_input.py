"""Wrong options and files: each is refused in one line, or read as its clean form is."""

import codecs
import json
import logging
import sys
from contextlib import contextmanager
from copy import copy
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from tests.checkpoints import DESCRIPTION, FP8_CONFIG
from tests.launch import CONFIGS
from tests.ut.settings.refusal import refused
from vllm_ascend_sfa.checkpoint.checkpoint import Checkpoint, Fp8Blocks, ModelSlim
from vllm_ascend_sfa.checkpoint.files import INDEX, weight_files
from vllm_ascend_sfa.checkpoint.manifest import Manifest
from vllm_ascend_sfa.errors import ConfigurationError, omit_tracebacks_of_refusals
from vllm_ascend_sfa.log import logger
from vllm_ascend_sfa.models import ModelSpec
from vllm_ascend_sfa.settings import configure, hints, keys, upstream_keys
from vllm_ascend_sfa.settings.declared_cache import follow_declaration, settle_cache_dtype
from vllm_ascend_sfa.settings.json_files import read_object
from vllm_ascend_sfa.settings.model import check_model, read_model_config
from vllm_ascend_sfa.tools.plan.card import Card
from vllm_ascend_sfa.tools.tiny_model.model import TinyModel

CONFIG = TinyModel("glm_moe_dsa", mtp=True).config
TEXT = json.dumps(CONFIG, indent=2)
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=100)

WORDS = st.sampled_from(["", "rope", "true", "FS", "shared", "W8A8", "fp8", "a\nb", "x" * 5000])
SCALARS = st.none() | st.booleans() | st.integers(-2, 20) | st.integers() | st.floats() | WORDS
VALUES = SCALARS | st.lists(SCALARS | st.just([]), max_size=3) | st.dictionaries(WORDS, SCALARS)


def objects(names, values=VALUES):
    return st.dictionaries(st.sampled_from(list(names)), values, min_size=1, max_size=2)


@contextmanager
def accepted_or_refused_in_one_line():
    try:
        yield
    except ConfigurationError as error:
        (line,) = str(error).splitlines()
        assert len(line) < 1300


@pytest.fixture
def from_file(make_config, tmp_path):
    def make(content, **engine_args):
        (tmp_path / "config.json").write_bytes(content)
        return make_config(tmp_path, **engine_args)

    return make


@pytest.fixture(scope="module")
def glm(make_config, checkpoint):
    return make_config(checkpoint("glm_moe_dsa"))


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("enable_dsa_cp", "ture", "not a boolean"),
        ("enable_sparse_c8", 8, "not a boolean"),
        ("max_attention_window", "4096", "window sizes"),
        ("max_attention_window", [128.5], "window sizes"),
        ("max_attention_window", [], "window sizes"),
        ("indexer_kv_dtype_layers", 1, "this model's layers"),
        ("indexer_kv_dtype_layers", [3], "this model's layers"),
        ("indexer_kv_dtype_layers", [1], "no 8-bit type"),
        ("portable_operators", "rope", "list of names"),
        ("portable_operators", ["ropes"], "no operator"),
    ],
)
def test_a_wrong_type_range_or_combination_is_named(make_config, key, value, cause):
    with refused(key, cause, ""):
        make_config(additional_config={key: value})


KEYS = (*keys.KEYS, *hints.HINTS, *upstream_keys.TRANSLATED)


@SEEDED
@given(
    objects([*KEYS, "rot_path", "layer_sharding", "scheduler_config", "dynamic_eplb", "a\nb"])
    | VALUES
)
def test_any_additional_config(glm, extra):
    config = copy(glm)
    config.cache_config, config.attention_config = (
        copy(glm.cache_config),
        copy(glm.attention_config),
    )
    config.additional_config = extra
    with accepted_or_refused_in_one_line():
        configure(config)


QUANTIZATION_KEYS = ("quant_method", "weight_block_size", "modules_to_not_convert", "quantization")
QUANTIZATION_KEYS += ("ignored_layers", "kv_cache_scheme", "kv_cache_quant_algo")
QUANTIZATIONS = objects(QUANTIZATION_KEYS).map(lambda changes: FP8_CONFIG | changes)
MODEL_KEYS = sorted({*CONFIG, "index_topk_pattern", "quantization_config"} - {"architectures"})


@settings(SEEDED, max_examples=300)
@given(objects(MODEL_KEYS) | objects(["quantization_config"], QUANTIZATIONS))
def test_any_value_in_the_model_config(glm, changes):
    model = copy(glm.model_config)
    model.hf_config = model.hf_text_config = config = copy(model.hf_config)
    vars(config).update(changes)
    with accepted_or_refused_in_one_line():
        check_model(model)
        follow_declaration(settle_cache_dtype("auto", model), model)
        saved = getattr(config, "quantization_config", None) or {}
        checkpoint = Fp8Blocks.from_config(saved) if Fp8Blocks.matches(saved) else Checkpoint()
        Manifest(ModelSpec.of(config), checkpoint)


DESCRIBED = [f"model.layers.1.self_attn.{name}" for name in ("o_proj.weight", "indexer.quant_type")]
DESCRIBED += ["group_size", "is_rot_used", "lm_head.weight", ".weight"]
DESCRIBED += [f"model.layers.{'9' * 5000}.self_attn.indexer.quant_type"]


@SEEDED
@given(objects(DESCRIBED))
def test_any_value_in_the_description(glm, changes):
    model = ModelSpec.of(glm.model_config.hf_config)
    floats = dict.fromkeys(Manifest(model, Checkpoint()).tensors, "FLOAT")
    with accepted_or_refused_in_one_line():
        Manifest(model, ModelSlim.from_description(floats | changes))


@SEEDED
@given(st.integers(0, len(TEXT) - 1), st.binary(max_size=4), st.booleans())
def test_any_cut_or_splice_of_a_file(tmp_path_factory, place, inserted, is_cut):
    path, content = tmp_path_factory.getbasetemp() / "spliced.json", TEXT.encode()
    path.write_bytes(content[:place] + (b"" if is_cut else inserted + content[place:]))
    with accepted_or_refused_in_one_line():
        assert isinstance(read_object(path), dict) and not is_cut


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
        json.dumps(dict(reversed(CONFIG.items())), indent="\t", separators=(" ,", " : ")).encode(),
    ],
    ids=["Notepad", "PowerShell", "other order and spacing"],
)
def test_config_json_as_people_save_it(from_file, content):
    config = from_file(content).model_config.hf_config
    assert {key: getattr(config, key) for key in CONFIG if key != "dtype"} == {
        key: value for key, value in CONFIG.items() if key != "dtype"
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT[:200], "not JSON ("),
        ("", "not JSON"),
        ("[" * 10**4, "not JSON"),
        ('{"notes": ' + "[" * 600 + "]" * 600 + "}", "more than 32 deep"),
        ("[]", "object"),
    ],
    ids=["cut short", "empty", "nested without end", "nested 600 deep", "a list"],
)
def test_a_damaged_config_json_is_named(from_file, content, cause):
    with refused("config.json", cause, "Use the file"):
        from_file(content.encode())


@pytest.mark.parametrize(("name", "mib"), [("config.json", 1), (DESCRIPTION, 128)])
def test_a_file_past_the_size_limit_is_not_read(make_config, tmp_path, name, mib):
    (tmp_path / "config.json").write_text(TEXT)
    with (tmp_path / name).open("ab") as file:
        file.truncate(mib * 2**20 + 1)
    with refused(name, f"larger than {mib} MiB", "Use the file"):
        make_config(tmp_path)


def test_config_json_may_list_many_modules_but_not_hold_values_without_end(from_file):
    names = [f"model.layers.{n // 768}.mlp.experts.{n % 768}.down_proj" for n in range(10_000)]
    saved = CONFIG | {"quantization_config": FP8_CONFIG | {"modules_to_not_convert": names}}
    saved["n_routed_experts"] = 768
    config = from_file(json.dumps(saved | {"num_hidden_layers": 1}, indent=4).encode())
    assert config.quant_config.checkpoint.unconverted == set(names)
    with refused("config.json", "more than 20,000 values", "Use the file"):
        from_file(json.dumps(CONFIG | {"padding": [[]] * 10_000}).encode())


@pytest.mark.parametrize("name", [DESCRIPTION, "generation_config.json"])
def test_a_link_to_nothing_is_not_taken_for_an_absent_file(from_file, tmp_path, name):
    (tmp_path / name).symlink_to("../blobs/lost")
    with refused(name, "link to ../blobs/lost", "download"):
        from_file(TEXT.encode())


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("num_hidden_layers", 10**12, "from 1 to 512"),
        ("index_topk", "96", "whole number"),
        ("index_topk_pattern", "FFXF", "'F' or 'S'"),
        ("q_lora_rank", None, "whole number"),
        ("n_group", 3, "equal groups"),
        ("topk_group", 2, "at most n_group"),
        ("num_experts_per_tok", 17, "16 experts"),
        ("rms_norm_eps", -1e-6, "from 1e-20 to 0.1"),
        ("indexer_rope_interleave", "false", "true or false"),
        ("is_causal", False, "not true"),
        ("eos_token_id", [1, -2], "a list of them"),
        ("head_dtype", "x", "a float type"),
        ("rope_parameters", 10_000, "an object"),
    ],
)
def test_impossible_values_in_config_json_are_named(from_file, key, value, cause):
    with refused(f"{key} in", cause, "published") as error:
        from_file(json.dumps(CONFIG | {key: value}).encode())
    assert "config.json: " in str(error.value)


def numbers_in(settings, path=()):
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from numbers_in(value, (*path, key))
        elif type(value) in (int, float):
            yield (*path, key)


@pytest.mark.parametrize("model", ["deepseek-v3.2", "glm-5", "glm-5.2"])
def test_every_number_of_the_real_configs_has_a_range(tmp_path, model):
    text, path = (CONFIGS / model / "config.json").read_text(), tmp_path / "config.json"
    keys = list(numbers_in(json.loads(text)))
    assert len(keys) > 20
    for (*outer, key), value in product(keys, (-1, 1e30, float("nan"), "1", True)):
        saved = json.loads(text)
        (saved[outer[0]] if outer else saved)[key] = value
        path.write_text(json.dumps(saved))
        with refused(f"{'.'.join((*outer, key))} in {path}", f"it is {value!r}", "published"):
            read_model_config(path)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("rope_type", "linear", "'default' or 'yarn'"),
        ("factor", None, "from 1 to"),
        ("factor", 5000.0, "at most 4096"),
        ("beta_slow", 33.0, "at most beta_fast"),
        ("partial_rotary_factor", 0.5, "not 1"),
        ("attention_factor", 1.0, "not None"),
        ("truncate", False, "not True"),
    ],
)
def test_rope_that_vllm_would_not_follow_is_refused(from_file, key, value, cause):
    with refused(f"rope_parameters.{key}", cause, "published"):
        from_file(json.dumps(CONFIG | {"rope_parameters": YARN | {key: value}}).encode())


def test_overrides_are_checked_too(make_config):
    with refused("index_topk in config.json or --hf-overrides", "it is 0", "published"):
        make_config(hf_overrides={"index_topk": 0})


@pytest.mark.parametrize("load_format", ["pt", "npcache"])
def test_loaders_of_pickles_are_refused(make_config, load_format):
    with refused(f"--load-format {load_format}", "pickles", "Leave it out"):
        make_config(load_format=load_format)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.pt"])
def test_weights_in_a_pickle_are_refused(tmp_path, name):
    torch.save({"lm_head.weight": torch.ones(1)}, tmp_path / name)
    with refused(name, "never loads pickles", "Convert"):
        weight_files(tmp_path)


@pytest.mark.parametrize("kept", [0, 5, 1000, -1])
def test_a_weight_file_that_is_cut_short_is_named(checkpoint, tmp_path, kept):
    whole, path = (checkpoint() / "model.safetensors").read_bytes(), tmp_path / "a.safetensors"
    (tmp_path / "._a.safetensors").write_bytes(b"what macOS leaves on a foreign disk")
    path.write_bytes(whole)
    weight_files(tmp_path)
    path.write_bytes(whole[:kept])
    with refused(str(path), "not a whole safetensors file", "Download it again"):
        weight_files(tmp_path)


def test_two_files_may_repeat_a_tensor_but_not_disagree_on_it(tmp_path):
    for name, value in (("a", 1.0), ("b", 1.0)):
        save_file({"x": torch.tensor(value)}, tmp_path / f"{name}.safetensors")
    assert len(weight_files(tmp_path)) == 2
    save_file({"x": torch.tensor(2.0)}, tmp_path / "c.safetensors")
    with refused("x", "a.safetensors and c.safetensors", "outdated"):
        weight_files(tmp_path)


def test_the_index_of_the_weights_as_people_save_it(tmp_path):
    for name, value in (("new", 1.0), ("old", 2.0)):
        save_file({"x": torch.tensor(value)}, tmp_path / f"{name}.safetensors")
    text = json.dumps({"weight_map": {"x": "new.safetensors"}}, indent=1)
    (tmp_path / INDEX).write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert weight_files(tmp_path) == [tmp_path / "new.safetensors"]
    for damaged, named, cause in (
        (text[:-3], INDEX, "not JSON"),
        ("{}", INDEX, "weight_map"),
        (text.replace("new", "../new"), INDEX, "outside"),
        (text.replace("new", "lost"), "lost.safetensors", "is missing"),
    ):
        (tmp_path / INDEX).write_text(damaged)
        with refused(named, cause, ""):
            weight_files(tmp_path)


def test_modelslims_index_demands_its_shards_and_hides_no_other_file(tmp_path):
    files = [tmp_path / f"{name}.safetensors" for name in ("one", "rot", "two")]
    for path in files:
        save_file({path.stem: torch.ones(1)}, path)
    listing = {"weight_map": {name: f"{name}.safetensors" for name in ("one", "two")}}
    index = tmp_path / "quant_model_weights.safetensors.index.json"
    index.write_text(json.dumps(listing))
    assert weight_files(tmp_path) == files
    files[2].unlink()
    with refused("two.safetensors", f"missing, and {index.name} lists it", "Download"):
        weight_files(tmp_path)
    (tmp_path / INDEX).symlink_to("lost")
    with refused(INDEX, "link to lost", "download"):
        weight_files(tmp_path)


def test_generation_config_json_as_people_save_it(from_file, tmp_path):
    path, text = tmp_path / "generation_config.json", json.dumps({"do_sample": True, "top_p": 0.95})
    path.write_bytes(codecs.BOM_UTF8 + text.encode())
    assert from_file(TEXT.encode()).model_config.get_diff_sampling_param() == {"top_p": 0.95}
    path.write_text(text[:-2])
    with refused(path.name, "not JSON", "Use the file"):
        from_file(TEXT.encode()).model_config.get_diff_sampling_param()


@SEEDED
@given(st.lists(st.sampled_from(["A2", "950", ":", " ", "0", "64", ".5", "GiB", "m", "\n", "٣"])))
def test_any_card_is_read_or_refused(parts):
    with accepted_or_refused_in_one_line():
        assert Card.parse("".join(parts)).memory > 0


def test_only_refusals_lose_their_traceback(make_config, monkeypatch, capsys, caplog):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    omit_tracebacks_of_refusals()

    def printed(level, **flags):
        with pytest.raises(ValueError) as caught:
            make_config(**flags)
        capsys.readouterr()
        with caplog.at_level(level, logger.name):
            sys.excepthook(caught.type, caught.value, caught.tb)
        return capsys.readouterr().err.splitlines()

    (line,) = printed(logging.INFO, block_size=24)
    assert line.startswith("vllm-ascend-sfa: --block-size 24: ")
    assert printed(logging.DEBUG, block_size=24)[0].startswith("Traceback")
    assert printed(logging.INFO, dtype="float7")[0].startswith("Traceback")
