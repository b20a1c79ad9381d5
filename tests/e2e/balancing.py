"""Skewed routing, and a look at the balancer in each rank."""

import shutil
import zlib
from contextlib import contextmanager

import torch
from safetensors.torch import load_file, save_file
from vllm import SamplingParams
from vllm.forward_context import set_forward_context

from tests.e2e.probes import WorkerProbes
from vllm_ascend_sfa.moe.replicas import expert_stacks
from vllm_ascend_sfa.tools.comparison.recording import make_prompts

# At first these are all on one rank, and have no replica.
HOT = [12, 13, 14]
CHOICES = 4  # of each token


def skewed(source, folder):
    """A copy of a tiny model in which every token chooses the hot experts."""
    shutil.copytree(source, folder)
    for file in folder.glob("*.safetensors"):
        weights = {name: each.clone() for name, each in load_file(file).items()}
        for name, bias in weights.items():
            if name.endswith("e_score_correction_bias"):
                bias[HOT] += 2
        file.unlink()
        save_file(weights, file, metadata={"format": "pt"})
    return folder


def balancing(**eplb_config):
    """Engine arguments under which nothing moves until `rearranging` allows it."""
    return {
        "enable_eplb": True,
        "eplb_config": {"window_size": 500, "step_interval": 500} | eplb_config,
        "worker_extension_cls": "tests.e2e.balancing.BalancerProbes",
    }


@contextmanager
def rearranging(llm, every, random_loads=False):
    """Real loads soon give a placement that lasts. Random ones keep the experts moving."""
    llm.collective_rpc("rearrange_every", args=(every, random_loads))
    yield
    llm.collective_rpc("rearrange_every", args=(None, False))
    recorded_loads(llm)


def placements(llm):
    """For each rank, {layer's name: the expert in each slot}."""
    return llm.collective_rpc("expert_placements")


def recorded_loads(llm):
    """{layer's name: each slot's load}, over all ranks and since the last call."""
    loads = {}
    for rank in llm.collective_rpc("take_loads"):
        for name, load in rank.items():
            loads[name] = loads.get(name, 0) + torch.tensor(load)
    return loads


def rows_of_three_answers(llm, lengths, new_tokens):
    """{layer's name: the rows that counted as load}. Three requests replay graphs of four."""
    recorded_loads(llm)
    prompts = [{"prompt_token_ids": each} for each in make_prompts(lengths, seed=3)]
    llm.generate(prompts, SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True))
    return {name: load.sum().item() / CHOICES for name, load in recorded_loads(llm).items()}


def imbalance(load, ranks):
    """The busiest rank's load over the mean."""
    by_rank = load.view(ranks, -1).sum(1).float()
    return (by_rank.max() / by_rank.mean()).item()


def stored_experts(llm):
    """{(layer's name, expert): the digests of its copies}, by each rank's own map."""
    copies = {}
    for rank in llm.collective_rpc("expert_digests"):
        for name, expert, digest in rank:
            copies.setdefault((name, expert), set()).add(digest)
    return copies


class BalancerProbes(WorkerProbes):
    def _balanced_layers(self):
        for state in self.model_runner.eplb_state.model_states.values():
            for index, block in enumerate(state.model.moe_layers):
                yield block.routed_experts, state, index

    @torch.inference_mode()
    def rearrange_every(self, steps, random_loads):
        """None goes back to the configured interval, once the layers that wait have moved."""
        balancer, generator = self.model_runner.eplb_state, torch.Generator().manual_seed(0)
        while balancer._pending:
            balancer.step(is_dummy=True)

        def rearrange(*args, **kwargs):
            for state in balancer.model_states.values() if random_loads else ():
                loads = torch.rand(state.expert_load_pass.shape, generator=generator) ** 8
                state.expert_load_window.zero_()[0].copy_((1e4 * loads).int())
            type(balancer).rearrange(balancer, *args, **kwargs)

        balancer.rearrange = rearrange
        configured = self.parallel_config.eplb_config.step_interval
        balancer.expert_rearrangement_step_interval = steps or configured
        balancer.expert_rearrangement_step = 0

    def moved_layers(self):
        return self.model_runner.eplb_state.moved_layers

    def ways(self):
        """Those by which the first layer's tokens have reached their experts."""
        _, state, _ = next(self._balanced_layers())
        return list(state.model.moe_layers[0].ways_taken)

    @torch.inference_mode()
    def mapping_launches(self):
        """On the dry NPU, those of a step's first MoE layer and of each later one."""
        from tests.dry_npu import card

        _, state, _ = next(self._balanced_layers())
        experts, counts = torch.zeros(8, CHOICES, dtype=torch.int32, device=self.device), []
        tokens = torch.full((self.parallel_config.data_parallel_size,), 8, device="cpu")
        with set_forward_context(None, self.vllm_config, num_tokens=8, num_tokens_across_dp=tokens):
            for block in state.model.moe_layers:
                with card.watching() as launches:
                    block.to_physical(experts, slice(2, 6), 2)
                counts.append(launches.total())
        return counts

    def expert_placements(self):
        return {
            layer.layer_name: state.physical_to_logical_map[index].tolist()
            for layer, state, index in self._balanced_layers()
        }

    @torch.inference_mode()
    def take_loads(self):
        loads = {}
        for layer, state, index in self._balanced_layers():
            window = state.expert_load_window[:, index]
            loads[layer.layer_name] = window.cpu().sum(0).tolist()
            window.zero_()
        return loads

    def expert_digests(self):
        """Read through the parameters, as the operators do, and not through the moved views."""
        digests = []
        for layer, state, index in self._balanced_layers():
            held = state.physical_to_logical_map[index].view(-1, layer.local_num_experts)
            stacks = [each.cpu().contiguous().view(torch.uint8) for each in expert_stacks(layer)]
            for slot, expert in enumerate(held[layer.moe_config.ep_rank].tolist()):
                stored = b"".join(stack[slot].numpy().tobytes() for stack in stacks)
                digests.append((layer.layer_name, expert, zlib.crc32(stored)))
        return digests
