"""What `plan` expects of a step, for comparison with what was counted."""

from vllm.config import VllmConfig

from benchmarks.simulation.layouts import PREFIX, Load
from vllm_ascend_sfa.runner.step_memory import layer_steps, peak_bytes
from vllm_ascend_sfa.token_split import splits_tokens
from vllm_ascend_sfa.tools.plan.counts import rows_per_pick, sent_bytes


def planned(config: VllmConfig, chip: str, load: Load) -> dict[str, int]:
    is_prefill = load.phase == "prefill"
    positions = config.cache_config.block_size * config.parallel_config.decode_context_parallel_size
    context = PREFIX + load.unshared_blocks(positions) * positions
    own = load.tokens // (config.parallel_config.prefill_context_parallel_size if is_prefill else 1)
    steps = layer_steps(config, chip, own, is_prefill and splits_tokens(config, own))
    figures = {
        "sent": sent_bytes(config, load.tokens, is_prefill, chip, context).total,
        "peak_bytes": max(map(peak_bytes, steps)),
    }
    if is_prefill:
        figures["rows_per_pick"] = rows_per_pick(config, load.tokens)
    return figures
