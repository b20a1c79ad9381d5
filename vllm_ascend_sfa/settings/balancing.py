"""vLLM's expert load balancing (EPLB): vllm-ascend's spellings of it, and what can be served."""

import os
from typing import NamedTuple

from vllm.config import EPLBConfig, VllmConfig

from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.models import model_spec
from vllm_ascend_sfa.settings.keys import Keys, is_on, refusal
from vllm_ascend_sfa.settings.parsed import Settings

# The device's own process group, which is HCCL's on an NPU, and gloo through the host's memory.
DIRECT, STAGED = "torch_nccl", "torch_gloo"
_MOST_REDUNDANT = 1023  # vLLM's limit

# The keys of each setting, of which the first that is given counts. The second is that of 0.11.
_SWITCH = "eplb_config.dynamic_eplb", "dynamic_eplb"
_REDUNDANT = "eplb_config.num_redundant_experts", "init_redundancy_expert"
_COLLECTING = "eplb_config.expert_heat_collection_interval", "num_iterations_eplb_update"
_PLANNING = "eplb_config.algorithm_execution_interval", "num_wait_worker_iterations"
_POLICY = "eplb_config.eplb_policy_type", "eplb_policy_type"
_PHASE = "eplb_config.load_collection_phase", "eplb_config.eplb_heat_collection_stage"
_MAP_FILES = (
    "eplb_config.expert_map_path",
    "eplb_config.expert_map_record_path",
    "eplb_config.expert_placement_path",
    "expert_map_path",
    "expert_map_record_path",
)
BALANCING_KEYS = *_SWITCH, *_REDUNDANT, *_COLLECTING, *_PLANNING, *_POLICY, *_PHASE, *_MAP_FILES

# In vllm-ascend these only allow the keys to be used.
_VARIABLES = "DYNAMIC_EPLB", "EXPERT_MAP_RECORD"
_DEFAULT_COLLECTING, _DEFAULT_PLANNING = 600, 50


class _Count(NamedTuple):
    key: str | None  # None for vllm-ascend's default
    value: int


def with_balancing(settings: Settings, given: Keys, config: VllmConfig) -> Settings:
    """This also turns vllm-ascend's keys into the fields of `config`, and checks those."""
    for key in _MAP_FILES:
        if given.get(key):
            raise refusal(
                key,
                "vLLM's balancer neither reads nor writes maps of experts",
                "Leave it out, and use --enable-eplb, which finds a placement while serving",
            )
    switch = _first_given(_SWITCH, given)
    translated: dict[str, str] = {}
    notices = []
    if switch is not None and is_on(given[switch]):
        translated = _translate(switch, given, config)
    elif config.parallel_config.enable_eplb:
        translated = _translate_counts(given, config, with_defaults=False)
    if config.parallel_config.enable_eplb:
        _check(config)
        notices = _notices(given)
    elif any(is_on(os.getenv(name)) for name in _VARIABLES):
        notices = ["The experts are not balanced: that takes --enable-eplb, and no variable."]
    unused = [key for key in BALANCING_KEYS if key in given and key not in translated]
    return settings.noting(
        translated=[f"{key} to {flag}" for key, flag in translated.items()],
        ignored=[*unused, *(name for name in _VARIABLES if name in os.environ)],
        notices=notices,
    )


def _translate(switch: str, given: Keys, config: VllmConfig) -> dict[str, str]:
    """What each key has become."""
    parallel, eplb = config.parallel_config, config.parallel_config.eplb_config
    if not parallel.enable_expert_parallel or _ranks(config) == 1:
        raise refusal(
            switch,
            "experts can be balanced only where several ranks divide them",
            "Add --enable-expert-parallel with TP, PCP or DP, or leave the key out",
        )
    if not parallel.enable_eplb:
        parallel.enable_eplb, eplb.num_redundant_experts = True, _least_redundant(config)
    return {switch: "--enable-eplb"} | _translate_counts(given, config, with_defaults=True)


