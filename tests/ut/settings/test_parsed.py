"""The plugin's keys become one frozen value, which every copy of a configuration carries."""

import pickle

import pytest
from vllm.config import replace

from vllm_ascend_sfa.runner.report import CacheSummary, table_rows
from vllm_ascend_sfa.settings.parsed import add_notice, settings_of

MLAPO, NZ = "VLLM_ASCEND_ENABLE_MLAPO", "VLLM_ASCEND_ENABLE_NZ"
OVERLAP = "multistream_overlap_shared_expert"


def hints(config):
    settings = settings_of(config)
    return settings.enable_mlapo, settings.weight_nz_mode, getattr(settings, OVERLAP)


def test_workers_and_drafts_get_the_value_that_was_parsed(make_config, monkeypatch):
    keys = {"enable_dsa_cp": "True", "max_attention_window": [128, 0, 4096], "refresh": True}
    config = make_config(additional_config=keys, tensor_parallel_size=2)
    settings = settings_of(config)
    assert settings.enable_dsa_cp is True and settings.ignored == ("refresh",)
    assert [settings.window(layer, 2048) for layer in range(4)] == [128, None, None, 128]
    with pytest.raises(ValueError, match="frozen"):
        settings.enable_dsa_cp = False

    monkeypatch.setenv(NZ, "2")  # as on a host with another environment
    assert settings_of(replace(pickle.loads(pickle.dumps(config)))) == settings


def test_vllms_hash_follows_the_keys_and_not_the_table(make_config):
    config = make_config(additional_config={"portable_operators": ["rope"]})
    before = config.compile_factors()["additional"]
    add_notice(config, "A note.")
    assert config.compile_factors()["additional"] == before
    assert before["portable_operators"] == ["rope"]


def test_vllms_server_info_shows_the_settings(make_config):
    from vllm.entrypoints.serve.dev.server_info.api_router import PydanticVllmConfig

    config = make_config(additional_config={"portable_operators": ["rope"]})
    shown = PydanticVllmConfig.dump_python(config, mode="json", fallback=str)
    assert shown["additional_config"]["portable_operators"] == ["rope"]


def test_a_notice_stands_once_in_the_table(make_config):
    config = make_config()
    for _ in range(2):
        add_notice(config, "A note.")
    stages = [[CacheSummary("main", 0, "float32", 2304, None, 2304.0)]]
    assert table_rows(config, "cpu", stages, []).count(("note", "A note.")) == 1


@pytest.mark.parametrize(
    ("keys", "variables", "expected", "ignored"),
    [
        ({}, {}, (None, None, None), ()),
        ({"enable_mlapo": "False", "weight_nz_mode": 2, OVERLAP: 1}, {}, (False, 2, True), ()),
        ({}, {MLAPO: "1", NZ: "0"}, (True, 0, None), ()),
        ({"weight_nz_mode": 0}, {NZ: "2"}, (None, 0, None), (NZ,)),
    ],
    ids=["unset", "keys", "variables", "a key wins"],
)
def test_hints_come_from_keys_or_variables(
    make_config, monkeypatch, keys, variables, expected, ignored
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    config = make_config(additional_config=keys, fail_on_environ_validation=True)
    assert (hints(config), settings_of(config).ignored) == (expected, ignored)


def test_a_hint_with_a_wrong_value_gets_a_notice_and_the_default(make_config, monkeypatch):
    monkeypatch.setenv(MLAPO, "maybe")
    config = make_config(additional_config={"weight_nz_mode": 3})
    assert hints(config) == (None, None, None)
    assert settings_of(config).notices == (
        f"{MLAPO} takes only true or false.",
        "weight_nz_mode takes only 0, 1 or 2.",
    )
