"""Which of a checkpoint's experts a rank holds, and where.

A slot is room for one expert, numbered over all ranks: vLLM's physical expert. Without load
balancing, expert i is in slot i. With it, an expert can be in any slot, and in several.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts

from vllm_ascend_sfa.checkpoint.scheme import Placement, Tensors


def local_slots(layer: RoutedExperts) -> dict[int, list[int]]:
    """This rank's slots, by the expert that they hold."""
    if (movable := getattr(layer, "movable_slots", None)) is not None:
        return movable.by_expert
    indices = layer.expert_map
    held = range(layer.global_num_experts) if indices is None else indices.tolist()
    return {expert: [expert] for expert, index in enumerate(held) if index >= 0}


def by_expert(layer: RoutedExperts, by_slot: Mapping[str, Placement]) -> dict[str, Placement]:
    """From placements named "layer.slot.matrix" to "layer.expert.matrix", as on disk."""
    expert_in = {slot: expert for expert, slots in local_slots(layer).items() for slot in slots}
    copies = defaultdict(list)
    for name, place in by_slot.items():
        prefix, slot, matrix = name.rsplit(".", 2)
        copies[f"{prefix}.{expert_in[int(slot)]}.{matrix}"].append(place)
    return {name: partial(_place_all, each) for name, each in copies.items()}


def _place_all(placements: Sequence[Placement], tensors: Tensors) -> None:
    for place in placements:
        place(tensors)


class MovableSlots:
    """Makes a layer load each float expert into all the slots that hold it at that time.

    vLLM's models would fill one slot of a rank for each expert, and none of a draft's redundant
    ones. And a reload would bring back the first placement, under the present map.
    """

    def __init__(self, layer: RoutedExperts) -> None:
        moe, count = layer.moe_config, layer.local_num_experts
        self._layer = layer
        self._own = range(moe.ep_rank * count, (moe.ep_rank + 1) * count)
        self.place([slot % moe.num_logical_experts for slot in range(layer.global_num_experts)])
        layer.movable_slots = self  # type: ignore[assignment]
        for parameter in layer.parameters(recurse=False):
            if getattr(parameter, "weight_loader", None) == layer.weight_loader:
                parameter.weight_loader = self._load  # type: ignore[attr-defined]

    def place(self, expert_in_slot: Sequence[int]) -> None:
        self.by_expert: dict[int, list[int]] = {}
        for slot in self._own:
            self.by_expert.setdefault(expert_in_slot[slot], []).append(slot)

    def _load(
        self,
        param: nn.Parameter,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        """The model offers a tensor under its expert's id, and then under redundant slots' ids."""
        slots = self.by_expert.get(expert_id, [])
        for slot in slots:
            self._layer.weight_loader(param, loaded_weight, weight_name, shard_id, slot, True)
        return bool(slots)
