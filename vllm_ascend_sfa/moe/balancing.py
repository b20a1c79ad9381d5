"""vLLM's expert load balancer (EPLB), on weights in the layouts that the operators read.

vLLM counts the steps, keeps the window of loads, chooses the placement and plans the transfers.
Its own way to carry them out needs one format in all layers, the whole model in one pipeline
stage, and for `use_async` a thread with a GPU's stream.
"""

from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, ParallelConfig, VllmConfig, get_current_vllm_config
from vllm.distributed.eplb.eplb_communicator import (
    EplbCommunicator,
    TorchDistGlooStagedEplbCommunicator,
    TorchDistNcclEplbCommunicator,
)
from vllm.distributed.eplb.eplb_state import EplbModelState, EplbState, _rank_load_imbalance
from vllm.distributed.eplb.policy import EplbStats
from vllm.distributed.eplb.rebalance_execute import move_from_buffer, transfer_layer
from vllm.distributed.parallel_state import get_ep_group, get_node_count, in_the_same_node_as
from vllm.model_executor.models.interfaces import MixtureOfExperts
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_sfa.log import logger
from vllm_ascend_sfa.moe.block import MoEBlock
from vllm_ascend_sfa.moe.replicas import PERIOD, Replicas, StepRows, expert_stacks
from vllm_ascend_sfa.settings.balancing import STAGED
from vllm_ascend_sfa.token_split import MOST_POOLED_TOKENS

# A layer stays as it is unless its busiest rank would lose this share of its load.
_LEAST_GAIN = 0.05


class _Pending(NamedTuple):
    """A layer that waits for its new placement."""

    state: EplbModelState
    layer: int
    slot_loads: Tensor  # on the host, summed over the window and the ranks


class ExpertBalancer(EplbState):
    def __init__(self, parallel_config: ParallelConfig, device: torch.device) -> None:
        super().__init__(parallel_config, device)
        self._pending: deque[_Pending] = deque()
        self._buffer = torch.empty(0, dtype=torch.uint8, device=device)
        self._nodes = _nodes_of_stage()
        self._imbalances: list[tuple[float, float]] = []  # of each layer, before and after
        self.moved_layers = 0

    def add_model(
        self, model: MixtureOfExperts, model_config: ModelConfig, model_name: str | None = None
    ) -> None:
        blocks = cast(list[MoEBlock], model.moe_layers)
        model.num_moe_layers = len(blocks)  # vLLM counts those of all pipeline stages
        super().add_model(model, model_config, model_name)
        self.is_async = False  # `step` spreads the work, with no thread
        *_, state = self.model_states.values()
        state.physical_to_logical_map = state.physical_to_logical_map.cpu()
        # One buffer serves the target and the draft, and layers of any format.
        state.expert_buffer = []
        if (size := _largest_layer(blocks)) > len(self._buffer):
            self._buffer = self._buffer.new_empty(size)

        assert state.num_unpadded_tokens_tensors and self.should_record_tensor is not None
        rows = StepRows(
            _most_rows(get_current_vllm_config()),
            blocks[0].routed_experts.top_k,
            model.num_logical_experts,
            state.num_unpadded_tokens_tensors[0],
            self.should_record_tensor,
        )
        holder = get_ep_group().rank_in_group // self.parallel_config.tensor_parallel_size
        for layer, block in enumerate(blocks):
            placement, load = state.physical_to_logical_map[layer], state.expert_load_pass[layer]
            cast(Replicas, block.to_physical).start(placement, load, rows, holder)

    def create_model_communicator(self, *args: Any, **kwargs: Any) -> EplbCommunicator:
        """Transfers come between steps, so they need no group of their own, with its buffers."""
        if self.parallel_config.eplb_config.communicator == STAGED:
            return TorchDistGlooStagedEplbCommunicator(get_ep_group().cpu_group)
        return TorchDistNcclEplbCommunicator(get_ep_group().device_group)

    def step(
        self, is_dummy: bool = False, is_profile: bool = False, log_stats: bool = False
    ) -> None:
        """Every rank of a stage comes here after each step, an idle DP rank too."""
        super().step(is_dummy, is_profile, log_stats)
        if not self._pending:
            return
        for _ in range(1 if self.parallel_config.eplb_config.use_async else len(self._pending)):
            self._balance(*self._pending.popleft())
        if not self._pending:
            self._log_rearrangement()
            self.expert_rearrangement_step = 0
            self._update_layer_should_record(log_stats)

    def rearrange(self, is_profile: bool = False, *args: Any, **kwargs: Any) -> None:
        """Only sum the loads. `step` moves the experts."""
        if is_profile or self._pending:
            return
        states = list(self.model_states.values())
        sums = self._allreduce_list([state.expert_load_window.sum(0) for state in states])
        for state, loads in zip(states, sums, strict=True):
            self._pending.extend(_Pending(state, *each) for each in enumerate(loads.cpu()))

    def _balance(self, state: EplbModelState, layer: int, slot_loads: Tensor) -> None:
        model, ranks = state.model, get_ep_group().world_size
        old = state.physical_to_logical_map[layer : layer + 1].clone()
        loads = slot_loads.new_zeros(1, model.num_logical_experts)
        loads.scatter_add_(1, old, slot_loads.unsqueeze(0))
        stats = EplbStats(
            global_expert_load_window=loads,
            num_replicas=model.num_physical_experts,
            num_groups=model.num_expert_groups,
            num_nodes=self._nodes,
            num_gpus=ranks,
        )
        new = self.policy.rebalance_experts(stats, old)
        before, after = (_rank_load_imbalance(loads, each, ranks) for each in (old, new))
        is_worth_it = after <= before * (1 - _LEAST_GAIN)
        if is_worth_it:
            self._move(state, layer, old[0], new[0])
        self._imbalances.append((before, after if is_worth_it else before))

    def _move(self, state: EplbModelState, layer: int, old: Tensor, new: Tensor) -> None:
        group, weights = get_ep_group(), state.model.expert_weights[layer]
        sizes = [each.numel() for each in weights]
        parts = self._buffer[: sum(sizes)].split(sizes)
        buffers = [part.view_as(each) for part, each in zip(parts, weights, strict=True)]
        transfer = transfer_layer(
            old,
            new,
            weights,
            buffers,
            group.device_group,
            state.communicator,
            layer_idx=layer,
            enable_migration_batching=self.parallel_config.eplb_config.migration_batching_enabled,
        )
        move_from_buffer(weights, buffers, transfer, new.numpy(), group.rank_in_group)
        state._commit_eplb_maps_for_layer(new, layer)
        cast(Replicas, cast(MoEBlock, state.model.moe_layers[layer]).to_physical).place(new)
        _follow_experts(state.expert_load_window[:, layer], old, new)
        self.moved_layers += 1

    def _log_rearrangement(self) -> None:
        imbalances, self._imbalances = self._imbalances, []
        moved = sum(after < before for before, after in imbalances)
        if get_ep_group().rank_in_group == 0:
            logger.info(
                "Rearranged the experts of %d of %d layers. For the recorded loads, a layer's "
                "busiest rank had %.2f times the mean, and now has %.2f.",
                moved,
                len(imbalances),
                *torch.tensor(imbalances).mean(0).tolist(),
            )


