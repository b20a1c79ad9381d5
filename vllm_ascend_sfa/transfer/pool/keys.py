"""The names under which a pipeline stage keeps its blocks in the pool.

They are part of a stored format (docs/pool.md). A change that alters a name makes every pool
start cold, and one that alters a value's bytes under the same name gives wrong answers.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence

from vllm.config import VllmConfig

from vllm_ascend_sfa.cache.spec import SparseCacheSpec
from vllm_ascend_sfa.transfer.identity import engine_identity

FORMAT_VERSION = 1


def namespace(config: VllmConfig, groups: Sequence[Mapping[str, SparseCacheSpec]]) -> str:
    """`groups` has this stage's layers, in the order in which a value holds their planes."""
    parallel = config.parallel_config
    shards = parallel.decode_context_parallel_size
    interleave = parallel.cp_kv_cache_interleave_size if shards > 1 else 1
    planes = [
        [
            [layer, plane.name, plane.bytes_per_token, spec.layout.rows_per_page]
            for layer, spec in group.items()
            for plane in spec.format.planes
        ]
        for group in groups
    ]
    facts = json.dumps([engine_identity(config), planes], sort_keys=True)
    formats = {spec.format.name for group in groups for spec in group.values()}
    return ":".join(
        [
            f"sfa{FORMAT_VERSION}",
            config.model_config.hf_text_config.model_type,
            "+".join(sorted(formats)),
            f"block{config.cache_config.block_size}",
            f"dcp{shards}x{interleave}",
            hashlib.sha256(facts.encode()).hexdigest()[:32],
        ]
    )
