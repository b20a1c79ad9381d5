"""All that the attention needs from a layer's input: its row in the cache, and its query."""

from vllm_ascend_sfa.cache.formats import LATENT_WIDTH, ROPE_WIDTH
from vllm_ascend_sfa.ops.cache_write import WRITE_MAIN_C8, WRITE_ROWS
from vllm_ascend_sfa.ops.contract import expect
from vllm_ascend_sfa.ops.linear import LINEAR_W8A8, QUANTISE_TOKENS
from vllm_ascend_sfa.ops.mla_prolog import cases, composed, vendor
from vllm_ascend_sfa.ops.mla_prolog.limits import prolog_limits
from vllm_ascend_sfa.ops.mla_prolog.operands import Destination, Projection, PrologWeights
from vllm_ascend_sfa.ops.norm_rope import RMS_NORM, RMS_NORM_QUANTISED, ROPE
from vllm_ascend_sfa.ops.norm_rope.operands import Normed
from vllm_ascend_sfa.ops.operator import Composition, Operator, Vendor
from vllm_ascend_sfa.ops.prolog import PROJECT_HEADS, ROTATE_QUERY, STORE_LATENT
from vllm_ascend_sfa.ops.prolog.arguments import Rope
from vllm_ascend_sfa.ops.shapes import OperatorShapes


def _mla_prolog(
    x: Normed,
    down: Projection,
    up: Projection,
    weights: PrologWeights,
    rope: Rope,
    destination: Destination | None,
    packed: bool,
) -> None:
    """The `Query` of x [T, hidden size], after storing x's rows as `store_latent` does.

    `down` gives the low-rank query and then the row. From that query's norm, `up` gives the heads.
    Each head's key part goes through `key_up`, so that attention runs on the latent, and the rest
    is as in `rotate_query`. Without a `destination`, as in the memory profile, nothing is stored.
    """
    if x.floats is None:
        raise ValueError("x must have its floats")
    tokens, dtype = len(x.floats), x.floats.dtype
    expect("latent_norm", weights.latent_norm, LATENT_WIDTH, dtype=dtype)
    expect("key_up", weights.key_up, *weights.key_up.shape[:2], LATENT_WIDTH, dtype=dtype)
    expect("cos", rope.cos, tokens, ROPE_WIDTH, dtype=dtype)
    expect("sin", rope.sin, tokens, ROPE_WIDTH, dtype=dtype)
    if destination is not None and destination.gather is None:
        expect("slots", destination.slots, tokens)


def _suits(shapes: OperatorShapes, chip: str) -> bool:
    """Many sound checkpoints lie outside its limits, which is no cause for a warning."""
    return shapes.fuses_prolog and FUSED.outside_limits(shapes, chip) is None


FUSED = Vendor(
    vendor.mla_prolog,
    meant_for=_suits,
    limits=[prolog_limits],
    doubt=lambda shapes: "fused prolog",  # its page does not give the int8 row's layout or rounding
    prepare=vendor.in_nz,
)
# With the parts of its parts, since the vendor's operator does their work too.
_PARTS = (
    *(RMS_NORM, RMS_NORM_QUANTISED, STORE_LATENT, PROJECT_HEADS, ROTATE_QUERY),
    *(ROPE, WRITE_ROWS, WRITE_MAIN_C8, QUANTISE_TOKENS, LINEAR_W8A8),
)
MLA_PROLOG = Operator(
    "mla_prolog",
    _mla_prolog,
    (FUSED, Composition(composed.mla_prolog, _PARTS)),
    cases.mla_prolog,
    sees=("main_c8", "prolog_schemes"),
)
OPERATORS = (MLA_PROLOG,)
