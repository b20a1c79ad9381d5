import pytest
import torch
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as reference

from tests.ut import formulas
from tests.ut.steps import DTYPES, OPS, Products, int32, randn
from vllm_ascend_sfa.ops.matmul import bmm, linear
from vllm_ascend_sfa.ops.norm_rope import ADD_RMS_NORM, RMS_NORM, RMS_NORM_QUANTISED, ROPE


def assert_rounded_once(result, exact, dtype):
    assert result.dtype == dtype
    tolerance = max(torch.finfo(dtype).eps / 2, 1e-6)
    torch.testing.assert_close(result.double(), exact, rtol=tolerance, atol=1e-5)


def rms_norm(x, weight, epsilon):
    return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt() * weight.double()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1e-3, 1, 1e3], ids=["near epsilon", "unit", "squares overflow"])
def test_norms(dtype, size):
    x, residual = (randn(2, 5, 96) * size).to(dtype)
    weight = randn(96, seed=1, dtype=dtype)
    before = x.clone(), residual.clone()
    total = x.double() + residual.double()

    assert_rounded_once(OPS[RMS_NORM](x, weight, 1e-6), rms_norm(x.double(), weight, 1e-6), dtype)
    normed, summed = OPS[ADD_RMS_NORM](x, residual, weight, 1e-6)
    assert_rounded_once(normed, rms_norm(total, weight, 1e-6), dtype)
    assert_rounded_once(summed, total, dtype)
    torch.testing.assert_close((x, residual), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_matches_transformers(dtype, interleaved):
    x = randn(7, 3, 128, dtype=dtype)[..., :64]
    angles = randn(7, 32, seed=1).repeat(1, 2) * 3
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    rotate = (
        reference.apply_rotary_pos_emb_interleave if interleaved else reference.apply_rotary_pos_emb
    )
    expected, _ = rotate(x.double(), x.double(), cos.double(), sin.double())
    assert_rounded_once(OPS[ROPE](x, cos, sin, interleaved), expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_products_run_in_fp32_on_the_cpu(dtype):
    x, weight, bias = (randn(*shape, dtype=dtype) for shape in [(2, 5, 32), (2, 32, 8), (8,)])
    with Products() as products:
        projected, batched = linear(x[0], weight[0].T, bias), bmm(x, weight)
    assert products.dtypes == {torch.float32}
    exact = x.double() @ weight.double()
    assert_rounded_once(projected, exact[0] + bias.double(), dtype)
    assert_rounded_once(batched, exact, dtype)


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("adds", [False, True])
def test_a_norm_that_also_rounds(adds, is_static):
    x, residual = randn(2, 5, 96, dtype=torch.bfloat16)
    weight = randn(96, seed=1, dtype=torch.bfloat16)
    static = (torch.tensor([2**-6]), int32([-21])) if is_static else None
    (floats, rows), total = OPS[RMS_NORM_QUANTISED](
        x, residual if adds else None, weight, 1e-6, static
    )
    exact = x.double() + adds * residual.double()
    assert_rounded_once(total, exact, torch.bfloat16)
    assert_rounded_once(floats, rms_norm(exact, weight, 1e-6), torch.bfloat16)
    if is_static:
        assert torch.equal(rows.values, (floats.double() * 64 - 21).round().clamp(-128, 127))
        assert rows.scales is None
    else:
        steps, scales = formulas.int8_steps(floats)
        assert rows.values.tolist() == steps.tolist()
        assert rows.scales.tolist() == scales.flatten().tolist()
