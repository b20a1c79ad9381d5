"""Over how many DP ranks the LM head and the embedding are sharded: `finegrained_tp_config`."""

from vllm.config import VllmConfig

from vllm_ascend_sfa.settings.keys import Keys, refusal
from vllm_ascend_sfa.settings.parsed import Settings, settings_of

# The keys of each field, of which the first that is given counts. The head's second is its
# spelling in vllm-ascend 0.11.
_KEYS_OF = {
    "head_dp_shards": (
        "finegrained_tp_config.lmhead_tensor_parallel_size",
        "lmhead_tensor_parallel_size",
    ),
    "embedding_dp_shards": ("finegrained_tp_config.embedding_tensor_parallel_size",),
}
VOCABULARY_KEYS = tuple(key for keys in _KEYS_OF.values() for key in keys)


def with_vocabulary_shards(settings: Settings, given: Keys, config: VllmConfig) -> Settings:
    """Sharding changes no result, so a size that cannot be had is lowered, with a notice."""
    ranks = config.parallel_config.data_parallel_size
    for field, keys in _KEYS_OF.items():
        sizes = [(key, _size(key, given[key])) for key in keys if given.get(key) is not None]
        if not sizes:
            continue
        key, asked = sizes[0]
        shards = max(size for size in range(1, min(asked, ranks) + 1) if ranks % size == 0)
        settings = settings.model_copy(update={field: shards})
        if shards != asked:
            notice = (
                f"{key} is {shards} in place of {asked}, which does not divide "
                f"--data-parallel-size {ranks}."
            )
            settings = settings.noting(notices=[notice])
    return settings


def shard_group_sizes(config: VllmConfig) -> list[int]:
    """One process group for each. That of all DP ranks is vLLM's own."""
    settings = settings_of(config)
    return sorted({settings.head_dp_shards, settings.embedding_dp_shards} - {1})


def _size(key: str, value: object) -> int:
    if type(value) is not int or value < 0:
        raise refusal(
            key,
            f"{value!r} is not a number of ranks",
            "Use a divisor of --data-parallel-size, or 0 for no sharding",
        )
    return max(value, 1)
