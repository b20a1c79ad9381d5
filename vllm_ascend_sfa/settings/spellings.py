"""Earlier spellings of today's flags. Everything else reads only the flags."""

import os

from pydantic import BaseModel
from vllm.config import VllmConfig

from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.models import model_dtype
from vllm_ascend_sfa.settings.declared_cache import follow_declaration, given_cache_dtype
from vllm_ascend_sfa.settings.formats import resolve_dtype
from vllm_ascend_sfa.settings.keys import Keys, is_on, refusal, validated
from vllm_ascend_sfa.settings.parsed import Settings
from vllm_ascend_sfa.settings.upstream_keys import (
    BOTH_C8,
    CACHE_DTYPE,
    FLASHCOMM,
    FLASHCOMM_VARIABLE,
    HIERARCHY,
    INDEXER_C8,
    MAIN_C8,
    MC2_ALGORITHM,
    OLD_DSA_CP,
)


class _OldSwitches(BaseModel):
    enable_sparse_c8: bool | None = None
    enable_sparse_sfa_c8: bool | None = None
    enable_sparse_li_c8: bool | None = None
    enable_sfa_cp: bool | None = None


def translate_spellings(settings: Settings, given: Keys, config: VllmConfig) -> Settings:
    old = validated(_OldSwitches, given, config)
    translated = [
        *_translate_caches(old, given.get(CACHE_DTYPE), config),
        *_translate_interleave(config),
    ]
    if old.enable_sfa_cp is not None:
        if given.get("enable_dsa_cp") is not None and settings.enable_dsa_cp != old.enable_sfa_cp:
            raise refusal(OLD_DSA_CP, "it disagrees with enable_dsa_cp", "Keep only one")
        settings = settings.model_copy(update={"enable_dsa_cp": old.enable_sfa_cp})
        translated.append(f"{OLD_DSA_CP} to enable_dsa_cp")
    settings = _translate_flashcomm(settings.noting(translated=translated), given)
    return _translate_hierarchy(settings, given)


def _translate_hierarchy(settings: Settings, given: Keys) -> Settings:
    asks = {
        HIERARCHY: is_on(given.get(HIERARCHY)),
        MC2_ALGORITHM: given.get(MC2_ALGORITHM) == "hierarchy",
    }
    return settings.model_copy(update={"hierarchical_network": any(asks.values())}).noting(
        translated=[
            f"{key} to a hierarchical network" for key, is_asked in asks.items() if is_asked
        ],
        ignored=[key for key, is_asked in asks.items() if key in given and not is_asked],
    )


def _translate_flashcomm(settings: Settings, given: Keys) -> Settings:
    """Both turn on one token split here. Only `enable_dsa_cp` can turn it off."""
    values = {FLASHCOMM: given.get(FLASHCOMM), FLASHCOMM_VARIABLE: os.getenv(FLASHCOMM_VARIABLE)}
    names = [name for name, value in values.items() if value is not None]
    if not names or not is_on(values[names[0]]):
        return settings.noting(ignored=names)
    if settings.enable_dsa_cp is False:
        notice = f"{names[0]} changes nothing, since enable_dsa_cp is false."
        return settings.noting(ignored=names, notices=[notice])
    settings = settings.model_copy(update={"enable_dsa_cp": True})
    return settings.noting(translated=[f"{names[0]} to enable_dsa_cp"], ignored=names[1:])


def _translate_caches(old: _OldSwitches, old_dtype: object, config: VllmConfig) -> list[str]:
    cache, attention = config.cache_config, config.attention_config
    dtype = model_dtype(config.model_config)
    translated = []

    def follow(key: str, flag: str, given: str, present: str) -> str:
        """`present` differs from a `given` auto where the checkpoint declares a type."""
        own, both = getattr(old, key), old.enable_sparse_c8
        if None not in (own, both) and own != both:
            cause = f"it disagrees with {BOTH_C8}, which sets both caches"
            raise refusal(key, cause, "Keep only one")
        key, wanted = (BOTH_C8, both) if own is None else (key, own)
        if wanted is None:
            return present
        word = str(wanted).lower()
        if (resolve_dtype(flag, present, dtype).itemsize == 1) != wanted:
            if given != "auto":
                raise refusal(key, f"{word} disagrees with {flag} {given}", "Keep only one")
            present = "int8" if wanted else "auto"
        translated.append(f"{key}={word} to {flag} {present}")
        return present

    given = given_cache_dtype(cache.cache_dtype)
    cache.cache_dtype = follow_declaration(given, config.model_config)
    if old_dtype not in (None, "auto"):
        name = str(old_dtype)
        resolve_dtype(f"{CACHE_DTYPE} in --additional-config", name, dtype)
        if given not in ("auto", name):
            cause = f"it disagrees with --kv-cache-dtype {given}"
            raise refusal(CACHE_DTYPE, cause, "Keep only one")
        given = cache.cache_dtype = name
        translated.append(f"{CACHE_DTYPE}={name} to --kv-cache-dtype {name}")
    cache.cache_dtype = follow(MAIN_C8, "--kv-cache-dtype", given, cache.cache_dtype)
    given = attention.indexer_kv_dtype
    attention.indexer_kv_dtype = follow(
        INDEXER_C8, "--attention-config.indexer_kv_dtype", given, given
    )
    return translated


def _translate_interleave(config: VllmConfig) -> list[str]:
    """vLLM reads the old flag only under a KV connector."""
    parallel = config.parallel_config
    old, new = parallel.dcp_kv_cache_interleave_size, parallel.cp_kv_cache_interleave_size
    if old == 1:
        return []
    old_flag, new_flag = f"--dcp-kv-cache-interleave-size {old}", "--cp-kv-cache-interleave-size"
    # vLLM clears this field when the new flag is given, so that an explicit 1 shows too.
    if new != old and (new != 1 or not parallel._allow_auto_resolve_cp_interleave_size):
        raise ConfigurationError(old_flag, f"it disagrees with {new_flag} {new}", "Keep only one")
    parallel.cp_kv_cache_interleave_size = old
    return [f"{old_flag} to {new_flag} {old}"]
