"""The shared path on meta tensors, which have no host memory: reading one raises.

Every kernel on the way must also be one that torch_npu has. It runs any other on the CPU, with a
copy each way that no graph can hold.
"""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata

from tests.ut.device.npu_wheel_source import runs_on_npu
from tests.vendor import vendor_operators
from vllm_ascend_sfa.attention.dcp_prefill import gather_cache
from vllm_ascend_sfa.attention.layer import AttentionLayer
from vllm_ascend_sfa.attention.metadata import AscendSFAMetadataBuilder
from vllm_ascend_sfa.cache.batch import paged_slots, request_of_tokens
from vllm_ascend_sfa.cache.formats import LATENT_WIDTH, ROPE_WIDTH, indexer_format, main_format
from vllm_ascend_sfa.cache.layouts import ReplicatedLayout, ShardedLayout
from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.device.kernel_mode import KernelMode
from vllm_ascend_sfa.indexer.metadata import AscendSFAIndexerMetadataBuilder
from vllm_ascend_sfa.layers import register_layers
from vllm_ascend_sfa.layers.operators import operators_for
from vllm_ascend_sfa.ops.merge import merge_partials
from vllm_ascend_sfa.ops.selection import portable_operators
from vllm_ascend_sfa.paged.layer import cache_spec

META = torch.device("meta")
BLOCK_SIZE, COLUMNS, NUM_BLOCKS = 128, 16, 8
# The queries and the length of each request.
STEPS = {"prefill": [(1, 700), (130, 130), (40, 300)], "decode": [(1, 700), (1, 5)]}


class OnDevice(KernelMode):
    """An NPU's rules, where meta tensors are more lenient. A graph admits no copy from the host."""

    def __init__(self, in_graph=False):
        super().__init__()
        self._in_graph = in_graph
        self.launched = set()

    def launch(self, kernel, args, kwargs):
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        result = kernel(*args, **kwargs)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        if not any(tensor.is_meta for tensor in inputs + outputs):
            return result
        self.launched.add(kernel._opname)
        if kernel._opname in ("copy_", "_to_copy"):
            assert not self._in_graph or not any(t.is_cpu for t in inputs), "a copy from the host"
        else:
            assert not any(t.is_cpu and t.dim() for t in inputs), f"{kernel} got a host tensor"
        assert torch.float64 not in [t.dtype for t in outputs], f"{kernel} makes float64"
        assert kernel.namespace != "aten" or runs_on_npu(kernel), f"torch_npu lacks {kernel}"
        return result


def on_device(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device=META)


def common_metadata(requests):
    queries, lengths = torch.tensor(requests, dtype=torch.int32).T
    count, tokens = len(requests), int(queries.sum())
    return CommonAttentionMetadata(
        query_start_loc=on_device(count + 1),
        query_start_loc_cpu=torch.tensor([0, *queries.cumsum(0)], dtype=torch.int32),
        seq_lens=on_device(count),
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=count,
        num_actual_tokens=tokens,
        max_query_len=int(queries.max()),
        max_seq_len=int(lengths.max()),
        block_table_tensor=on_device(count, COLUMNS),
        slot_mapping=on_device(tokens, dtype=torch.int64),
        positions=on_device(tokens, dtype=torch.int64),
        is_prefilling=queries > 1,
        req_idx=np.arange(count),
    )


def build_metadata(config, main_spec, indexer_spec, common):
    attention = AscendSFAMetadataBuilder(main_spec, ["attention"], config, META)
    indexer = AscendSFAIndexerMetadataBuilder(indexer_spec, ["indexer"], config, META, COLUMNS)
    with OnDevice():
        return attention.build(0, common), indexer.build(0, common)


def cache_memory(spec):
    return on_device(NUM_BLOCKS * spec.page_size_bytes, dtype=torch.uint8)


@pytest.fixture(params=["portable", "ascend"])
def source(request, monkeypatch):
    """Whose operators the layers get. The vendor's run as the wheel's own Meta functions."""
    if request.param == "portable":
        yield request.param
        return
    monkeypatch.setattr(type(current_device()), "chip", lambda self: "950")
    with vendor_operators("950"):
        yield request.param


@pytest.fixture
def build_model(one_rank, monkeypatch):
    monkeypatch.setattr(current_platform, "device_type", "meta")
    # vLLM shares rope tables between all the models of a process.
    monkeypatch.setattr(rotary_embedding, "_ROPE_DICT", {})
    register_layers()

    def build(config):
        # Probes replay a CPU graph, which cannot be captured while meta is the default device.
        for layer in range(config.model_config.hf_text_config.num_hidden_layers):
            operators_for(config, layer)
        dtype = config.model_config.dtype
        with set_current_vllm_config(config), set_default_torch_dtype(dtype), META:
            return initialize_model(config)

    return build


