"""The portable operators and the address arithmetic: right, and exact on every chip's AI Core."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_map_only
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy
from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

from tests.checkpoints import write_checkpoint
from tests.dry_npu import card
from tests.dry_npu.calls import CHIPS
from tests.ut import formulas
from tests.ut.ops.ascend.calls import C8_OPERATORS, PORTABLE, SMALL, SMALL_FP8, probe_cases
from tests.ut.ranks import cache_layers
from tests.ut.steps import Step, int32, randn
from vllm_ascend_sfa.cache.batch import request_of_tokens
from vllm_ascend_sfa.cache.formats import indexer_format
from vllm_ascend_sfa.cache.layouts import ReplicatedLayout, ShardedLayout
from vllm_ascend_sfa.cache.spec import cache_spec
from vllm_ascend_sfa.device import current_device
from vllm_ascend_sfa.indexer.metadata import AscendSFAIndexerMetadataBuilder
from vllm_ascend_sfa.layers import register_layers
from vllm_ascend_sfa.layers.mla import SparseMLA
from vllm_ascend_sfa.ops.experts.operands import Held
from vllm_ascend_sfa.ops.selection import Selector

CPU, NPU = torch.device("cpu"), torch.device("npu", 0)
SHAPES = {
    "bf16": SMALL,
    "fp16": replace(SMALL, dtype=torch.float16),
    "fp8": SMALL_FP8,
}
# With blocks of 128, the slots of these are odd numbers that fp32 cannot hold.
HIGH_BLOCKS = [[2**19 + 1, 2**18 + 3, 7], [5, 2**19 + 5, 2**17 + 1]]


@pytest.fixture(autouse=True)
def on_the_first_npu():
    current_device().activate(0)


@pytest.fixture(scope="module")
def one_rank(make_config, tmp_path_factory):
    """vLLM's process groups, over HCCL, with this process as their only member."""
    rendezvous = tmp_path_factory.mktemp("hccl") / "store"
    with set_current_vllm_config(make_config()):
        parallel_state.init_distributed_environment(1, 0, f"file://{rendezvous}", 0, "hccl")
        parallel_state.initialize_model_parallel()
    yield
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()


@contextmanager
def only_on_the_ai_core(chips=CHIPS):
    with card.watching() as launches:
        yield launches
    assert launches and card.faults(launches, chips) == []


def on_npu(values):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(NPU), values)


def assert_same_on_both_devices(name, shapes, chips=CHIPS, **options):
    cases = (probe_cases(name, shapes, device) for device in (NPU, CPU))
    for case, twin in zip(*cases, strict=True):
        with only_on_the_ai_core(chips):
            returned = PORTABLE[name](*case.arguments, **options)
        expected = twin.results(PORTABLE[name](*twin.arguments, **options))
        assert case.disagreement(case.results(returned), expected) is None


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("name", PORTABLE)
def test_every_operator(name, dtype):
    assert_same_on_both_devices(name, SHAPES[dtype])


@pytest.mark.parametrize("name", C8_OPERATORS)
def test_fp8_caches_on_a_950(name):
    with card.posing_as("950"):
        assert_same_on_both_devices(name, SHAPES["fp8"], ["950"])


@pytest.mark.parametrize(("chip", "dtype"), [("A2", "float32"), ("950", "float16")])
def test_the_vendors_indexer_gets_fp32_head_weights_where_it_takes_them(chip, dtype):
    (case,) = probe_cases("select_topk", SHAPES["fp16"], NPU)
    query, *others = case.arguments
    with card.posing_as(chip), only_on_the_ai_core([chip]) as calls:
        use = "select_topk", replace(SHAPES["fp16"], main_c8=None, indexer_c8=None)
        Selector(chip, NPU).choose(use).candidate.run(
            query._replace(weights=query.weights.float()), *others
        )
    assert [call.tensors[2].dtype for call in calls if call.kernel == "LightningIndexer"] == [dtype]


@pytest.mark.parametrize("window", [10, 30], ids=["within the top-k", "beyond it"])
@pytest.mark.parametrize("name", ["select_topk", "select_topk_c8"])
def test_selection_in_a_window(name, window):
    assert_same_on_both_devices(name, SMALL, window=window)


@pytest.mark.parametrize(("tokens", "top_k"), [(1, 1), (300, 4)])
def test_experts_for_one_choice_and_for_tiles_of_many(tokens, top_k):
    weights, experts = randn(tokens, 9).sigmoid().topk(top_k)
    stacks = randn(8, 32, 24, seed=1) / 5, randn(8, 24, 16, seed=2) / 4

    def run(x, weights, experts, *stacks):
        results = PORTABLE["run_experts"](x, experts, Held(1, 9), *stacks)
        return PORTABLE["combine_experts"](results, weights, None)

    arguments = randn(tokens, 24), weights, experts.int(), *stacks
    with only_on_the_ai_core():
        out = run(*on_npu(arguments))
    torch.testing.assert_close(out.cpu(), run(*arguments))


