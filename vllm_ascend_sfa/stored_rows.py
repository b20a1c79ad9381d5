"""The rows that a PCP rank stores for all ranks, with their rope."""

from torch import Tensor
from vllm.distributed.parallel_state import get_pcp_group

from vllm_ascend_sfa.ops.prolog.arguments import Rope
from vllm_ascend_sfa.per_forward import shared_result


def gather_rows(rows: Tensor, rope: Rope) -> tuple[Tensor, Rope]:
    """In a PCP prefill the slots cover every rank's padded tokens, in order."""

    def gather(own: Tensor) -> Tensor:
        return get_pcp_group().all_gather(own.contiguous(), dim=0)

    return gather(rows), shared_result("gathered rope", rope, lambda: Rope(*map(gather, rope)))