def _translate_counts(given: Keys, config: VllmConfig, with_defaults: bool) -> dict[str, str]:
    """vllm-ascend collects loads, and then waits for its planner."""
    eplb, least = config.parallel_config.eplb_config, _least_redundant(config)
    collecting = _count(_COLLECTING, given, _DEFAULT_COLLECTING, least=1)
    planning = _count(_PLANNING, given, _DEFAULT_PLANNING)
    cycle = _Count(planning.key or collecting.key, collecting.value + planning.value)
    translated = {}
    for field, default, (key, value) in (
        ("num_redundant_experts", least, _count(_REDUNDANT, given, least)),
        ("step_interval", EPLBConfig().step_interval, cycle),
        ("window_size", EPLBConfig().window_size, collecting),
    ):
        if key is None and not with_defaults:
            continue
        if (own := getattr(eplb, field)) in (default, 0):
            setattr(eplb, field, value)
        elif key is not None and own != value:
            raise refusal(key, f"it disagrees with {field} {own} in --eplb-config", "Keep only one")
        if key is not None:
            translated[key] = f"--eplb-config.{field} {value}"
    return translated


def _check(config: VllmConfig) -> None:
    eplb, ranks = config.parallel_config.eplb_config, _ranks(config)
    if eplb.policy not in (None, "default"):
        raise _refusal("policy", f"{eplb.policy!r} is not vLLM's one policy", "Leave it out")
    if eplb.communicator not in (None, DIRECT, STAGED):
        raise _refusal(
            "communicator",
            f"{eplb.communicator!r} cannot move weights between NPUs",
            f"Leave it out, for HCCL, or use {STAGED!r}",
        )
    eplb.policy, eplb.communicator = "default", eplb.communicator or DIRECT

    experts, redundant = model_spec(config).num_experts, eplb.num_redundant_experts
    if (experts + redundant) % ranks:
        least = _least_redundant(config)
        raise _refusal(
            "num_redundant_experts",
            f"{ranks} ranks cannot divide {experts} experts and {redundant} redundant ones evenly",
            f"Use one of {least}, {least + ranks}, {least + 2 * ranks}, ...",
        )
    for field in ("num_redundant_experts", "draft_num_redundant_experts"):
        if (count := getattr(eplb, field) or 0) > _MOST_REDUNDANT:
            raise _refusal(field, f"{count} is more than vLLM's {_MOST_REDUNDANT}", "Use fewer")
    if config.speculative_config is not None:
        # This gives the draft its redundant experts. vLLM ran it before any translation.
        config.speculative_config._verify_draft_eplb_config()


def _notices(given: Keys) -> list[str]:
    notices = []
    if key := _first_given(_POLICY, given):
        notices.append(f"Experts are placed by vLLM's policy, whatever {key} says.")
    if (key := _first_given(_PHASE, given)) and given[key] != "all":
        notices.append(f"Prefills and decodes both count as load, whatever {key} says.")
    return notices


def _least_redundant(config: VllmConfig) -> int:
    return -model_spec(config).num_experts % _ranks(config)


def _ranks(config: VllmConfig) -> int:
    parallel = config.parallel_config
    holders = parallel.data_parallel_size * parallel.prefill_context_parallel_size
    return holders * parallel.tensor_parallel_size


def _first_given(keys: tuple[str, ...], given: Keys) -> str | None:
    return next((key for key in keys if given.get(key) is not None), None)


def _count(keys: tuple[str, ...], given: Keys, default: int, least: int = 0) -> _Count:
    if (key := _first_given(keys, given)) is None:
        return _Count(None, default)
    if type(value := given[key]) is not int or value < least:
        raise refusal(key, f"{value!r} is not a count", f"Use a whole number from {least} on")
    return _Count(key, value)


def _refusal(field: str, cause: str, remedy: str) -> ConfigurationError:
    return ConfigurationError(f"{field} in --eplb-config", cause, remedy)
