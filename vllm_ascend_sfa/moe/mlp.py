"""The dense MLP and the shared expert: vLLM's module, with the plugin's activation."""

from torch import Tensor, nn
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLP

from vllm_ascend_sfa.checkpoint.scheme import LinearWeights
from vllm_ascend_sfa.ops.linear import SWIGLU, SWIGLU_QUANTISE
from vllm_ascend_sfa.ops.linear.operands import Int8Rows
from vllm_ascend_sfa.ops.nz import as_nz
from vllm_ascend_sfa.ops.operator import Operators


class Swiglu(nn.Module):
    """It also rounds its result, in the same launch, for a down projection that would do so."""

    def __init__(self, ops: Operators, mlp: DeepseekV2MLP) -> None:
        super().__init__()
        self._run = ops[SWIGLU_QUANTISE] if takes_token_scales(mlp.down_proj) else ops[SWIGLU]

    def forward(self, x: Tensor) -> Tensor | Int8Rows:
        return self._run(x)


def use_operators(mlp: DeepseekV2MLP, ops: Operators) -> None:
    mlp.add_module("act_fn", Swiglu(ops, mlp))


def put_floats_in_nz(mlp: DeepseekV2MLP) -> None:
    """vLLM's own product reads them so, and a reload's copy keeps the layout."""
    for linear in (mlp.gate_up_proj, mlp.down_proj):
        if isinstance(linear.quant_method, UnquantizedLinearMethod):
            weight = linear.get_parameter("weight")
            weight.data = as_nz(weight.data)


def takes_token_scales(linear: nn.Module) -> bool:
    weights = getattr(linear, "quantised", None)
    return isinstance(weights, LinearWeights) and weights.takes_token_scales