@pytest.mark.parametrize(("dcp_size", "interleave"), [(2, 1), (3, 16)])
def test_picks_become_the_shards_slots(dcp_size, interleave):
    step, rank = Step([(1, 700), (3, 600)], HIGH_BLOCKS, padding=1), dcp_size - 1
    picks, layout = step.random_picks(48), ShardedLayout(128, dcp_size, interleave)
    batch, device_picks = on_npu((step.batch, picks))
    with only_on_the_ai_core():
        requests = request_of_tokens(batch.query_ends, step.num_tokens).unsqueeze(1)
        slots = layout.picked_slots(batch.block_table, requests, device_picks, rank)

    expected = torch.full_like(picks, -1)
    for token, (request, _) in enumerate(step.tokens):
        every = (
            formulas.main_slot(step.table[request], pick, 128, dcp_size, interleave, rank)
            for pick in picks[token].tolist()
        )
        own = int32([slot for slot in every if slot >= 0])
        expected[token, : len(own)] = own
    assert torch.equal(slots.cpu(), expected) and expected.max() > 2**24


@pytest.mark.parametrize("dcp_size", [1, 2])
@pytest.mark.parametrize(
    ("requests", "padding"),
    [([(1, 302), (1, 258)], 0), ([(1, 202), (0, 0)], 1), ([(1, 258), (150, 302)], 2)],
    ids=["decodes", "padded", "mixed"],
)
def test_the_indexers_table_and_slots(make_config, requests, padding, dcp_size):
    step = Step(requests, [blocks + [1] * 2045 for blocks in HIGH_BLOCKS], padding)
    if not step.lengths[-1]:
        step.table[-1] = [0] * 2048
    starts, lengths = int32(step.query_starts), int32(step.lengths)
    positions = torch.tensor([position for _, position in step.tokens] + [999_999] * padding)
    common = CommonAttentionMetadata(
        query_start_loc=starts.to(NPU),
        query_start_loc_cpu=starts,
        seq_lens=lengths.to(NPU),
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=len(requests),
        num_actual_tokens=step.num_tokens,
        max_query_len=max(step.query_lens),
        max_seq_len=max(step.lengths),
        block_table_tensor=int32(step.table).to(NPU),
        slot_mapping=None,
        positions=positions.to(NPU),
    )
    spec = cache_spec(indexer_format(torch.bfloat16), ReplicatedLayout(128, dcp_size))
    builder = AscendSFAIndexerMetadataBuilder(spec, ["indexer"], make_config(), NPU, 2048)
    with only_on_the_ai_core():
        built = builder.build(0, common)

    expected = step.indexer_slots(128, dcp_size)
    assert built.slots.tolist() == expected + [-1] * padding and max(expected) > 2**24
    blocks = formulas.replicated_table(step.table[0], dcp_size)
    assert built.batch.block_table[0, :2].tolist() == blocks[:2]


@pytest.mark.parametrize("cache", ["auto", "int8"])
def test_vllms_block_copies(make_config, cache):
    indexer = {"indexer_kv_dtype": "int8"} if cache == "int8" else {}
    config = make_config(dtype="bfloat16", kv_cache_dtype=cache, attention_config=indexer)
    layers = cache_layers(config)
    sizes = [3 * layer.spec.page_size_bytes for layer in layers]
    memory = (torch.arange(sum(sizes)) % 61).to(torch.uint8).to(NPU)
    for layer, part in zip(layers, memory.split(sizes), strict=True):
        layer.bind_kv_cache(part)
    pages = [each for layer in layers for each in layer.pages()]
    expected = [each.cpu()[[0, 2, 2]] for each in pages]
    with only_on_the_ai_core():
        copy_kv_cache_blocks_inplace(pages, 3, [KVCacheBlockCopy(2, 1)])
    assert all(map(torch.equal, (each.cpu() for each in pages), expected))


@pytest.mark.parametrize("load", ["float", "quantised", "dummy", "draft"])
@pytest.mark.usefixtures("one_rank")
def test_the_up_projections_are_read_where_they_lie(make_config, checkpoint, tmp_path, load):
    directory = checkpoint("glm_moe_dsa", num_layers=2, mtp=True)
    if load == "quantised":
        directory = write_checkpoint(directory, tmp_path, "glm5-w8a8").directory
    config = make_config(
        directory,
        dtype="bfloat16",
        enforce_eager=True,
        load_format="dummy" if load == "dummy" else "auto",
        speculative_config={"method": "mtp", "num_speculative_tokens": 1},
    )
    model_config = config.speculative_config.draft_model_config if load == "draft" else None
    register_layers()
    with set_current_vllm_config(config):
        model = get_model(vllm_config=config, model_config=model_config)
    attention = next(each for each in model.modules() if isinstance(each, SparseMLA))
    arguments = on_npu((torch.arange(5), randn(5, 192, dtype=torch.bfloat16)))
    with set_forward_context(None, config), torch.inference_mode(), only_on_the_ai_core() as calls:
        attention(*arguments)

    weights = [call.tensors[1] for call in calls if call.kernel == "TransposeBatchMatMul"]
    # CANN copies any operand but a dense one.
    assert {(weight.shape, weight.strides) for weight in weights} == {
        ((8, 192, 512), (192 * 512, 512, 1)),
        ((8, 512, 256), (512 * 256, 256, 1)),
    }
