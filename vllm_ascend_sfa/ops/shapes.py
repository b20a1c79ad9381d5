"""What the choice of operators depends on, apart from the chip."""

from dataclasses import dataclass, replace

import torch

from vllm_ascend_sfa.ops.contract import Routing


@dataclass(frozen=True)
class OperatorShapes:
    """A layer of a model as one rank sees it."""

    dtype: torch.dtype
    hidden_size: int
    heads: int
    dcp_heads: int | None  # after a decode's query gather, or None without DCP
    indexer_heads: int
    top_k: int
    block_size: int
    main_c8: torch.dtype | None  # int8 or fp8, or None for a cache of `dtype`
    indexer_c8: torch.dtype | None
    num_experts: int
    local_experts: int
    expert_width: int  # this rank's share of an expert's intermediate size
    routing: Routing
    weight_operators: frozenset[str] = frozenset({"run_experts"})  # by the checkpoint's schemes
    windowed: bool = False

    @classmethod
    def typical(cls) -> "OperatorShapes":
        """DeepSeek-V3.2 in bf16 under TP 16 and DCP 16, with both caches in int8."""
        return cls(
            dtype=torch.bfloat16,
            hidden_size=7168,
            heads=8,
            dcp_heads=128,
            indexer_heads=64,
            top_k=2048,
            block_size=128,
            main_c8=torch.int8,
            indexer_c8=torch.int8,
            num_experts=256,
            local_experts=256,
            expert_width=128,
            routing=Routing(top_k=8, num_groups=8, top_groups=4, renormalise=True),
        )

    @property
    def used_operators(self) -> list[str]:
        main, indexer = ("_c8" if c8 else "" for c8 in (self.main_c8, self.indexer_c8))
        used = {
            "rms_norm": True,
            "add_rms_norm": True,
            "rope": True,
            "write_rows": not (self.main_c8 and self.indexer_c8),
            "write_main_c8": self.main_c8,
            "write_indexer_c8": self.indexer_c8,
            f"select_topk{indexer}": True,
            f"sparse_attention{main}": True,
            f"partial_attention{main}": self.dcp_heads is not None,
            "route_experts": True,
            **dict.fromkeys(sorted(self.weight_operators), True),
        }
        return [name for name, is_used in used.items() if is_used]

    def c8_dtype(self, name: str) -> torch.dtype | None:
        """The type of the 8-bit cache that operator `name` serves, if it serves one."""
        if not name.endswith("_c8"):
            return None
        of_indexer = name in ("write_indexer_c8", "select_topk_c8")
        return (self.indexer_c8 if of_indexer else self.main_c8) or torch.int8

    def seen_by(self, name: str) -> "OperatorShapes":
        """Equal for all layers and models that operator `name` cannot tell apart."""
        c8 = self.c8_dtype(name)
        windowed = self.windowed and name.startswith(("select_topk", "sparse_attention"))
        return replace(
            self, main_c8=c8, indexer_c8=c8, windowed=windowed, weight_operators=frozenset()
        )
