"""Where transformers keeps fp32 inside a 16-bit model, on inputs that 16 bits would get wrong."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.deepseek_v32.modeling_deepseek_v32 import eager_attention_forward
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model

from tests.ut.ranks import Rank, bind_poisoned_cache
from tests.ut.steps import OPS, Step, int32, randn
from vllm_ascend_sfa.cache.layer import CacheLayer
from vllm_ascend_sfa.layers import register_layers
from vllm_ascend_sfa.ops.attention import SPARSE_ATTENTION
from vllm_ascend_sfa.ops.experts import ROUTE_EXPERTS
from vllm_ascend_sfa.ops.norm_rope.operands import Normed
from vllm_ascend_sfa.ops.prolog.arguments import Rope
from vllm_ascend_sfa.tools.reference.logprobs import load_model
from vllm_ascend_sfa.tools.tiny_model.model import TinyModel

pytestmark = pytest.mark.usefixtures("one_rank")

V32, GLM = ARCHITECTURES = "deepseek_v32", "glm_moe_dsa"
MOE_LAYER, DRAFT_LAYER, TABLE = 1, 2, [[2, 1]]
# Three experts are sure of a place, and two compete for the fourth.
SURE, RIVALS = [0, 1, 4], [2, 3]
# Its transformers model has a third layer, with the weights of the draft's block.
AS_THIRD_LAYER = {"num_hidden_layers": 3, "mlp_layer_types": ["dense", "sparse", "sparse"]}


@pytest.fixture(scope="module")
def built(make_config, tmp_path_factory):
    """built(architecture, dtype) -> our target's MoE layer and our draft's, with references."""
    register_layers()

    @cache
    def write(architecture):
        model = TinyModel(architecture, num_layers=2, mtp=True)
        directory = model.write(tmp_path_factory.mktemp(architecture))
        tensors = {}
        for path in list(directory.glob("*.safetensors*")):
            tensors |= load_file(path) if path.suffix == ".safetensors" else {}
            path.unlink()
        for name in tensors:
            if name.endswith(("gate.weight", "correction_bias", "weights_proj.weight")):
                tensors[name] = tensors[name].float() * (1 + 2**-13)
        # transformers finds the draft's block only in the main file.
        save_file(tensors, directory / "model.safetensors", {"format": "pt"})
        return directory

    @cache
    def build(architecture, dtype):
        mtp = {"method": "mtp", "num_speculative_tokens": 1}
        config = make_config(write(architecture), dtype=dtype, speculative_config=mtp)
        with set_current_vllm_config(config):
            target = get_model(vllm_config=config).model
            draft_config = config.speculative_config.draft_model_config
            draft = get_model(vllm_config=config, model_config=draft_config).model
        for layer in config.compilation_config.static_forward_context.values():
            if isinstance(layer, CacheLayer):
                bind_poisoned_cache(layer, 3)
        third = AS_THIRD_LAYER | ({"indexer_types": ["full"] * 3} if architecture == GLM else {})
        reference = load_model(write(architecture), dtype, **third).model
        layers = {
            "target": (target.layers[MOE_LAYER], reference.layers[MOE_LAYER]),
            "draft": (draft.layers[str(DRAFT_LAYER)].mtp_block, reference.layers[DRAFT_LAYER]),
        }
        return SimpleNamespace(layers=layers, rank=Rank(config, 2), reference=reference)

    return build


@pytest.fixture(params=[(V32, "target"), (V32, "draft"), (GLM, "target")], ids="-".join)
def bf16(request, built):
    """Our layer, transformers' and the rank. A test may overwrite weights."""
    architecture, role = request.param
    models = built(architecture, "bfloat16")
    with torch.no_grad():
        yield *models.layers[role], models.rank


def routing_of(layer, rank, hidden, monkeypatch):
    """The weight of every expert, as the layer's routing operator gives it."""
    calls, weights = layer.mlp.experts._ops._calls, torch.zeros(len(hidden), 16)
    route = calls[ROUTE_EXPERTS]

    def record(*arguments):
        chosen_weights, experts = route(*arguments)
        weights.scatter_(1, experts.long(), chosen_weights)
        return chosen_weights, experts

    monkeypatch.setitem(calls, ROUTE_EXPERTS, record)
    with rank.running(Step([(len(hidden), len(hidden))], TABLE)):
        layer.mlp(hidden)
    return weights


