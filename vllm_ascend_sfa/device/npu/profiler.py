"""vLLM's `--profiler-config` on torch_npu's profiler. vLLM's base class counts the steps."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch_npu import profiler
from vllm.config import ProfilerConfig
from vllm.profiler.wrapper import WorkerProfiler

from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.log import logger

# "PrivateUse1" is torch's name for a plugin's device.
_ACTIVITIES = {"CPU": profiler.ProfilerActivity.CPU, "PrivateUse1": profiler.ProfilerActivity.NPU}


class NpuProfiler(WorkerProfiler):
    def __init__(self, config: ProfilerConfig) -> None:
        _refuse_what_cannot_be_recorded(config)
        super().__init__(config)
        self._config = config
        self._name = ""
        self._overrides: dict[str, Any] = {}
        self._unrecorded_steps = config.wait_iterations + config.warmup_iterations

    def set_output_name(self, worker_name: str) -> None:
        if not self._active:
            self._name = worker_name

    def set_profiler_kwargs(self, profiler_kwargs: dict[str, Any] | None) -> None:
        if not self._active:
            self._overrides = profiler_kwargs or {}

    def annotate_context_manager(self, name: str) -> AbstractContextManager[Any]:
        return torch.profiler.record_function(name)

    def _start(self) -> None:
        self._session = profiler.profile(**self._options() | self._overrides)
        self._session.start()

    def _profiler_step(self) -> bool:
        """Whether the step that begins is recorded."""
        if not self._unrecorded_steps:
            return True
        self._session.step()
        return self._session.step_num >= self._unrecorded_steps

    def _stop(self) -> None:
        self._session.stop()
        logger.info(
            "The NPU's trace is raw, so torch_profiler_use_gzip and "
            "torch_profiler_dump_cuda_time_total do not apply to it. "
            "torch_npu.profiler.profiler.analyse(%r) makes its timeline and its tables of times.",
            self._config.torch_profiler_dir,
        )

    def _options(self) -> dict[str, Any]:
        config, schedule = self._config, None
        if self._unrecorded_steps:
            schedule = profiler.schedule(
                wait=config.wait_iterations,
                warmup=config.warmup_iterations,
                active=config.active_iterations,
                repeat=1,
            )
        return {
            "activities": [_ACTIVITIES[each] for each in _activities(config)],
            "schedule": schedule,
            "record_shapes": config.torch_profiler_record_shapes,
            "profile_memory": config.torch_profiler_with_memory,
            "with_stack": config.torch_profiler_with_stack,
            "with_flops": config.torch_profiler_with_flops,
            # Level 1 adds each kernel's shapes and how busy its pipes were, and HCCL's transfers.
            "experimental_config": profiler._ExperimentalConfig(
                profiler_level=profiler.ProfilerLevel.Level1,
                aic_metrics=profiler.AiCMetrics.PipeUtilization,
            ),
            # The analysis starts processes, which vLLM's workers may not, and would stall serving.
            "on_trace_ready": profiler.tensorboard_trace_handler(
                config.torch_profiler_dir, self._name, analyse_flag=False
            ),
        }


def _activities(config: ProfilerConfig) -> list[str]:
    return list(config.torch_profiler_activities or _ACTIVITIES)


def _refuse_what_cannot_be_recorded(config: ProfilerConfig) -> None:
    if others := [each for each in _activities(config) if each not in _ACTIVITIES]:
        raise ConfigurationError(
            "torch_profiler_activities in --profiler-config",
            f"an NPU has no {others[0]} activity",
            'Use "CPU" for the host and "PrivateUse1" for the NPU, or leave it out for both',
        )
    if "://" in config.torch_profiler_dir:
        raise ConfigurationError(
            "torch_profiler_dir in --profiler-config",
            "torch_npu cannot write to a URI",
            "Use a local directory",
        )
