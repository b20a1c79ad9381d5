"""Everything that vLLM's worker-side code asks of a device has an answer on an NPU.

A CPU run cannot show this: CUDA's names exist there as no-ops, and some branches are never taken.
"""

import ast
import inspect

import pytest
from vllm.platforms import Platform

from tests.ut.device.npu_vllm_scan import CUDA_TENSOR, HOST_BRANCH, device_uses, uses_in
from tests.ut.device.npu_wheel_source import aten_kernels, find, wheel_text
from vllm_ascend_sfa.platform import AscendSFAPlatform

_GUARD = "include/torch_npu/csrc/core/npu/impl/NPUGuardImpl.h"
_ALLOCATOR = "include/torch_npu/csrc/core/npu/NPUCachingAllocator.h"
_MODULE = "npu/__init__.py"
_STATISTICS = (_ALLOCATOR, "getDeviceStats(")

# torch's device-neutral names, and where the wheel implements the hook behind each.
NEUTRAL = {
    "torch.Event": (_GUARD, "synchronizeEvent("),
    "torch.Stream": (_GUARD, "getNewStream("),
    "torch.accelerator.current_device_index": (_GUARD, "getDevice("),
    "torch.accelerator.current_stream": (_GUARD, "getStream("),
    "torch.accelerator.empty_cache": (_ALLOCATOR, "c10::DeviceAllocator::emptyCache"),
    "torch.accelerator.empty_host_cache": (
        "include/torch_npu/csrc/core/npu/CachingHostAllocator.h",
        "HostAllocator",
    ),
    "torch.accelerator.get_memory_info": (_ALLOCATOR, "getMemoryInfo("),
    "torch.accelerator.is_available": (_MODULE, "def is_available("),
    "torch.accelerator.max_memory_allocated": _STATISTICS,
    "torch.accelerator.memory_allocated": _STATISTICS,
    "torch.accelerator.memory_reserved": _STATISTICS,
    "torch.accelerator.memory_stats": _STATISTICS,
    "torch.accelerator.reset_peak_memory_stats": (_ALLOCATOR, "resetPeakStats("),
    "torch.accelerator.set_stream": (_GUARD, "exchangeStream("),
    "torch.accelerator.synchronize": (_GUARD, "synchronizeDevice("),
}

# Sites that run nothing of CUDA's on an NPU: why, and the names that were read there.
REVIEWED = {
    "the worker or its graph manager overrides it": {
        "v1/worker/gpu_worker.py:init_device": (
            CUDA_TENSOR,
            "current_platform.check_if_supports_dtype",
            "torch.accelerator.device_count",
            "torch.accelerator.set_device_index",
        ),
        "v1/worker/gpu/cudagraph_utils.py:capture": ("torch.cuda.CUDAGraph", "torch.cuda.graph"),
    },
    "it is behind a test for a CUDA platform": {
        "distributed/parallel_state.py:__init__": (CUDA_TENSOR,),
        "distributed/parallel_state.py:_platform_device_type": (CUDA_TENSOR,),
        "model_executor/layers/fused_moe/runner/shared_experts.py:__init__": ("torch.cuda.Event",),
        "model_executor/model_loader/weight_utils.py:runai_safetensors_weights_iterator": (
            CUDA_TENSOR,
        ),
        "utils/torch_utils.py:current_stream": ("torch.cuda.set_stream",),
        "v1/worker/gpu/model_runner.py:shutdown": ("torch._C._cuda_clearCublasWorkspaces",),
        "v1/worker/gpu_worker.py:_scoped_allocator_max_split": (
            "torch.cuda.memory._snapshot",
            "torch.cuda.memory.get_allocator_backend",
        ),
    },
    "its option is refused at start-up": {
        "distributed/parallel_state.py:_init_process_group_for_split_group": (CUDA_TENSOR,),
        "model_executor/model_loader/weight_utils.py:fastsafetensors_weights_iterator": (
            CUDA_TENSOR,
        ),
        "v1/worker/gpu/ubatch_utils.py:begin_capturable_run": (
            "torch.accelerator.set_device_index",
            "torch.cuda.current_blas_handle",
        ),
    },
    "only gloo groups get there, which vLLM builds itself": {
        "distributed/utils.py:stateless_init_torch_distributed_process_group": (
            "current_platform.stateless_init_device_torch_dist_pg",
        ),
    },
    "it wraps the function and does not call it": {
        "utils/torch_utils.py:<module>": ("torch.cuda.set_stream",),
    },
    "only vLLM's tests call it": {
        "utils/torch_utils.py:create_kv_caches_with_random": (CUDA_TENSOR,),
        "utils/torch_utils.py:create_kv_caches_with_random_flash": (CUDA_TENSOR,),
    },
    "the other branch is the same call on the HCCL group": {
        "distributed/parallel_state.py:broadcast_tensor_dict": (HOST_BRANCH,),
        "distributed/parallel_state.py:irecv_tensor_dict": (HOST_BRANCH,),
        "distributed/parallel_state.py:isend_tensor_dict": (HOST_BRANCH,),
    },
    "the tensor is in host memory on every platform": {
        "utils/torch_utils.py:async_tensor_h2d": (HOST_BRANCH,),
        "v1/utils.py:tensor_data": (HOST_BRANCH,),
    },
}


