"""The pairs of vllm-ascend's tutorials are planned, and so is offload."""

import json
import shlex
import sys

import pytest

from tests.launch import CONFIGS, describe_model
from tests.ut.settings.refusal import refused
from vllm_ascend_sfa.tools.plan.card import Card
from vllm_ascend_sfa.tools.plan.output import as_json, as_text
from vllm_ascend_sfa.tools.plan.sizing import make_plan

MAIN_C8, INDEXER_C8 = "enable_sparse_sfa_c8", "enable_sparse_li_c8"
OVERLAP = "multistream_overlap_shared_expert"
COMMON = """--quantization ascend --enable-expert-parallel --seed 1024 --trust-remote-code
    --data-parallel-address 127.0.0.1 --data-parallel-rpc-port 16591"""
EXTERNAL = "--data-parallel-rank 1"
SHARDED = "-dp 4 -tp 8 -dcp 8 --cp-kv-cache-interleave-size 128 --data-parallel-size-local 2"

# The model, its weights, the card and the keys of both sides. Then for the prefill and the decode:
# the layout, the length, batched tokens, sequences, memory utilisation and drafts.
# fmt: off
PAIRS = {
    "V3.2": ("deepseek-v3.2", "v32-w8a8", "A3", (),
        (f"-dp 2 -tp 16 {EXTERNAL} --no-enable-prefix-caching", 68000, 32560, 64, 0.82, 1),
        (f"-dp 8 -tp 4 {EXTERNAL} --no-enable-prefix-caching", 68000, 12, 4, 0.95, 2)),
    "GLM-5": ("glm-5", "glm5-w8a8", "A3", (),
        (f"-dp 2 -tp 16 {EXTERNAL}", 131072, 4096, 64, 0.95, 1),
        (f"-dp 16 -tp 4 {EXTERNAL}", 200000, 32, 8, 0.92, 3)),
    "GLM-5.2": ("glm-5.2", "glm5-w4a8", "A3", (INDEXER_C8,),
        (f"-dp 4 -tp 8 {EXTERNAL}", 133120, 8192, 64, 0.92, 1),
        (f"-dp 32 -tp 1 {EXTERNAL}", 133120, 164, 32, 0.92, 5)),
    "GLM-5.2 with a pool": ("glm-5.2", "glm5-w4a8", "A2", (MAIN_C8, INDEXER_C8, OVERLAP),
        (f"-dp 4 -tp 8 {EXTERNAL}", 256000, 8192, 256, 0.95, 1),
        (f"-dp 8 -tp 4 {EXTERNAL}", 256000, 256, 128, 0.95, 3)),
    "GLM-5.2 1M": ("glm-5.2", "glm5-w4a8", "A3", (INDEXER_C8, OVERLAP, "enable_cpu_binding"),
        (SHARDED, 1024000, 16384, 8, 0.75, 1),
        (SHARDED, 1024000, 128, 32, 0.93, 3)),
}
# fmt: on


def transfer_options(role, with_pool):
    sizes = {"dp_size": 4, "tp_size": 8}
    pair = {
        "kv_connector": "MooncakeConnectorV1",
        "kv_role": role,
        "kv_port": "30000",
        "kv_connector_extra_config": {"use_ascend_direct": True, "prefill": sizes, "decode": sizes},
    }
    if not with_pool:
        return pair | {"engine_id": "0"}
    keys = {"lookup_rpc_port": "0", "load_async": True, "backend": "mooncake"}
    pool = {"kv_connector": "AscendStoreConnector", "kv_role": role}
    return {
        "kv_connector": "MultiConnector",
        "kv_role": role,
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {
            "connectors": [pair, pool | {"kv_connector_extra_config": keys}]
        },
    }


def arguments_of(side, role, keys, with_pool):
    layout, length, tokens, sequences, utilisation, drafts = side
    flags = f"""{COMMON} {layout} --max-model-len {length} --max-num-batched-tokens {tokens}
        --max-num-seqs {sequences} --gpu-memory-utilization {utilisation}"""
    own_key = "enable_dsa_cp" if role == "kv_producer" else "recompute_scheduler_enable"
    objects = {
        "--speculative-config": {"method": "deepseek_mtp", "num_speculative_tokens": drafts},
        "--additional-config": dict.fromkeys((*keys, own_key), True),
        "--kv-transfer-config": transfer_options(role, with_pool),
    }
    flags += " --enforce-eager" if role == "kv_producer" else ""
    return shlex.split(flags) + [f"{flag}={json.dumps(value)}" for flag, value in objects.items()]


@pytest.mark.parametrize("name", PAIRS)
def test_both_sides_of_a_tutorials_pair_fit_without_mooncake(name, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake", None)
    model, recipe, card, keys, *sides = PAIRS[name]
    folder = str(describe_model(tmp_path, model, recipe))
    prefill, decode = (
        make_plan([folder, *arguments_of(side, role, keys, "pool" in name)], Card.parse(card))
        for side, role in zip(sides, ("kv_producer", "kv_consumer"), strict=True)
    )
    assert (prefill.shortage, decode.shortage) == (None, None)
    assert prefill.handover_bytes is None and decode.handover_bytes
    if name == "V3.2":
        assert as_json(decode)["handover_bytes_per_rank"] == 68000 * 62 * (1152 + 256)
        assert "5.5 GiB to a rank" in as_text(decode)


def test_offload_is_sized_on_the_host_and_on_the_device():
    flags = [str(CONFIGS / "deepseek-v3.2"), "-tp", "16", "-dcp", "16", "--max-model-len", "4096"]
    flags += ["--hf-overrides", '{"num_hidden_layers": 4}']
    plain, plan = (make_plan(flags + more, None) for more in ([], ["--kv-offloading-size", "8"]))
    block = 4 * (128 * 1152 + 2048 * 256)
    blocks = 8 * 2**30 // 16 // block
    assert as_json(plain)["offload"] is None
    assert as_json(plan)["offload"] == {
        "tokens": blocks * 2048,
        "host_bytes_per_rank": blocks * block,
    }
    assert f"{blocks * 2048:,} tokens, in 0.5 GiB" in as_text(plan)
    assert plan.other_memory - plain.other_memory == 64 * 2**20
    with refused("--kv-offloading-size", "takes 0.04 GiB", "Raise it"):
        make_plan([*flags, "--kv-offloading-size", "0.01"], None)
