"""Finding what vLLM's worker-side code asks of its device."""

import ast
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import vllm

from tests.ut.device.npu_wheel_source import dotted_name

# What the worker, the runner, the executors and the two model families run.
PATTERNS = """
    forward_context.py
    distributed/communication_op.py
    distributed/device_communicators/base_device_communicator.py
    distributed/device_communicators/shm_broadcast.py
    distributed/parallel_state.py
    distributed/pp_transport/__init__.py
    distributed/utils.py
    model_executor/layers/fused_moe/layer.py
    model_executor/layers/fused_moe/routed_experts.py
    model_executor/layers/fused_moe/router/gate_linear.py
    model_executor/layers/fused_moe/runner/*.py
    model_executor/layers/fused_moe/unquantized_fused_moe_method.py
    model_executor/layers/layernorm.py
    model_executor/layers/linear.py
    model_executor/layers/logits_processor.py
    model_executor/layers/rotary_embedding/base.py
    model_executor/layers/rotary_embedding/deepseek_scaling_rope.py
    model_executor/layers/vocab_parallel_embedding.py
    model_executor/model_loader/base_loader.py
    model_executor/model_loader/default_loader.py
    model_executor/model_loader/dummy_loader.py
    model_executor/model_loader/utils.py
    model_executor/model_loader/weight_utils.py
    model_executor/models/deepseek_mtp.py
    model_executor/models/deepseek_v2.py
    model_executor/models/utils.py
    model_executor/offloader/base.py
    utils/gc_utils.py
    utils/mem_utils.py
    utils/torch_utils.py
    v1/engine/core.py
    v1/engine/utils.py
    v1/executor/abstract.py
    v1/executor/multiproc_executor.py
    v1/executor/ray_*.py
    v1/executor/uniproc_executor.py
    v1/utils.py
    v1/worker/dp_utils.py
    v1/worker/gpu/**/*.py
    v1/worker/gpu_worker.py
    v1/worker/iteration_timing.py
    v1/worker/utils.py
    v1/worker/worker_base.py
    v1/worker/workspace.py
"""

_DEVICE_NAME = re.compile(
    r"torch\.(cuda|accelerator)\.[\w.]+|torch\.(Stream|Event)\b|torch\._C\._cuda\w*"
    r"|current_platform\.\w+"
)
CUDA_TENSOR = "a tensor or device on CUDA"
HOST_BRANCH = "a branch on tensor.is_cpu"
_WORTH_PARSING = re.compile(rf"{_DEVICE_NAME.pattern}|\.cuda\(|\"cuda|\.is_cpu\b")


@cache
def device_uses():
    """Each name, with the `file:function` sites at which it is evaluated."""
    root, uses = Path(vllm.__file__).parent, defaultdict(set)
    for pattern in PATTERNS.split():
        files = list(root.glob(pattern))
        assert files, f"vLLM has no {pattern}"
        for file in files:
            if _WORTH_PARSING.search(source := file.read_text()):
                for name, function in uses_in(ast.parse(source)):
                    uses[name].add(f"{file.relative_to(root)}:{function}")
    return uses


def uses_in(node, function="<module>"):
    if isinstance(node, ast.FunctionDef) and function == "<module>":
        function = node.name
    if name := _device_name(node):
        yield name, function
        return
    for field, value in ast.iter_fields(node):
        # Naming CUDA in an annotation or a comparison asks nothing of it.
        if field not in ("annotation", "returns"):
            for child in value if isinstance(value, list) else [value]:
                compared = isinstance(node, ast.Compare) and isinstance(child, ast.Constant)
                if isinstance(child, ast.AST) and not compared:
                    yield from uses_in(child, function)


def _device_name(node):
    if isinstance(node, ast.Constant):
        return CUDA_TENSOR if re.fullmatch(r"cuda(:\d*)?", str(node.value)) else None
    if not isinstance(node, ast.Attribute):
        return None
    name = dotted_name(node) or ""
    if _DEVICE_NAME.fullmatch(name):
        return name
    if name == "torch.version.cuda":
        return None
    return {"cuda": CUDA_TENSOR, "is_cpu": HOST_BRANCH}.get(node.attr)