@pytest.mark.parametrize(
    ("architecture", "cache_dtype", "windows"),
    [("deepseek_v32", "auto", [0]), ("glm_moe_dsa", "int8", [0]), ("deepseek_v32", "fp8", [0, 99])],
)
@torch.inference_mode()
@torch.compiler.set_stance("force_eager")
def test_the_model_runs_prefill_and_decode(
    make_config, checkpoint, build_model, source, architecture, cache_dtype, windows
):
    config = make_config(
        checkpoint(architecture, num_layers=2, mtp=True),
        dtype="bfloat16",
        kv_cache_dtype=cache_dtype,
        attention_config={"indexer_kv_dtype": cache_dtype},
        additional_config={"max_attention_window": windows},
    )
    model = build_model(config)
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    caches = {
        name: layer
        for name, layer in config.compilation_config.static_forward_context.items()
        if hasattr(layer, "spec")
    }
    specs = {isinstance(layer, AttentionLayer): layer.spec for layer in caches.values()}
    assert [spec.format.quantised for spec in specs.values()] == [cache_dtype != "auto"] * 2
    for layer in caches.values():
        layer.bind_kv_cache(cache_memory(layer.spec))

    for kind, requests in STEPS.items():
        common = common_metadata(requests)
        attention, indexer = build_metadata(config, specs[True], specs[False], common)
        by_layer = {name: indexer if "indexer" in name else attention for name in caches}
        tokens = common.num_actual_tokens
        with set_forward_context(by_layer, config), OnDevice(in_graph=kind == "decode") as rules:
            logits = model.compute_logits(model(on_device(tokens), common.positions))
        assert logits.shape == (tokens, config.model_config.get_vocab_size())
        # Both the indexer and the experts ran, and not their fake versions.
        expected = {"portable": {"topk", "silu"}, "ascend": {"npu_grouped_matmul"}}[source]
        assert expected <= rules.launched
        assert any("lightning_indexer" in name for name in rules.launched) == (source == "ascend")
        assert any("flash_attention" in name for name in rules.launched) == (source == "ascend")
        assert ("topk" in rules.launched) == (source == "portable" or any(windows))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
@pytest.mark.parametrize(("dcp_size", "interleave"), [(2, 1), (4, 128)])
def test_dcp_builds_gathers_and_merges(make_config, dcp_size, interleave, dtype):
    layout, ops = ShardedLayout(BLOCK_SIZE, dcp_size, interleave), portable_operators()
    main = cache_spec(main_format(dtype), layout)
    keys = cache_spec(indexer_format(dtype), ReplicatedLayout(BLOCK_SIZE, dcp_size))
    attention, indexer = build_metadata(
        make_config(), main, keys, common_metadata(STEPS["prefill"])
    )
    assert indexer.batch.block_table.shape == (3, COLUMNS * dcp_size)
    assert all(tensor.is_meta for tensor in (*indexer.batch, indexer.slots))
    cache = main.format.split(cache_memory(main), BLOCK_SIZE)

    def from_every_rank(tensor, dim=0):
        return torch.cat([tensor] * dcp_size, dim)

    with OnDevice():
        ((_, blocks, gathered_batch),) = attention.gathers
        gathered = gather_cache(layout, cache, blocks, from_every_rank)
    assert all(tensor.is_meta for tensor in (*gathered, *gathered_batch))

    latent, rope = (on_device(1, 4, w, dtype=torch.bfloat16) for w in (LATENT_WIDTH, ROPE_WIDTH))
    with OnDevice(in_graph=True):
        requests = request_of_tokens(attention.batch.query_ends, 1).unsqueeze(1)
        picks = layout.local_picks(on_device(1, 96), rank=1)
        slots = paged_slots(attention.batch.block_table, BLOCK_SIZE, requests, picks)
        partials = ops.partial_attention(latent, rope, cache, slots, 0.1)
        merged = merge_partials(*(from_every_rank(each.unsqueeze(0)) for each in partials))
    assert merged.shape == latent.shape


@pytest.mark.parametrize(
    ("mistake", "symptom"),
    [
        (lambda x: x.tolist(), "meta"),
        (lambda x: x.index_select(0, torch.arange(2)), "got a host tensor"),
        (lambda x: x.copy_(torch.ones(4)), "a copy from the host"),
        (lambda x: x.double(), "float64"),
        (lambda x: x.lgamma(), "torch_npu lacks"),
    ],
)
def test_the_rules_catch(mistake, symptom):
    with pytest.raises((AssertionError, NotImplementedError), match=symptom), OnDevice(True):
        mistake(on_device(4, dtype=torch.float32))
