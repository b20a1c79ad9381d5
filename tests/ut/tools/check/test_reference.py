import pytest
import torch
from safetensors.torch import load_file, save_file

from vllm_ascend_sfa.tools.comparison.recording import make_prompts
from vllm_ascend_sfa.tools.reference.logprobs import Reference, load_model
from vllm_ascend_sfa.tools.reference.rounding import round_rotated, round_to_int8


def test_a_trace_equals_one_plain_forward_pass(glm_directory):
    (tokens,) = make_prompts([150])
    model, picks = load_model(glm_directory), {}
    for index in (0, 1, 3):
        model.model.layers[index].self_attn.indexer.register_forward_hook(
            lambda module, _inputs, output: picks.update({module.layer_idx: output[0].tolist()})
        )
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)

    trace = Reference(glm_directory).run(tokens)

    torch.testing.assert_close(trace.logprobs, expected, atol=1e-4, rtol=0)
    assert trace.selected.keys() == {0, 1, 3}
    for layer, rows in picks.items():
        visible = [sorted(key for key in row if key <= p) for p, row in enumerate(rows)]
        assert trace.selected[layer].tolist() == [row + [-1] * (96 - len(row)) for row in visible]


def test_a_checkpoint_with_a_weight_missing_is_refused(deepseek_directory, tmp_path):
    weights = load_file(deepseek_directory / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((deepseek_directory / "config.json").read_text())
    with pytest.raises(ValueError, match=r"lacks \['model.norm.weight'\]"):
        Reference(tmp_path)


def test_int8_rounds_each_tile_by_its_own_scale_with_ties_to_even():
    values = torch.zeros(384)
    values[:3] = torch.tensor([63.5, -1.25, 0.75])
    values[128:130] = torch.tensor([127.0, 0.75])
    expected = torch.zeros(384)
    expected[:3] = torch.tensor([63.5, -1.0, 1.0])
    expected[128:130] = torch.tensor([127.0, 1.0])
    assert torch.equal(round_to_int8(values), expected)


def test_hadamard_int8_has_the_error_of_uniform_rounding():
    values = torch.randn(256, 128, generator=torch.Generator().manual_seed(0))
    # The largest of 128 normal magnitudes is about 2.75, and bf16 adds 0.0017 in quadrature.
    expected = ((2.75 / 127) ** 2 / 12 + 0.0017**2) ** 0.5
    assert (round_rotated(values, round_to_int8) - values).std() == pytest.approx(
        expected, rel=0.05
    )