def reference_routing(layer, hidden):
    _, weights, experts = layer.mlp.gate(hidden)
    return torch.zeros(len(hidden), 16).scatter_(1, experts, weights)


def picks_of(layer, rank, hidden, low_rank_query):
    attention, tokens = layer.self_attn.mla_attn, len(hidden)
    picks = torch.empty(tokens, attention.topk_indices_buffer.shape[1], dtype=torch.int32)
    with rank.running(Step([(tokens, tokens)], TABLE)):
        (key, weights), rope = attention._indexer_inputs(hidden), Rope.of_position_zero(hidden)
        attention._store_key(key, rope)
        attention._pick(weights, Normed(low_rank_query), rope, picks)
    return set(picks[-1].tolist())


def reference_picks(layer, hidden, low_rank_query):
    tokens = len(hidden)
    no_rotation = hidden.new_ones(1, tokens, 64), hidden.new_zeros(1, tokens, 64)
    causal = torch.ones(1, tokens, tokens, dtype=torch.bool).tril()
    picks = layer.self_attn.indexer(hidden[None], low_rank_query[None], no_rotation, causal, None)
    return set(picks[0, -1].tolist())


@pytest.mark.parametrize("role", ["target", "draft"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_weight_that_transformers_loads_in_fp32_is_loaded_whole(
    built, architecture, dtype, role
):
    ours, theirs = (each.state_dict() for each in built(architecture, dtype).layers[role])
    wide = {name: each for name, each in theirs.items() if each.dtype == torch.float32}
    assert len(wide) == (3 if dtype == "float16" else 2)
    for name, expected in wide.items():
        torch.testing.assert_close(ours[name], expected, atol=0, rtol=0)


@pytest.mark.parametrize("winner", RIVALS)
@pytest.mark.parametrize("margin_in", ["product", "weight", "bias"])
def test_a_near_tie_between_experts(bf16, monkeypatch, margin_in, winner):
    ours, theirs, rank = bf16
    hidden = torch.zeros(1, 192, dtype=torch.bfloat16)
    hidden[0, :2] = 1
    gate, bias = torch.zeros(16, 192), torch.full((16,), 0.5)
    gate[SURE, 0], gate[RIVALS, 0] = 12, 8
    if margin_in == "bias":
        bias[winner] += 2**-12
    else:  # logits of 8 and 8 + 2^-9
        gate[winner, int(margin_in == "product")] += 2**-9
    for layer in (ours, theirs):
        layer.mlp.gate.weight.copy_(gate)
        layer.mlp.gate.e_score_correction_bias.copy_(bias)

    expected = reference_routing(theirs, hidden)
    assert set(expected[0].nonzero().flatten().tolist()) == {*SURE, winner}
    # The weights come scaled, and closer than 16 bits could hold them.
    torch.testing.assert_close(routing_of(ours, rank, hidden, monkeypatch), expected)


def test_experts_that_nearly_cancel_are_summed_in_fp32(bf16):
    """Experts 0 and 1 give opposite results, under weights that bf16 would make equal."""
    ours, theirs, rank = bf16
    hidden = torch.zeros(1, 192, dtype=torch.bfloat16)
    hidden[0, 0] = 1
    gate, gate_up = torch.zeros(16, 192), torch.zeros(16, 256, 192)
    gate[:4, 0] = torch.tensor([8, 8.5, 8, 8])
    gate_up[:, [0, 128], 0] = 32
    down = torch.zeros(16, 192, 128)
    down[:2, :, 0] = torch.tensor([[1], [-1]])
    experts = ours.mlp.experts.routed_experts
    for stack in (experts.w13_weight, theirs.mlp.experts.gate_up_proj):
        stack.copy_(gate_up)
    for stack in (experts.w2_weight, theirs.mlp.experts.down_proj):
        stack.copy_(down)
    for layer in (ours, theirs):
        layer.mlp.gate.weight.copy_(gate)
        layer.mlp.gate.e_score_correction_bias.zero_()
        layer.mlp.shared_experts.down_proj.weight.zero_()

    expected = theirs.mlp(hidden[None])[0]
    with rank.running(Step([(1, 1)], TABLE)):
        assert torch.equal(ours.mlp(hidden), expected) and expected.all()


@pytest.mark.parametrize("winner", [0, 1])
@pytest.mark.parametrize("role", ["target", "draft"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@torch.no_grad()
def test_a_near_tie_between_keys(built, dtype, role, winner):
    """Keys 0 and 1 compete for the last place, each through a head of its own.

    In bf16 a third head adds 2^-12 to one's score. In fp16 one's head weighs 2^-12 more.
    """
    models = built(V32, dtype)
    ours, theirs = models.layers[role]
    tokens, kind = ours.self_attn.mla_attn.topk_indices_buffer.shape[1] + 1, getattr(torch, dtype)
    hidden = torch.zeros(tokens, 192, dtype=kind)
    hidden[0, 0] = hidden[1, 1] = hidden[2:, 2] = 1
    wk, head_weights = torch.zeros(128, 192), torch.zeros(64, 192)
    wk[[64, 65, 66], [0, 1, 2]] = 1
    wq = torch.zeros_like(theirs.self_attn.indexer.wq_b.weight).view(64, 128, -1)
    wq[[0, 1, 2, 3], [64, 65, 66, 64 + winner], 0] = 1
    head_weights[:3, 2] = torch.tensor([1, 1, 2])
    head_weights[3 if dtype == "bfloat16" else winner, 2] += 2**-12
    for indexer in (ours.self_attn.indexer, theirs.self_attn.indexer):
        indexer.wk.weight.copy_(wk)
        indexer.wq_b.weight.copy_(wq.flatten(0, 1))
        indexer.weights_proj.weight.copy_(head_weights)
        indexer.k_norm.weight.fill_(1)
        indexer.k_norm.bias.zero_()
    low_rank_query = torch.ones(tokens, wq.shape[-1], dtype=kind)

    expected = reference_picks(theirs, hidden, low_rank_query)
    assert expected == {winner, *range(2, tokens)}
    assert picks_of(ours, models.rank, hidden, low_rank_query) == expected


@pytest.mark.parametrize("role", ["target", "draft"])
@torch.no_grad()
def test_norms_of_rows_whose_squares_overflow_fp16(built, role):
    ours, theirs = built(GLM, "float16").layers[role]
    for name in ("input_layernorm", "self_attn.q_a_layernorm", "self_attn.indexer.k_norm"):
        norm, expected = ours.get_submodule(name), theirs.get_submodule(name)
        x = (1000 + 100 * randn(4, len(norm.weight))).half()
        torch.testing.assert_close(norm(x), expected(x))
    x, residual = (300 * randn(2, 4, 192)).round().half()  # whole, so their sums are exact
    expected = theirs.post_attention_layernorm(x + residual)
    torch.testing.assert_close(ours.post_attention_layernorm(x, residual)[0], expected)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_rope_tells_apart_positions_that_bf16_cannot(built, architecture):
    models = built(architecture, "bfloat16")
    positions = torch.arange(2040, 2048)
    expected = models.reference.rotary_emb(torch.empty(0, dtype=torch.bfloat16), positions[None])
    for ours, _ in models.layers.values():
        tables = ours.self_attn.mla_attn._rope_tables(positions)
        torch.testing.assert_close(torch.stack(tables), torch.cat(expected))


def test_softmax_keeps_the_weight_of_many_faint_keys():
    """A running bf16 sum of the 127 faint keys' terms would never leave the strong key's 1."""
    latent, rope = torch.zeros(2, 128, 512).bfloat16(), torch.zeros(2, 128, 64).bfloat16()
    latent[1, 0, 0] = rope[1, 0, 0] = 1
    query = torch.zeros(1, 1, 576, dtype=torch.bfloat16)
    query[..., 512] = 6
    key, value = torch.cat([latent, rope], -1)[None, 1:], latent[None, 1:]
    module = SimpleNamespace(num_key_value_groups=1, training=False)
    expected, _ = eager_attention_forward(module, query[None], key, value, None, 1.0)

    picks, batch = int32([list(range(128))]), Step([(1, 128)], [[1]]).batch
    out = OPS[SPARSE_ATTENTION](*query.split([512, 64], -1), (latent, rope), picks, batch, 1.0)
    assert torch.equal(out, expected[0]) and out[0, 0, 0] < 0.8