def platform_answers(attribute):
    if not hasattr(AscendSFAPlatform, attribute):
        # vLLM then looks in torch.npu, and returns None if that lacks it too.
        return find(f"torch_npu.npu.{attribute}") is not None
    inherited = vars(Platform).get(attribute) if attribute not in vars(AscendSFAPlatform) else None
    function = getattr(inherited, "__func__", inherited)
    return not inspect.isfunction(function) or (
        "NotImplementedError" not in function.__code__.co_names
    )


def unanswered(uses, replacements):
    return {
        (site, name)
        for name, sites in uses.items()
        if name not in NEUTRAL and name not in replacements
        if not (name.startswith("current_platform.") and platform_answers(name.split(".")[1]))
        for site in sites
    }


def test_every_use_is_answered_or_reviewed(npu):
    reviewed = {
        (site, name)
        for sites in REVIEWED.values()
        for site, names in sites.items()
        for name in names
    }
    assert unanswered(device_uses(), npu.module.NpuDevice().torch_replacements()) == reviewed


def test_each_replacement_is_needed_and_is_its_namesake(npu):
    for name, replacement in npu.module.NpuDevice().torch_replacements().items():
        assert device_uses()[name]
        assert replacement is getattr(npu.api, name.removeprefix("torch.cuda."))


def test_the_wheel_implements_the_neutral_names():
    assert [name for name, (file, hook) in NEUTRAL.items() if hook not in wheel_text(file)] == []


def test_the_wheel_implements_what_vllm_does_only_with_pinned_memory_and_streams():
    assert {"_pin_memory", "is_pinned", "record_stream"} <= aten_kernels().keys()


@pytest.mark.parametrize(
    "line",
    [
        "torch.cuda.synchronize()",
        "torch.accelerator.device_index(0)",
        "x.cuda()",
        "torch.zeros(1, device='cuda')",
        "a if x.is_cpu else b",
        "current_platform.num_compute_units()",
        "current_platform.get_arch_list()",
    ],
)
def test_a_new_use_is_noticed(line):
    uses = {name: [site] for name, site in uses_in(ast.parse(f"def step(): {line}"))}
    assert [site for site, _ in unanswered(uses, {})] == ["step"]


@pytest.mark.parametrize("option", [{"load_format": "fastsafetensors"}, {"ubatch_size": 2}])
def test_the_options_that_lead_to_cuda_are_refused(make_config, option):
    with pytest.raises(ValueError, match="vllm-ascend-sfa does not support"):
        make_config(**option)
