"""Saying where a tuning hint for the MLPs and experts cannot apply."""

from vllm.config import VllmConfig

from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.models import model_spec
from vllm_ascend_sfa.operators import operator_shapes
from vllm_ascend_sfa.ops.experts import RUN_EXPERTS_W4A8
from vllm_ascend_sfa.settings.parsed import add_notice, settings_of


def note_idle_hints(config: VllmConfig) -> None:
    settings, chip = settings_of(config), current_device().chip()
    if settings.multistream_overlap_shared_expert:
        if chip is None:
            add_notice(config, "multistream_overlap_shared_expert has no effect on a CPU.")
        elif not model_spec(config).shared_experts:
            add_notice(config, "multistream_overlap_shared_expert: the model has no shared expert.")
    if settings.weight_nz_mode:
        if chip is None:
            add_notice(config, "weight_nz_mode has no effect on a CPU.")
        elif chip == "950":
            add_notice(config, "weight_nz_mode: on a 950, quantised weights stay in plain order.")
        elif RUN_EXPERTS_W4A8.used(operator_shapes(config)):
            add_notice(config, "weight_nz_mode: 4-bit experts stay in plain order.")
