"""The settings of an engine that decide how much it rounds."""

from dataclasses import dataclass
from typing import Any, Self

_DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Precision:
    """The default is full precision: fp32 with float caches."""

    dtype: str = "float32"
    int8_main_cache: bool = False
    int8_indexer_cache: bool = False

    def __post_init__(self) -> None:
        if self.dtype not in _DTYPES:
            raise ValueError(f"dtype {self.dtype!r} is not one of {_DTYPES}")

    @classmethod
    def of_engine(cls, llm: Any) -> Self:
        """The precision that a `vllm.LLM` was configured with."""
        config = llm.llm_engine.vllm_config
        return cls(
            dtype=str(config.model_config.dtype).removeprefix("torch."),
            int8_main_cache=config.cache_config.cache_dtype == "int8",
            int8_indexer_cache=config.attention_config.indexer_kv_dtype == "int8",
        )


FULL_PRECISION = Precision()
