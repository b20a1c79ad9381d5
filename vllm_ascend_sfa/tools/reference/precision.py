"""The settings of an engine that decide what the reference must compute for it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from vllm import LLM
    from vllm.v1.engine.async_llm import AsyncLLM

_DTYPES = ("float32", "bfloat16", "float16")
_CACHE_FORMATS = ("float", "int8", "fp8")


@dataclass(frozen=True)
class Precision:
    """The default is full precision: fp32 with float caches, and no windows.

    Layers are counted over the whole model, and the draft's follows the target's last.

    draft_main_cache: None if it is the target's.
    indexer_cache_layers: the layers that `indexer_cache` applies to, or None for all.
    windows: a pattern that repeats over the layers; 0 is no window.
    """

    dtype: str = "float32"
    main_cache: str = "float"
    indexer_cache: str = "float"
    draft_main_cache: str | None = None
    indexer_cache_layers: tuple[int, ...] | None = None
    windows: tuple[int, ...] = (0,)

    def __post_init__(self) -> None:
        if self.dtype not in _DTYPES:
            raise ValueError(f"dtype {self.dtype!r} is not one of {_DTYPES}")
        for cache in (self.main_cache, self.indexer_cache, self.draft_main_cache or "float"):
            if cache not in _CACHE_FORMATS:
                raise ValueError(f"cache format {cache!r} is not one of {_CACHE_FORMATS}")

    @property
    def rounds(self) -> bool:
        """Whether the target model computes with less than fp32 anywhere."""
        float_indexers = self.indexer_cache == "float" or self.indexer_cache_layers == ()
        return not (self.dtype == "float32" and self.main_cache == "float" and float_indexers)

    def without_rounding(self) -> "Precision":
        return Precision(windows=self.windows)

    def window(self, layer: int) -> int:
        return self.windows[layer % len(self.windows)]

    def indexer_cache_of(self, layer: int) -> str:
        listed = self.indexer_cache_layers is None or layer in self.indexer_cache_layers
        return self.indexer_cache if listed else "float"

    @classmethod
    def of_engine(cls, llm: "LLM | AsyncLLM") -> Self:
        """The precision that an engine was configured with."""
        from vllm_ascend_sfa.settings.parsed import settings_of

        config = (llm.llm_engine if hasattr(llm, "llm_engine") else llm).vllm_config
        draft_cache = config.speculative_config and config.speculative_config.kv_cache_dtype
        settings = settings_of(config)
        layers = settings.indexer_kv_dtype_layers
        if layers is None:
            layers = getattr(config.quant_config, "indexer_c8_layers", None)
        limit = config.model_config.max_model_len
        return cls(
            dtype=str(config.model_config.dtype).removeprefix("torch."),
            main_cache=_cache_format(config.cache_config.cache_dtype),
            indexer_cache=_cache_format(config.attention_config.indexer_kv_dtype),
            draft_main_cache=_cache_format(draft_cache) if draft_cache else None,
            indexer_cache_layers=None if layers is None else tuple(sorted(layers)),
            windows=tuple(
                settings.window(layer, limit) or 0
                for layer in range(len(settings.max_attention_window))
            ),
        )


def _cache_format(name: str) -> str:
    return {"int8": "int8", "fp8": "fp8", "fp8_e4m3": "fp8"}.get(name, "float")


FULL_PRECISION = Precision()
