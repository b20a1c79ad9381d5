"""What the choice of operators depends on, apart from the chip."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Routing:
    """Choose `top_k` experts among the best `top_groups` of `num_groups` equal groups."""

    top_k: int
    num_groups: int
    top_groups: int
    renormalise: bool


@dataclass(frozen=True)
class OperatorShapes:
    """A layer of a model as one rank sees it."""

    dtype: torch.dtype
    hidden_size: int
    vocab_size: int
    draft_tokens: int
    query_rank: int
    key_width: int  # of a head's key, without its rope
    value_width: int
    heads: int
    dcp_heads: int | None  # after a decode's query gather, or None without DCP
    dcp_size: int
    interleave: int
    indexer_heads: int
    top_k: int
    max_context: int
    block_size: int
    num_experts: int
    local_experts: int
    expert_width: int  # this rank's share of an expert's intermediate size
    routing: Routing
    weight_nz_mode: int = 1  # NZ for no weights, for quantised ones, or for 16-bit ones too
    pcp_size: int = 1
    ep_size: int = 1  # the ranks that divide the experts between them
    redundant_experts: int = 0  # copies, which `local_experts` counts and `num_experts` does not
    dispatched_tokens: int = 0  # the most that a rank sends to their experts in a step
    fuses_prolog: bool = True  # wherever the vendor's operator takes the layer
    # These differ between layers. An operator sees only those that it names in `sees`.
    main_c8: torch.dtype | None = None  # int8 or fp8, or None for a cache of `dtype`
    indexer_c8: torch.dtype | None = None
    windowed: bool = False
    weight_operators: frozenset[str] = frozenset({"run_experts"})  # by the checkpoint's formats
    # The weight schemes of q_a_proj, q_b_proj and, in a layer that has an indexer, wq_b.
    prolog_schemes: tuple[str, str, str | None] = "FLOAT", "FLOAT", "FLOAT"

    @classmethod
    def typical(cls) -> "OperatorShapes":
        """DeepSeek-V3.2 in bf16 under TP 16 and DCP 16, with both caches in int8."""
        return cls(
            dtype=torch.bfloat16,
            hidden_size=7168,
            vocab_size=129280,
            draft_tokens=3,
            query_rank=1536,
            key_width=128,
            value_width=128,
            heads=8,
            dcp_heads=128,
            dcp_size=16,
            interleave=1,
            indexer_heads=64,
            top_k=2048,
            max_context=163840,
            block_size=128,
            num_experts=256,
            local_experts=256,
            expert_width=128,
            routing=Routing(top_k=8, num_groups=8, top_groups=4, renormalise=True),
            main_c8=torch.int8,
            indexer_c8=torch.int8,
        )

    @property
    def c8(self) -> torch.dtype | None:
        """For an operator that sees one cache: its 8-bit type, if it has one."""
        return self.main_c8 or self.indexer_c8


LAYER_TRAITS = ("main_c8", "indexer_c8", "windowed", "weight_operators", "prolog_schemes")
