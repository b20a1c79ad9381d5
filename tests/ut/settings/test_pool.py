"""Mooncake's file, as vllm-ascend's users have written it."""

import json

import pytest

from tests.ut.settings.refusal import refused
from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.settings.pool import check_file, pool_config

MASTER = {"master_server_address": "192.0.2.1:50088"}


@pytest.fixture
def write(tmp_path, monkeypatch):
    path = tmp_path / "mooncake.json"
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(path))
    monkeypatch.setattr(type(current_device()), "mooncake_protocol", "ascend")
    return lambda keys, encoding="utf-8": path.write_text(json.dumps(keys), encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_of_upstreams_guide_is_read(write, encoding):
    hints = {"device_name": "", "preferred_segment": False, "prefer_alloc_in_same_node": True}
    keys = {"metadata_server": "P2PHANDSHAKE", "protocol": "ascend", "enable_ssd_offload": False}
    write(MASTER | keys | hints | {"global_segment_size": "3GB"}, encoding)
    config = pool_config()
    assert (config.master_server_address, config.protocol) == ("192.0.2.1:50088", "ascend")
    assert (config.global_segment_size, config.local_buffer_size) == (3 * 2**30, 2**30)
    assert check_file() == [f"{key} in MOONCAKE_CONFIG_PATH" for key in hints]


def test_upstreams_variables_come_before_the_file(write, monkeypatch):
    write(MASTER | {"global_segment_size": 5})
    monkeypatch.setenv("MOONCAKE_MASTER", "192.0.2.2:1")
    monkeypatch.setenv("MOONCAKE_GLOBAL_SEGMENT_SIZE", "2 mb")
    monkeypatch.setenv("ASCEND_ENABLE_USE_FABRIC_MEM", "1")
    config = pool_config()
    assert (config.master_server_address, config.protocol) == ("192.0.2.2:1", "ascend")
    assert (config.global_segment_size, config.local_buffer_size) == (2 * 2**20, 0)


@pytest.mark.parametrize(
    ("keys", "named", "cause"),
    [
        ({}, "master_server_address", "required"),
        ([], "MOONCAKE_CONFIG_PATH", "not a JSON object"),
        (MASTER | {"global_segment_size": "1TB"}, "global_segment_size", "Invalid format"),
        (MASTER | {"local_buffer_size": 0}, "local_buffer_size", "greater than 0"),
        (MASTER | {"metadata_server": "etcd://192.0.2.1"}, "metadata_server", "P2PHANDSHAKE"),
        (MASTER | {"protocol": "rdma"}, "protocol", "move over ascend"),
        (MASTER | {"enable_ssd_offload": True}, "enable_ssd_offload", "on disk"),
    ],
)
def test_a_file_that_cannot_work_is_refused(write, keys, named, cause):
    write(keys)
    with refused(named, cause, ""):
        check_file()


def test_a_missing_file_is_refused(write, monkeypatch):
    with refused("mooncake.json", "not a file", "master_server_address"):
        check_file()
    monkeypatch.delenv("MOONCAKE_CONFIG_PATH")
    with refused("MOONCAKE_CONFIG_PATH", "not set", "master_server_address"):
        check_file()
