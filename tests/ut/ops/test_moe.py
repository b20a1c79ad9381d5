import pytest
import torch
import torch.nn.functional as F
from transformers import DeepseekV32Config
from transformers.models.deepseek_v32.modeling_deepseek_v32 import DeepseekV32TopkRouter

from tests.ut.steps import DTYPES, OPS, Products, randn
from vllm_ascend_sfa.device.cpu.graph import CpuGraph
from vllm_ascend_sfa.ops.experts import COMBINE_EXPERTS, ROUTE_EXPERTS, RUN_EXPERTS
from vllm_ascend_sfa.ops.experts.operands import Held
from vllm_ascend_sfa.ops.shapes import Routing

EXPERTS, HIDDEN, INNER, TOP_K = 32, 24, 16, 4


def expert_weights(dtype=torch.float32):
    gate_up, down = randn(EXPERTS, 2 * INNER, HIDDEN, seed=1), randn(EXPERTS, HIDDEN, INNER, seed=2)
    return (gate_up / 5).to(dtype), (down / 4).to(dtype)


def routed(tokens, among=EXPERTS, seed=3):
    weights, experts = randn(tokens, among, seed=seed).sigmoid().topk(TOP_K)
    return weights, experts.int()


def run_experts(x, weights, experts, gate_up, down, first=0):
    results = OPS[RUN_EXPERTS](x, experts, Held(first, EXPERTS), gate_up, down)
    return OPS[COMBINE_EXPERTS](results, weights, None)


def plain_experts(x, weights, experts, gate_up, down):
    out = torch.zeros(x.shape, dtype=torch.float64)
    for expert in range(len(down)):
        tokens, choices = (experts == expert).nonzero(as_tuple=True)
        gate, up = (x[tokens].double() @ gate_up[expert].double().T).chunk(2, -1)
        out[tokens] += weights[tokens, choices, None] * (
            F.silu(gate) * up @ down[expert].double().T
        )
    return out


@pytest.mark.parametrize(
    "routing", [Routing(4, 8, 3, True), Routing(4, 1, 1, True), Routing(6, 4, 1, False)]
)
@pytest.mark.parametrize("bias_mean", [0, -2])
def test_routing_matches_transformers(routing, bias_mean):
    config = DeepseekV32Config(
        hidden_size=EXPERTS,
        n_routed_experts=EXPERTS,
        num_experts_per_tok=routing.top_k,
        n_group=routing.num_groups,
        topk_group=routing.top_groups,
        norm_topk_prob=routing.renormalise,
        routed_scaling_factor=2.5,
    )
    router = DeepseekV32TopkRouter(config).requires_grad_(False)
    router.weight.copy_(torch.eye(EXPERTS))
    bias = router.e_score_correction_bias.copy_(randn(EXPERTS, seed=1) / 4 + bias_mean)
    logits = randn(50, EXPERTS)

    def by_expert(weights, experts):
        return torch.zeros(50, EXPERTS).scatter_(1, experts.long(), weights)

    weights, experts = OPS[ROUTE_EXPERTS](logits, bias, routing, 2.5)
    assert experts.dtype == torch.int32
    torch.testing.assert_close(by_expert(weights, experts), by_expert(*router(logits)[1:]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "among"), [(1, EXPERTS), (7, EXPERTS), (200, EXPERTS), (99, 4)])
def test_experts_match_the_formula(dtype, tokens, among):
    arguments = randn(tokens, HIDDEN, dtype=dtype), *routed(tokens, among), *expert_weights(dtype)
    with Products() as products:
        out = run_experts(*arguments)
    expected = plain_experts(*arguments)
    assert (out.dtype, products.dtypes) == (dtype, {torch.float32})
    assert (out - expected).norm() < 3 * torch.finfo(dtype).eps * expected.norm()


def test_the_worst_load_for_tiles_loses_no_token(monkeypatch):
    """Tiles have four rows here, and all experts but one get a single row over."""
    monkeypatch.setattr("vllm_ascend_sfa.ops.experts.portable.tile_elements", lambda device: 5000)
    loads = torch.tensor([17] * (EXPERTS - 1) + [5])
    experts = torch.arange(EXPERTS).repeat_interleave(loads).int().unsqueeze(1)
    arguments = randn(len(experts), HIDDEN), torch.ones(experts.shape), experts, *expert_weights()
    torch.testing.assert_close(run_experts(*arguments), plain_experts(*arguments).float())


@pytest.mark.parametrize("tokens", [3, 200])
@pytest.mark.parametrize("own", [slice(6, 14), slice(20, 32)], ids=["some local", "none local"])
def test_unrouted_experts_and_those_of_other_ranks_add_nothing(tokens, own):
    x, (weights, experts) = randn(tokens, HIDDEN), routed(tokens, among=20)
    gate_up, down = expert_weights()
    unrouted = ~torch.isin(torch.arange(EXPERTS), experts)
    gate_up[unrouted] = down[unrouted] = torch.nan
    out = run_experts(x, weights, experts, gate_up[own], down[own], own.start)
    expected = plain_experts(x, weights, experts - own.start, gate_up[own], down[own])
    torch.testing.assert_close(out, expected.float())


@pytest.mark.parametrize("tokens", [1, 16, 500])
def test_work_follows_the_routed_experts(tokens):
    with Products() as products:
        run_experts(randn(tokens, HIDDEN), *routed(tokens), *expert_weights())
    needed = tokens * TOP_K * 2 * 3 * HIDDEN * INNER  # an eighth of the dense work
    assert needed <= products.flops <= 1.25 * needed


@pytest.mark.parametrize("tokens", [2, 100])
def test_a_graph_follows_new_routing(tokens):
    x, logits, parameters = torch.zeros(tokens, HIDDEN), randn(tokens, EXPERTS), expert_weights()
    bias, routing = torch.zeros(EXPERTS), Routing(TOP_K, 1, 1, False)
    graph = CpuGraph({})
    with graph.capture():
        out = run_experts(x, *OPS[ROUTE_EXPERTS](logits, bias, routing, 1.0), *parameters)

    for seed, among in enumerate([EXPERTS, TOP_K], start=5):
        x.copy_(randn(tokens, HIDDEN, seed=seed))
        logits.fill_(-30)[:, :among] = randn(tokens, among, seed=seed)
        graph.replay([])
        expected = plain_experts(x, *routed(tokens, among, seed), *parameters)
        torch.testing.assert_close(out, expected.float())