def balancing_bytes(models: Iterable[nn.Module], config: VllmConfig) -> int:
    """What the balancer keeps on a rank with these models, which may be on the meta device."""
    modules = (module for model in models for module in model.modules())
    blocks = [each for each in modules if isinstance(each, MoEBlock) and each.to_physical]
    window, total = config.parallel_config.eplb_config.window_size, _largest_layer(blocks)
    for block in blocks:
        slots, experts = block.moe_config.num_experts, block.moe_config.num_logical_experts
        vllms_maps = 8 * experts * (slots - experts + 1)
        total += 4 * (window * slots + PERIOD * experts) + vllms_maps
    return total


def _largest_layer(blocks: Iterable[MoEBlock]) -> int:
    stacks = (expert_stacks(block.routed_experts) for block in blocks)
    return max((sum(stack.nbytes for stack in each) for each in stacks), default=0)


def _most_rows(config: VllmConfig) -> int:
    """Of a step, with room for any padding that lets ranks divide it."""
    tokens = max(config.scheduler_config.max_num_batched_tokens, MOST_POOLED_TOKENS)
    return 2 * tokens + config.parallel_config.tensor_parallel_size


def _nodes_of_stage() -> int:
    """The policy keeps a group of experts within a host, if the hosts have equally many ranks."""
    if get_node_count() == 1:
        return 1
    group = get_ep_group()
    nodes, left_over = divmod(group.world_size, sum(in_the_same_node_as(group.cpu_group)))
    return 1 if left_over else nodes


def _follow_experts(window: Tensor, old: Tensor, new: Tensor) -> None:
    """Move the loads [steps, slots] with their experts, since a window can outlast a placement."""
    slot_of = {expert: slot for slot, expert in enumerate(new.tolist())}
    targets = [slot_of[expert] for expert in old.tolist()]
    index = async_tensor_h2d(targets, window.device, torch.int32)
    window.copy_(window.new_zeros(window.shape).index_add_(1, index, window.contiguous()))
