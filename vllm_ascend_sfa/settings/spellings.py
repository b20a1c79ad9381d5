"""Earlier spellings of today's flags. Everything else reads only the flags."""

from vllm.config import VllmConfig

from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.settings.additional import refusal, switch
from vllm_ascend_sfa.settings.formats import resolve_dtype
from vllm_ascend_sfa.settings.record import option_record
from vllm_ascend_sfa.settings.upstream_keys import (
    BOTH_C8,
    CACHE_DTYPE,
    INDEXER_C8,
    MAIN_C8,
    OLD_DSA_CP,
)


def translate_spellings(config: VllmConfig) -> None:
    cache, attention = config.cache_config, config.attention_config
    record = option_record(config.model_config)
    given = record.cache_dtype_flag or cache.cache_dtype
    if (old := config.additional_config.get(CACHE_DTYPE)) not in (None, "auto"):
        resolve_dtype(f"{CACHE_DTYPE} in --additional-config", str(old), config.model_config.dtype)
        if given not in ("auto", old):
            raise refusal(
                CACHE_DTYPE, f"it disagrees with --kv-cache-dtype {given}", "Keep only one"
            )
        given = cache.cache_dtype = old
        record.translated.append(f"{CACHE_DTYPE}={old} to --kv-cache-dtype {old}")
    cache.cache_dtype = _cache_dtype(config, MAIN_C8, "--kv-cache-dtype", given, cache.cache_dtype)
    given = attention.indexer_kv_dtype
    attention.indexer_kv_dtype = _cache_dtype(
        config, INDEXER_C8, "--attention-config.indexer_kv_dtype", given, given
    )
    _translate_interleave(config)
    if switch(config, OLD_DSA_CP) is not None:
        record.translated.append(f"{OLD_DSA_CP} to enable_dsa_cp")


def _cache_dtype(config: VllmConfig, key: str, flag: str, given: str, present: str) -> str:
    """`present` differs from a `given` auto where the checkpoint declares a type."""
    own, both = switch(config, key), switch(config, BOTH_C8)
    if None not in (own, both) and own != both:
        raise refusal(key, f"it disagrees with {BOTH_C8}, which sets both caches", "Keep only one")
    key, wanted = (BOTH_C8, both) if own is None else (key, own)
    if wanted is None:
        return present
    if (resolve_dtype(flag, present, config.model_config.dtype).itemsize == 1) != wanted:
        if given != "auto":
            raise refusal(
                key, f"{str(wanted).lower()} disagrees with {flag} {given}", "Keep only one"
            )
        present = "int8" if wanted else "auto"
    option_record(config.model_config).translated.append(
        f"{key}={str(wanted).lower()} to {flag} {present}"
    )
    return present


def _translate_interleave(config: VllmConfig) -> None:
    """vLLM reads the old flag only under a KV connector."""
    parallel = config.parallel_config
    old, new = parallel.dcp_kv_cache_interleave_size, parallel.cp_kv_cache_interleave_size
    if old == 1:
        return
    old_flag, new_flag = f"--dcp-kv-cache-interleave-size {old}", "--cp-kv-cache-interleave-size"
    # vLLM clears this field when the new flag is given, so that an explicit 1 shows too.
    if new != old and (new != 1 or not parallel._allow_auto_resolve_cp_interleave_size):
        raise ConfigurationError(old_flag, f"it disagrees with {new_flag} {new}", "Keep only one")
    parallel.cp_kv_cache_interleave_size = old
    option_record(config.model_config).translated.append(f"{old_flag} to {new_flag} {old}")
