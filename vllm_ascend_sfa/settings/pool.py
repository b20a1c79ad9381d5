"""The options of the shared pool: its keys in --kv-transfer-config, and Mooncake's own file."""

import os
import secrets
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from vllm.distributed.mooncake_store import MooncakeStoreConfig, _parse_size

from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.settings.classes import parsed_as, unsupported
from vllm_ascend_sfa.settings.json_files import read_object

_PATH = "MOONCAKE_CONFIG_PATH"
_FLAG = "--kv-transfer-config"
# As in vllm-ascend, these take the place of the file's keys.
_VARIABLES = {
    "master_server_address": "MOONCAKE_MASTER",
    "global_segment_size": "MOONCAKE_GLOBAL_SEGMENT_SIZE",
}
# They would change what is stored, or where the caches are.
_REFUSED_KEYS = """use_layerwise custom_mem_pool enable_cross_layers_blocks store_chunk_size
    enable_group_semantics enable_store_tp_lcm store_tp_size prefill_tp_sizes"""
_SIZE = BeforeValidator(lambda value: _parse_size(value) if isinstance(value, str) else value)


class _Keys(BaseModel, strict=True):
    """vLLM reads these only once the weights are loaded, and takes "false" for true."""

    cache_prefix: str = ""
    enable_lookup: bool = True
    lookup_async: bool = False
    lookup_prefetch_limit: NonNegativeInt = 0
    lookup_prefetch_ttl_s: PositiveFloat = 1
    lookup_timeout_s: PositiveFloat = 1
    preferred_segment: Annotated[str, Field(pattern=r"\S")] | None = None
    save_decode_cache: bool = False


class _File(BaseModel, extra="allow"):
    master_server_address: Annotated[str, Field(min_length=1)]
    global_segment_size: Annotated[NonNegativeInt, _SIZE] = 2**30
    local_buffer_size: Annotated[PositiveInt, _SIZE] = 2**30
    metadata_server: Literal["P2PHANDSHAKE"] = "P2PHANDSHAKE"
    protocol: str | None = None
    tenant_id: str = "default"
    enable_offload: bool = False
    enable_ssd_offload: bool = False


READ_KEYS = f"{' '.join(_Keys.model_fields)} backend load_async"


def check_keys(keys: Mapping[str, Any]) -> list[str]:
    """Returns those of `READ_KEYS` whose value is ignored."""
    if str(backend := keys.get("backend", "mooncake")).lower() != "mooncake":
        raise unsupported(f"backend in {_FLAG}", f"the pool {backend!r}", 'Use "mooncake"')
    for key in _REFUSED_KEYS.split():
        if keys.get(key):
            raise unsupported(f"{key} in {_FLAG}", "this mode of the pool", "Leave it out")
    parsed_as(_Keys, keys, _FLAG)
    return [] if keys.get("load_async", True) is True else ["load_async"]


def with_own_socket(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The key names a local socket. Two engines with one name would get each other's hits."""
    return {**keys, "lookup_rpc_port": secrets.token_hex(4)}


def check_file() -> list[str]:
    """Returns the names of its keys that nothing reads."""
    return [f"{key} in {_PATH}" for key in _read_file().model_extra or ()]


def pool_config() -> MooncakeStoreConfig:
    """In the place of vLLM's reader, which knows neither vllm-ascend's variables nor defaults."""
    file = _read_file()
    config = MooncakeStoreConfig(
        metadata_server=file.metadata_server,
        master_server_address=file.master_server_address,
        protocol=current_device().mooncake_protocol,
        device_name="",
        mode="embedded" if file.global_segment_size else "standalone-store",
        global_segment_size=file.global_segment_size,
        local_buffer_size=file.local_buffer_size,
        tenant_id=file.tenant_id,
    )
    if uses_fabric_memory():
        config.local_buffer_size = 0  # it would take from the little memory that the fabric has
    return config


def uses_fabric_memory() -> bool:
    """Whether an A3 addresses the pool's memory directly."""
    is_on_cards = current_device().mooncake_protocol == "ascend"
    return is_on_cards and os.getenv("ASCEND_ENABLE_USE_FABRIC_MEM") == "1"


def _read_file() -> _File:
    remedy = 'Name a JSON file with the pool\'s "master_server_address"'
    if not (path := os.getenv(_PATH)):
        raise ConfigurationError(_PATH, "the pool needs it, and it is not set", remedy)
    try:
        given = read_object(path)
    except ConfigurationError as error:
        raise ConfigurationError(f"{_PATH} ({path})", error.args[1], remedy) from None
    given |= {key: os.environ[name] for key, name in _VARIABLES.items() if os.getenv(name)}
    file = parsed_as(_File, given, path)
    if file.protocol not in (None, protocol := current_device().mooncake_protocol):
        cause = f"this device's caches move over {protocol}, and not {file.protocol!r}"
        raise ConfigurationError(f"protocol in {path}", cause, "Leave it out")
    for key in ("enable_offload", "enable_ssd_offload"):
        if getattr(file, key):
            raise unsupported(f"{key} in {path}", "a pool on disk", "Leave it out")
    return file
