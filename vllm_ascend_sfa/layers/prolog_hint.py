"""Saying where `enable_mlapo` was asked for and cannot apply."""

from vllm.config import VllmConfig

from vllm_ascend_sfa.operators import operator_shapes, operators_for
from vllm_ascend_sfa.ops.mla_prolog import FUSED, MLA_PROLOG
from vllm_ascend_sfa.settings.layers import layer_specs
from vllm_ascend_sfa.settings.parsed import add_notice, settings_of


def note_unfused_layers(config: VllmConfig, chip: str | None) -> None:
    """`chip` is this host's, or that of the card that `plan` is asked about. None is the CPU."""
    settings = settings_of(config)
    if not settings.enable_mlapo:
        return
    if chip is None:
        add_notice(config, "enable_mlapo has no effect on a CPU.")
        return
    for layer in layer_specs(config):
        if why := FUSED.outside_limits(operator_shapes(config, layer), chip):
            add_notice(config, f"enable_mlapo has no effect on layers where {why}.")
        elif why := operators_for(config, layer).reasons.get(MLA_PROLOG.name):
            add_notice(config, f"enable_mlapo has no effect where {why}.")
        elif settings.weight_nz_mode == 0:
            add_notice(config, "enable_mlapo keeps its weights in NZ, though weight_nz_mode is 0.")
