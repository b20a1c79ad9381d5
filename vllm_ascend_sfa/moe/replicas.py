"""Under load balancing: from the experts that a token chose to slots, and each slot's load."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from vllm.distributed.eplb.eplb_state import compute_logical_maps
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_sfa.checkpoint.slots import MovableSlots
from vllm_ascend_sfa.ops.nz import stored_bytes
from vllm_ascend_sfa.per_forward import shared_result

if TYPE_CHECKING:
    from vllm_ascend_sfa.moe.block import MoEBlock

# Rows take an expert's replicas in turn, and start again after so many.
PERIOD = 128


def slot_table(expert_in_slot: Tensor, num_experts: int) -> Tensor:
    """int32 [turns, experts]: the slot that serves an expert at each turn."""
    slots, counts = compute_logical_maps(expert_in_slot, num_experts)
    turns = torch.arange(PERIOD if len(expert_in_slot) > num_experts else 1)
    # With the expert's id, a lone token does not go to the first replica of all its experts.
    replicas = (turns + torch.arange(num_experts).unsqueeze(1)) % counts.unsqueeze(1)
    return slots.gather(1, replicas).T.int().contiguous()


def expert_stacks(layer: RoutedExperts) -> list[Tensor]:
    """Everything that a layer holds for each of its slots: weights, scales and corrections."""
    bias = layer.e_score_correction_bias
    return [each.data for each in layer.parameters() if each is not bias]


class StepRows:
    """What the layers of one model need to know of a step's rows."""

    def __init__(
        self, most: int, top_k: int, num_experts: int, unpadded: Tensor, recording: Tensor
    ) -> None:
        """vLLM updates the two scalars, `unpadded` and `recording`, before each step."""
        rows = torch.arange(most + PERIOD, dtype=torch.int32, device="cpu").unsqueeze(1)
        self._starts = (rows % PERIOD * num_experts).to(unpadded.device)
        self._row_of_choice = rows.repeat(1, top_k).to(unpadded.device)
        self._unpadded, self._recording = unpadded, recording

    def table_starts(self, first_turn: int, count: int) -> Tensor:
        """[count, 1]: where each row's turn begins in a flat `slot_table`."""
        return self._starts.narrow(0, first_turn % PERIOD, count)

    def loads(self, first: int, count: int) -> Tensor:
        """For each choice of these rows 1, or 0 where it is padding or no load is recorded."""

        def compute() -> Tensor:
            rows = self._row_of_choice.narrow(0, first, count).view(-1)
            return ((rows < self._unpadded) & self._recording).int()

        return shared_result(f"loads of {count} rows from {first}", self, compute)


class Replicas:
    """One layer's map. It is changed in place, so that graphs follow it."""

    _table: Tensor
    _load: Tensor
    _rows: StepRows
    _holder: int

    def __init__(self, block: "MoEBlock") -> None:
        self._block, moe = block, block.moe_config
        self._slots = MovableSlots(block.routed_experts)
        self._has_replicas = moe.num_experts > moe.num_logical_experts
        # vLLM's own takes no transposed stack, and its views of one in NZ would be copies.
        block.get_expert_weights = self.weights  # type: ignore[method-assign]

    def weights(self) -> list[Tensor]:
        """Views [local slots, bytes]: an expert moves as it is stored, in whatever layout."""
        return [stored_bytes(each) for each in expert_stacks(self._block.routed_experts)]

    def start(self, expert_in_slot: Tensor, load: Tensor, rows: StepRows, holder: int) -> None:
        self._load, self._rows, self._holder = load, rows, holder
        self._table = self._table_of(expert_in_slot)

    def place(self, expert_in_slot: Tensor) -> None:
        self._table.copy_(self._table_of(expert_in_slot))
        self._slots.place(expert_in_slot.tolist())

    def __call__(self, experts: Tensor, counted: slice, first: int) -> Tensor:
        """The slots for `experts` [T, top_k], in three launches.

        This rank records the load of the rows in `counted`, which begin at row `first` of its step.
        """
        start, stop, _ = counted.indices(len(experts))
        if self._has_replicas:
            # Ranks that route the same rows must agree. Others had better not all start alike.
            own_turn = self._holder + first - (counted.start or 0)
            turn = own_turn if self._block.pool is None else 0
            experts = experts + self._rows.table_starts(turn, len(experts))
        slots = self._table.index_select(0, experts.view(-1)).view_as(experts)
        if stop > start:
            loads = self._rows.loads(first, stop - start)
            self._load.index_add_(0, slots[start:stop].view(-1), loads)
        return slots

    def _table_of(self, expert_in_slot: Tensor) -> Tensor:
        table = slot_table(expert_in_slot, self._block.moe_config.num_logical_experts)
        return async_tensor_h2d(table.view(-1).numpy(), device=self._load.device)
