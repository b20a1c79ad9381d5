"""Saying where `enable_mlapo` was asked for and cannot apply."""

from vllm.config import VllmConfig

from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.operators import operator_shapes, operators_for
from vllm_ascend_sfa.ops.mla_prolog import FUSED, MLA_PROLOG
from vllm_ascend_sfa.settings.layers import layer_specs
from vllm_ascend_sfa.settings.parsed import add_notice, settings_of


def note_unfused_layers(config: VllmConfig) -> None:
    if not settings_of(config).enable_mlapo:
        return
    if (chip := current_device().chip()) is None:
        add_notice(config, "enable_mlapo has no effect on a CPU.")
        return
    for layer in layer_specs(config):
        shapes = operator_shapes(config, layer)
        if not shapes.fuses_prolog:
            add_notice(config, "enable_mlapo has no effect under VLLM_RELOAD_MODE=direct.")
        elif why := FUSED.outside_limits(shapes, chip):
            add_notice(config, f"enable_mlapo has no effect on layers where {why}.")
        elif why := operators_for(config, layer).reasons.get(MLA_PROLOG.name):
            add_notice(config, f"enable_mlapo has no effect where {why}.")
