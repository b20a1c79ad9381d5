"""The options of offload to host memory."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, StrictBool
from vllm import envs
from vllm.config import KVTransferConfig, VllmConfig

from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.settings.classes import parsed_as, unsupported

CONNECTOR, MODULE = "OffloadingConnector", "vllm_ascend_sfa.transfer.offload"
# On the device, for each direction. It holds 3 blocks of DeepSeek-V3.2's main cache in bf16.
BUFFER_BYTES = 32 * 2**20
_SIZE_FLAG = "--kv-offloading-size"
_SPEC = "CPUOffloadingSpec"


class _Keys(BaseModel):
    """vLLM reads these only once the weights are loaded."""

    cpu_bytes_to_use: Annotated[float, Field(ge=1, allow_inf_nan=False)]
    block_size: PositiveInt | None = None
    blocks_per_chunk: PositiveInt | None = None
    eviction_policy: str = "lru"
    cache_policy_module_path: str | None = None
    offload_prompt_only: StrictBool = True
    self_describing_kv_events: StrictBool = False
    store_threshold: NonNegativeInt = 0
    max_tracker_size: PositiveInt = 1
    access_mode: Literal["read", "write", "readwrite"] | None = None


READ_KEYS = f"{' '.join(_Keys.model_fields)} spec_name sync_load_budget_bytes"


def translate_size(config: VllmConfig) -> None:
    """vLLM does this too, but after the plugin's checks, and over any other connector."""
    if (size := config.cache_config.kv_offloading_size) is None:
        return
    if not 0 < size < float("inf"):
        cause = "it is not a positive number of GiB"
        raise ConfigurationError(f"{_SIZE_FLAG} {size:g}", cause, "Leave it out, for no offload")
    if envs.VLLM_USE_SIMPLE_KV_OFFLOAD:
        raise unsupported("VLLM_USE_SIMPLE_KV_OFFLOAD", "SimpleCPUOffloadConnector", "Unset it")
    transfer = config.kv_transfer_config = config.kv_transfer_config or KVTransferConfig()
    if transfer.kv_connector not in (None, CONNECTOR):
        raise ConfigurationError(
            _SIZE_FLAG,
            f"vLLM would put it in the place of {transfer.kv_connector}",
            f"Leave it out, and list {CONNECTOR} with cpu_bytes_to_use in a MultiConnector",
        )
    transfer.kv_connector, transfer.kv_role = CONNECTOR, "kv_both"
    transfer.kv_connector_extra_config["cpu_bytes_to_use"] = size * 2**30


def check_keys(keys: Mapping[str, Any], config: VllmConfig) -> None:
    if (spec := keys.get("spec_name", _SPEC)) != _SPEC:
        raise unsupported(_option("spec_name"), f"offload with {spec}", "Leave it out")
    if keys.get("canonical_layout"):
        raise unsupported(_option("canonical_layout"), "this layout on the host", "Leave it out")
    parsed = parsed_as(_Keys, keys, "--kv-transfer-config")
    if parsed.cache_policy_module_path is None and parsed.eviction_policy not in ("lru", "arc"):
        cause = f"vLLM has no policy {parsed.eviction_policy!r}"
        raise ConfigurationError(_option("eviction_policy"), cause, 'Use "lru" or "arc"')
    if isinstance(keys["cpu_bytes_to_use"], str) and not keys["cpu_bytes_to_use"].isdigit():
        cause = "vLLM reads only whole numbers from text"
        raise ConfigurationError(_option("cpu_bytes_to_use"), cause, "Leave out the quotes")
    block = config.cache_config.block_size * config.parallel_config.decode_context_parallel_size
    if parsed.block_size and (parsed.block_size % block or parsed.blocks_per_chunk):
        raise ConfigurationError(
            _option("block_size"),
            f"it must be a multiple of {block} positions, and excludes blocks_per_chunk",
            "Give only blocks_per_chunk",
        )


def check_room(chunks: int, chunk_bytes: int) -> None:
    if not chunks:
        raise ConfigurationError(
            _SIZE_FLAG,
            f"the least that can be offloaded takes {chunk_bytes / 2**30:.3g} GiB over all ranks",
            "Raise it, or cpu_bytes_to_use",
        )


def buffer_bytes(config: VllmConfig) -> int:
    """What offload takes of a rank's device memory."""
    transfer = config.kv_transfer_config
    return 2 * BUFFER_BYTES if transfer and transfer.has_connector(CONNECTOR) else 0


def _option(key: str) -> str:
    return f"{key} in --kv-transfer-config"
