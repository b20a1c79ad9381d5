"""One case for each replacement, run alike on vLLM's kernels and on ours.

A case gets a scenario and `call`, which calls whatever is installed under the case's name. It
returns everything that the call may have changed, except what vLLM leaves undefined.
"""

import pkgutil
from types import SimpleNamespace

import numpy as np
import torch
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.worker.gpu.block_table import BlockTables, make_slot_mappings
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.prompt_logprob import PromptLogprobsWorker

from tests.ut.runner.replacements.scenario import (
    COMMON_TOKENS,
    CPU,
    MAX_MODEL_LEN,
    VOCAB_SIZE,
    Scenario,
    buffer_contents,
    draft_logits_cache,
    int32,
    rejection_sampler,
    starts_of,
)

RUNNER_PACKAGE = "vllm.v1.worker.gpu"
WHOLE_SAMPLER = "sample.sampler.Sampler.__call__"
WHOLE_REJECTION_SAMPLER = "spec_decode.rejection_sampler.RejectionSampler.__call__"
VERIFY = "spec_decode.rejection_sampler.RejectionSampler._verify"
SPECULATOR = "spec_decode.target_dependent_ar.speculator"
PROMPT_WORKER = "sample.prompt_logprob.PromptLogprobsWorker"
CASES = {}
NUM_SEEDS = {}


def case(name, num_seeds=4):
    def register(function):
        CASES[name], NUM_SEEDS[name] = function, num_seeds
        return function

    return register


def installed(name):
    return pkgutil.resolve_name(f"{RUNNER_PACKAGE}.{name}")


def scenario_for(name, seed, num_reqs=8):
    return Scenario(seed, num_reqs, speculative=name.startswith("spec_decode."))


def run_case(name):
    seeds = range(NUM_SEEDS[name])
    return [CASES[name](scenario_for(name, seed), installed(name)) for seed in seeds]


def assert_same(actual, expected):
    """Integers, dtypes and infinities must agree exactly."""
    if isinstance(expected, list | tuple):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_same(actual_item, expected_item)
    elif isinstance(expected, torch.Tensor):
        tolerance = 1e-5 if expected.is_floating_point() else 0
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    else:
        assert actual == expected


# Staged writes and block tables


@case("buffer_utils.StagedWriteTensor.apply_write", 2)
def staged_write(s, call):
    table = StagedWriteTensor((s.max_reqs, 1100), (torch.int32, torch.float32)[s.seed % 2], CPU)
    vector = StagedWriteTensor(s.max_reqs, torch.int32, CPU)
    call(table)
    for longest in (1090, 5):
        for place, row in enumerate(s.idx_mapping_np.tolist()):
            values = s.rng.integers(1, 99, longest if place == 0 else place % 4)
            table.stage_write(row, place % 7, values if place % 2 else values.tolist())
            vector.stage_write_elem(row, 2**30 + place + longest)
        call(table)
        call(vector)
    return table.gpu, vector.gpu, table._staged_write_len


def staged_block_tables(s, **settings):
    block_sizes = [4, 8, 4]
    widths = [MAX_MODEL_LEN // size for size in block_sizes]
    tables = BlockTables(block_sizes, s.max_reqs, s.max_tokens, widths, CPU, **settings)
    for row, length in zip(s.idx_mapping_np, s.computed + s.query_len, strict=True):
        ids = [s.rng.integers(1, 999, length // size + 1).tolist() for size in block_sizes]
        tables.append_block_ids(row, tuple(group[:1] for group in ids), overwrite=True)
        tables.append_block_ids(row, tuple(group[1:] for group in ids), overwrite=False)
    return tables


@case("buffer_utils.FusedStagedWriter.apply", 1)
def fused_write(s, call):
    tables = staged_block_tables(s)
    groups = tables.block_tables
    call(tables.fused_writer, groups, tables.block_table_ptrs, tables.block_table_strides)
    return [(group.gpu, group._staged_write_len) for group in groups]


@case("block_table.BlockTables.gather_block_tables", 2)
def gather_block_tables(s, call):
    tables = staged_block_tables(s, sliding_window_reach=[0, 0, 3])
    tables.apply_staged_writes()

    def defined_part(gathered, reqs):
        parts = [table.clone() for table in gathered]
        for part, num_blocks in zip(parts, tables.num_blocks.gpu, strict=True):
            is_stale = torch.arange(part.shape[1]) >= num_blocks[reqs, None]
            part[: len(reqs)][is_stale] = -1
        return parts

    everyone, few = s.idx_mapping, s.idx_mapping[2:5]
    computed = s.states.num_computed_tokens.gpu
    seen = [defined_part(call(tables, everyone, s.max_reqs, None, None, computed), everyone)]
    seen.append(defined_part(call(tables, few, 4), few))

    # Prefill context parallelism lists a request once for each of its chunks.
    chunks = few.repeat(2).int()
    out = tuple(torch.full((9, t.shape[1]), 7).int() for t in tables.input_block_tables)
    addresses = torch.tensor([table.data_ptr() for table in out], dtype=torch.uint64)
    seen.append(defined_part(call(tables, chunks, 8, out=out, out_ptrs=addresses), chunks))
    return seen, defined_part(out, chunks), defined_part(tables.input_block_tables, few)


@case("block_table.BlockTables.compute_slot_mappings")
def compute_slot_mappings(s, call):
    size, rank, interleave = [(1, 0, 1), (2, 1, 1), (4, 2, 2), (2, 0, 4)][s.seed]
    tables = staged_block_tables(s, cp_size=size, cp_rank=rank, cp_interleave=interleave)
    tables.apply_staged_writes()
    positions = torch.cat((s.positions(), torch.full((3,), 10_000)))
    reqs = s.idx_mapping.clone()
    reqs[s.seed] = -1
    out = make_slot_mappings(3, s.max_tokens, CPU) if s.seed % 2 else None
    padded = len(positions) + s.seed // 2  # A draft step passes only its requests' positions.
    slots = call(tables, reqs, s.query_start_loc, positions, padded, out=out)
    return slots, (tables.slot_mappings if out is None else out)[:, :padded]


# Inputs and request state


@case("input_batch.prepare_prefill_inputs")
def prepare_prefill_inputs(s, call):
    input_ids, states = s.integers(100, 200, s.max_tokens), s.states
    call(
        input_ids,
        states.next_prefill_tokens,
        s.idx_mapping,
        s.query_start_loc,
        states.all_token_ids.gpu,
        states.prefill_len.gpu,
        states.num_computed_tokens.gpu,
    )
    return input_ids, states.next_prefill_tokens


@case("input_batch.prepare_pos_seq_lens")
def prepare_pos_seq_lens(s, call):
    positions, seq_lens = s.integers(0, 99, s.max_tokens).long(), s.integers(1, 99, s.max_reqs)
    reqs, starts = s.idx_mapping[: 1 if s.seed == 2 else None], s.query_start_loc
    if s.seed == 3:  # Only decodes, and no padding.
        positions, starts = positions[: s.num_reqs], int32(range(s.num_reqs + 1))
    call(reqs, starts, s.states.num_computed_tokens.gpu, positions, seq_lens)
    return positions, seq_lens


@case("input_batch.combine_sampled_and_draft_tokens")
def combine_sampled_and_draft_tokens(s, call):
    input_ids, states = s.integers(100, 200, s.max_tokens), s.states
    if s.seed == 3:  # The drafts directly follow the prompt's last token.
        states.prefill_len.gpu[s.idx_mapping[0]] = s.seq_lens[0] - s.num_steps
    logits_indices = call(
        input_ids,
        s.idx_mapping,
        states.last_sampled_tokens,
        s.query_start_loc,
        s.seq_lens,
        states.prefill_len.gpu,
        states.draft_tokens,
        s.cu_num_logits,
        s.num_rows,
    )
    return logits_indices, input_ids


@case("input_batch.expand_idx_mapping")
def expand_idx_mapping(s, call):
    if s.seed == 1:  # Every request has all its drafts.
        return call(s.idx_mapping, 3 * s.num_reqs, int32(range(s.num_reqs + 1)) * 3, 3)
    return call(s.idx_mapping, s.num_rows, s.cu_num_logits, s.num_steps + 1)


@case("input_batch.get_num_sampled_and_rejected")
def get_num_sampled_and_rejected(s, call):
    num_sampled = int32(s.rng.integers(1, s.num_logits + 1))
    prefill_len = s.states.prefill_len.gpu
    return call(num_sampled, s.seq_lens, s.cu_num_logits, s.idx_mapping, prefill_len), num_sampled


@case("input_batch.post_update")
def post_update(s, call):
    states, on_last_stage = s.states, s.seed < 2
    reqs = s.idx_mapping.clone()
    # Skipped requests must not disturb the first or the last state row.
    for place, row in ((1, 0), (2, s.max_reqs - 1)):
        reqs[reqs == row] = int(reqs[place])
        reqs[place] = row
    reqs[4::3] = -1
    num_sampled = s.integers(0, s.num_steps + 2, s.num_reqs)
    num_sampled[1:3] = s.num_steps + 1
    sampled = s.text(s.num_reqs, s.num_steps + 1).long()
    sampled[torch.arange(s.num_steps + 1) >= num_sampled[:, None]] = -1
    counts = s.integers(0, 3, s.max_reqs, VOCAB_SIZE) if on_last_stage else None
    drafts = None if on_last_stage or not s.num_steps else s.text(s.num_reqs, s.num_steps).long()
    changed = [states.num_computed_tokens.gpu, states.last_sampled_tokens, counts]
    history = [states.all_token_ids.gpu, states.total_len.gpu]
    call(
        reqs,
        *changed,
        sampled,
        num_sampled,
        s.integers(0, 3, s.num_reqs),
        s.query_start_loc if on_last_stage else None,
        *history,
        drafts,
        states.draft_tokens,
    )
    return changed, history, states.draft_tokens


@case("input_batch.post_update_num_computed_tokens", 2)
def post_update_num_computed_tokens(s, call):
    call(s.idx_mapping, s.states.num_computed_tokens.gpu, s.query_start_loc)
    return s.states.num_computed_tokens.gpu


# Logits processors


@case("structured_outputs._apply_grammar_bitmask_kernel")
def apply_grammar_bitmask(s, call):
    logits = s.logits().to((torch.float32, torch.float16)[s.seed // 2])
    stride = s.num_steps + 1
    places = s.rng.permutation(s.num_reqs)[: s.num_reqs * 3 // 4]
    keys = int32([place * stride + position for place in places for position in range(stride)])
    bitmask = s.integers(-(2**31), 2**31, len(keys), 3)
    launch = call[(len(keys), 1)]
    launch(logits, VOCAB_SIZE, keys, s.cu_num_logits, bitmask, 3, VOCAB_SIZE, MASK_STRIDE=stride)
    return logits


@case("sample.penalties.PenaltiesState.apply_staged_writes", 2)
def admit_penalised_requests(s, call):
    state = s.sampler([{}]).penalties_state
    state.prompt_bin_mask.copy_(s.integers(-(2**31), 2**31, s.max_reqs, 3))
    state.output_bin_counts.copy_(s.integers(0, 9, s.max_reqs, VOCAB_SIZE))
    s.states.all_token_ids.gpu[s.idx_mapping[0], :2] = int32([31, VOCAB_SIZE - 1])
    for row in s.idx_mapping_np.tolist():
        state.add_request(row, SamplingParams(presence_penalty=1, repetition_penalty=1 + row))
    call(state)
    penalties = state.repetition_penalty.gpu, state.presence_penalty.gpu
    return state.prompt_bin_mask, state.output_bin_counts, penalties, state._new_penalties_reqs


@case("sample.penalties.PenaltiesState.apply")
def apply_penalties(s, call):
    options = [
        {"repetition_penalty": 1.5, "frequency_penalty": 0.3, "presence_penalty": -0.7},
        {"frequency_penalty": -1.1},
        {"repetition_penalty": 0.6},
        {},
        {"presence_penalty": 2.0},
    ]
    sampler = s.sampler([options, options, options[2:3], options[3:]][s.seed])
    ctx = s.context()
    ctx.input_ids[1:3] = 0  # With drafts: the same token twice.
    return call(sampler.penalties_state, s.logits(), ctx)


@case("sample.logit_bias.LogitBiasState.apply")
def apply_logit_bias(s, call):
    grammar = StructuredOutputsParams(regex="a")
    early = {"max_tokens": 50, "min_tokens": 30, "stop_token_ids": [0, 5, VOCAB_SIZE - 1]}
    options = [
        {"allowed_token_ids": [5, 9, 0], "logit_bias": {9: 2.5, 11: 1.0}, **early},
        {"logit_bias": dict(zip(s.distinct_tokens(4), [-100, 3, 0.5, 100], strict=True))},
        {"min_tokens": 5, "stop_token_ids": s.distinct_tokens(2)},
        {"allowed_token_ids": s.distinct_tokens(6)},
        {"allowed_token_ids": [5], **early},
        {},
    ]
    if s.seed >= 2:
        options.append({"allowed_token_ids": [5], "structured_outputs": grammar, **early})
        options.append({"allowed_token_ids": [5, 6], "structured_outputs": grammar, **early})
    state = s.sampler(options).logits_processors[0]
    ctx = s.context()
    on_the_edge = state.min_lens.gpu[ctx.expanded_idx_mapping] - 1 - s.seed % 2
    is_short = state.num_stop_token_ids.gpu[ctx.expanded_idx_mapping] == 2
    ctx.pos[is_short] = on_the_edge[is_short].long()
    return call(state, s.logits(), ctx)


@case("sample.bad_words.BadWordsState.apply")
def apply_bad_words(s, call):
    pairs = [[first, 10 + first] for first in range(COMMON_TOKENS)]
    triples = [[n // COMMON_TOKENS, n % COMMON_TOKENS, 20 + n] for n in range(COMMON_TOKENS**2)]
    # The first request has one output token, so only its prompt completes this word's prefix.
    s.states.total_len.gpu[s.idx_mapping[0]] = int(s.prompt_len[0]) + 1
    tail = s.states.all_token_ids.gpu[s.idx_mapping[0], s.prompt_len[0] - 1 :][:2].tolist()
    lists = [[[*tail, 40], [0], *pairs], pairs[:1], triples, None]
    state = s.sampler([{"_bad_words_token_ids": words} for words in lists]).logits_processors[2]
    return call(state, s.logits(), s.context())


MARKERS = [
    {"start": [0], "natural_end": [1], "forced_end": [1]},
    {"start": [0, 1], "natural_end": [2, 2], "forced_end": [1, 1, 2, 2]},
    {"start": [1, 0], "natural_end": [2, 0, 2], "forced_end": [0, 2, 0]},
    {"start": [2], "natural_end": [0, 0], "forced_end": [9]},
]
BUDGETS = [{"thinking_token_budget": budget} for budget in (0, 1, 2, None, 1)]


@case("sample.thinking_budget.ThinkingBudgetState.apply")
def apply_thinking_budget(s, call):
    total_len = s.states.total_len.gpu
    total_len[s.idx_mapping] = int32(s.prefill_len)
    state = s.sampler(BUDGETS, MARKERS[s.seed]).thinking_budget_state
    steps = []
    for step in range(7):
        steps.append(s.logits())
        call(state, steps[-1], s.context())
        fewest = 0 if step == 1 else s.num_steps // 2 + 1
        total_len += s.integers(fewest, s.num_steps + 2, s.max_reqs)
    return steps


@case("sample.thinking_budget.ThinkingBudgetState.apply_staged_writes", 2)
def admit_reasoning_requests(s, call):
    """vLLM searches the prompt at the first step and we on admission, so one step follows."""
    s.states.total_len.gpu[s.idx_mapping] = int32(s.prefill_len)
    state = s.sampler([{}], MARKERS[3 - s.seed]).thinking_budget_state
    state.cached_last_start.fill_(MAX_MODEL_LEN)
    for row in s.idx_mapping_np.tolist():
        state.add_request(row, SamplingParams(thinking_token_budget=0))
    call(state)
    logits = s.logits()
    state.apply(logits, s.context())
    return logits, state.cached_last_start, state.cached_last_end, state._reset_reqs


# Sampling


def per_request(s, values):
    return torch.tensor(np.resize(values, s.max_reqs), dtype=torch.float32)


@case("sample.states.SamplingStates.apply_temperature", 3)
def apply_temperature(s, call):
    values = [[0, 1], [0.3, 1], [0, 0.3, 1, 1.7]][s.seed]
    states, logits = s.sampler([{"temperature": t} for t in values]).sampling_states, s.logits()
    call(states, logits, s.context().expanded_idx_mapping, s.idx_mapping_np)
    return logits


@case("sample.greedy_argmax.greedy_argmax", 1)
def greedy_argmax(s, call):
    return call(s.logits().round())


@case("sample.min_p.apply_min_p", 2)
def apply_min_p(s, call):
    logits = s.logits()
    logits[:, ::5] = -torch.inf
    call(logits, s.context().expanded_idx_mapping, per_request(s, [0, 0.05, 0.5, 1]))
    return logits


TRUNCATIONS = [
    [{"top_k": 5, "top_p": 0.7}, {"top_p": 0.9}, {"top_k": 1}, {}, {"top_p": 1e-6}],
    [{"top_k": 20}, {"top_k": 3}, {"temperature": 0}],
    [{"top_p": 0.5}, {}, {"top_p": 0.95}],
    [{"top_k": 9, "top_p": 0.8}, {"top_k": 4}, {}],
]


@case("sample.states.SamplingStates.apply_top_k_top_p")
def apply_top_k_top_p(s, call):
    states = s.sampler(TRUNCATIONS[s.seed]).sampling_states
    logits = s.logits()
    logits[::2] = (logits[::2] * 2).round() / 2  # Ties, as 16-bit logits have.
    logits[3, 2:] = -torch.inf  # A grammar can leave fewer tokens than top_k.
    return call(states, logits, s.context().expanded_idx_mapping, s.idx_mapping_np)


@case("sample.gumbel.gumbel_sample")
def gumbel_sample(s, call):
    vocab_size = 1100 if s.seed == 0 else VOCAB_SIZE
    logits = s.logits(s.num_reqs, vocab_size) / 2
    logits[:, ::3] = -torch.inf
    reqs = s.idx_mapping.clone()
    reqs[1] = -1
    seeds = torch.tensor(s.rng.integers(-(2**63), 2**63, s.max_reqs))
    positions = s.integers(0, 200_000, s.num_reqs).long()
    cache = s.logits(s.max_reqs * 2, vocab_size + 1).view(s.max_reqs, 2, -1)
    extras = [
        {},
        {"use_fp64": True},
        {"logits_cache": cache, "logits_cache_col": torch.tensor(1), "bias": s.logits(s.num_reqs)},
        {
            "logits_cache": cache,
            "logits_cache_col": s.integers(0, 2, s.num_reqs),
            "logits_cache_source": s.logits(s.num_reqs),
            "logits_cache_row_mapping": int32(s.rng.permutation(s.max_reqs) - 3).clamp(min=-1),
        },
    ][s.seed]
    temperature = per_request(s, [0.2, 1, 0, 3])
    drafting = s.seed >= 2
    return call(logits, reqs, temperature, seeds, positions, s.seed != 1, drafting, **extras), cache


@case("sample.sampler.Sampler.sample", 3)
def sample_tokens(s, call):
    options = [[{"temperature": 0}], TRUNCATIONS[1], [{}, {"temperature": 0}]][s.seed]
    sampler, ctx = s.sampler(options, use_fp64_gumbel=s.seed == 2), s.context()
    logits = s.logits().round()
    if s.seed != 1:
        logits[0] = -torch.inf  # Options that contradict each other leave no token.
    reqs = ctx.expanded_idx_mapping, s.idx_mapping, s.idx_mapping_np
    rows = ctx.pos, ctx.input_ids, ctx.expanded_local_pos, ctx.seq_lens_upper_bound_np
    return call(sampler, logits, *reqs, *rows)


# Logprobs and reports


@case("sample.logprob.compute_token_logprobs", 2)
def compute_token_logprobs(s, call):
    logits = (s.logits() + 200).to((torch.float32, torch.float16)[s.seed])
    logits[:, ::4] = -torch.inf
    return call(logits, s.integers(0, VOCAB_SIZE, s.num_rows, 5)), logits


@case("sample.logprob.compute_topk_scores", 6)
def compute_topk_scores(s, call):
    num_logprobs, num_requested = [(0, 0), (3, 0), (0, 4), (2, 4), (6, 4), (VOCAB_SIZE, 0)][s.seed]
    lists = [s.distinct_tokens(num_requested), None, s.distinct_tokens(num_requested // 2)]
    state = s.sampler([{"logprob_token_ids": ids or None} for ids in lists]).logprob_token_ids_state
    scores = call(
        s.logits(),
        num_logprobs,
        s.text(s.num_rows).long(),
        [None, s.cu_num_logits, s.cu_num_logits.tolist()][s.seed % 3],
        state,
        s.context().expanded_idx_mapping,
        num_requested,
        logits_mode=s.seed in (1, 4),
    )
    return tuple(scores)


def score_prompts(s, options, score):
    """Prefill the scenario's prompts four tokens a step. `score` makes the call for one step."""
    mode = ["raw_logprobs", "raw_logits"][s.seed % 2]
    worker = PromptLogprobsWorker(s.max_reqs, CPU, mode)
    batch, computed = s.one_token_batch(), np.zeros(s.num_reqs, dtype=np.int32)
    batch.req_ids = [f"request {place}" for place in range(s.num_reqs)]
    batch.prefill_len_np = s.prefill_len
    computed[-1] = 2  # A hit in the prefix cache.
    for place, row in enumerate(s.idx_mapping_np.tolist()):
        worker.add_request(batch.req_ids[place], row, options(place))
    steps = []
    for _ in range(4):
        lengths = np.clip(s.prefill_len - computed, 1, 4)
        batch.num_tokens, batch.num_scheduled_tokens = int(lengths.sum()), lengths
        batch.query_start_loc_np = starts_of(lengths)
        batch.query_start_loc = int32(batch.query_start_loc_np)
        batch.num_computed_prefill_tokens_np = np.minimum(computed, s.prefill_len)
        s.states.num_computed_tokens.gpu[s.idx_mapping] = int32(computed)
        steps.append(sorted(score(worker, s.logits(batch.num_tokens), batch).items()))
        computed = computed + lengths
    assert any(steps)
    return steps


@case(f"{PROMPT_WORKER}.compute_prompt_logprobs", 2)
def compute_prompt_logprobs(s, call):
    def options(place):
        wanted = [2, 0, [None, -1][s.seed], 1][place % 4]
        start = None if wanted is None else [0, 4, 1][place % 3]
        return SamplingParams(prompt_logprobs=wanted, prompt_logprob_start=start)

    def score(worker, logits, batch):
        tokens = s.states.all_token_ids.gpu, s.states.num_computed_tokens.gpu
        scores = call(worker, torch.neg, logits, batch, *tokens, s.states.prompt_len.np)
        return {req_id: tuple(each) for req_id, each in scores.items()}

    return score_prompts(s, options, score)


@case(f"{PROMPT_WORKER}.compute_prompt_token_id_logprobs", 2)
def compute_prompt_token_id_logprobs(s, call):
    def options(place):
        start = [0, 0, 4][place % 3]
        ids = s.rng.integers(-1, 9, (s.prompt_len[place] - 1 - start, 1 + place % 3), np.int32)
        return SamplingParams(prompt_logprob_token_ids=ids, prompt_logprob_start=start)

    def score(worker, logits, batch):
        return call(worker, torch.neg, logits, batch, s.states.prompt_len.np)

    return score_prompts(s, options, score)


@case("metrics.logits.get_num_nans", 2)
def get_num_nans(s, call):
    logits = s.logits()
    logits[logits > 4] = torch.nan
    logits[logits < -4] = torch.inf
    return call(logits)


@case("sample.output._compact_sampling_mask_triton", 2)
def compact_sampling_mask(s, call):
    logits = s.logits()
    logits[logits < 2] = -torch.inf
    logits[0, :3] = torch.tensor([torch.inf, torch.nan, 0])
    num_sampled = int32(s.rng.integers(0, s.num_logits + 1))
    num_sampled[0] = 1
    ids, bits, counts = call(logits, s.cu_num_logits, num_sampled, 12, s.num_steps + 1)
    ids[torch.arange(12) >= counts[:, None]] = -1
    bits[counts == 0] = 0
    return ids, bits, counts


@case(WHOLE_SAMPLER, 2)
def whole_sampler(s, call):
    mode = ["raw_logits", "processed_logprobs"][s.seed]
    options = [
        {"temperature": 0.8, "top_k": 12, "top_p": 0.95, "logprobs": 1, "presence_penalty": 1.0},
        {"temperature": 0, "logit_bias": {3: 4.0}, "_bad_words_token_ids": [[0], [1, 2]]},
        {"min_p": 0.02, "repetition_penalty": 1.3, "logprob_token_ids": [4, 2]},
        {"allowed_token_ids": [1, 7, 8, 9], "min_tokens": 16, "stop_token_ids": [7]},
    ]
    sampler = s.sampler(options, logprobs_mode=mode)
    output = call(sampler, s.logits(s.num_reqs), s.one_token_batch())
    return output.sampled_token_ids, tuple(output.logprobs_tensors), output.num_sampled


# Drafting


@case(f"{SPECULATOR}.prepare_prefill_inputs", 2)
def prepare_draft_prefill_inputs(s, call):
    buffers, states = s.draft_buffers(), s.states
    batch = s.batch()
    batch.input_ids = s.integers(100, 200, len(batch.input_ids))
    if s.seed == 1:  # An idle data-parallel rank; its batch fills every request row.
        target_buffers = InputBuffers(s.max_reqs, s.max_tokens, CPU)
        batch = InputBatch.make_dummy(s.max_reqs, s.max_reqs + 2, target_buffers)
        num_sampled, num_rejected = int32([1] * s.max_reqs), int32([0] * s.max_reqs)
    else:
        num_rejected = int32(s.rng.integers(0, s.num_logits))
        num_rejected[0] = s.num_steps
        ends_prefill = s.computed + s.query_len >= s.prefill_len
        num_sampled = (int32(s.num_logits) - num_rejected) * int32(ends_prefill)
    last_indices, step = s.integers(1, 99, s.max_reqs).long(), torch.tensor(2)
    upcoming = s.integers(200, 300, *states.next_prefill_tokens.shape)
    returned = call(
        last_indices,
        step,
        buffers,
        batch,
        num_sampled,
        num_rejected,
        states.last_sampled_tokens,
        upcoming,
        s.max_reqs,
    )
    return returned, last_indices, step, buffer_contents(buffers)


@case(f"{SPECULATOR}._prepare_decode_inputs_kernel", 2)
def prepare_draft_decode_inputs(s, call):
    buffers, sample_positions = s.draft_buffers(), s.integers(0, 99, s.max_reqs).long()
    target_seq_lens = s.integers(MAX_MODEL_LEN - 2, MAX_MODEL_LEN + 1, s.max_reqs)
    num_rejected = s.integers(0, 3, s.num_reqs)
    target_seq_lens[0], num_rejected[0] = MAX_MODEL_LEN, 0
    call[(s.num_reqs + 1,)](
        s.states.draft_tokens[: s.num_reqs, 0],
        s.states.draft_tokens.stride(0),
        target_seq_lens,
        num_rejected,
        buffers.input_ids,
        buffers.positions,
        sample_positions,
        buffers.query_start_loc,
        buffers.seq_lens,
        MAX_MODEL_LEN,
        s.max_reqs,
        BLOCK_SIZE=1024,
        ADVANCE_DRAFT_POSITIONS=True,
    )
    return sample_positions, buffer_contents(buffers)


@case(f"{SPECULATOR}.update_draft_inputs", 2)
def update_draft_inputs(s, call):
    step = [1, s.num_steps - 1][s.seed]
    buffers, sample_positions = s.draft_buffers(), s.integers(0, 99, s.max_reqs).long()
    next_hidden = s.logits(s.max_tokens, 6).half()
    call(
        s.integers(100, 200, s.num_reqs).long(),
        torch.tensor(step),
        s.logits(s.num_reqs + 2, 6).half(),
        s.states.draft_tokens,
        next_hidden,
        buffers,
        sample_positions,
        s.num_reqs,
        int32(MAX_MODEL_LEN),
        s.num_steps,
    )
    if s.seed:  # No step follows the last, to read its hidden states.
        next_hidden = None
    return s.states.draft_tokens, next_hidden, sample_positions, buffer_contents(buffers)


# Verification


def plausible_logits(s, input_ids):
    """Logits under which a row's next input token is sometimes accepted and sometimes not."""
    logits = s.logits()
    logits[torch.arange(s.num_rows), input_ids.roll(-1).clamp(min=0)] = s.logits()[:, 0] + 6.5
    return logits


def similar_draft_logits(s, logits, batch):
    cache = draft_logits_cache(s.max_reqs, s.num_steps, dtype=torch.float16)
    has_step = batch.expanded_local_pos < s.num_steps
    index = batch.expanded_idx_mapping[has_step], batch.expanded_local_pos[has_step]
    cache.values[index] = (logits + s.logits() / 2)[has_step].half()
    return cache


def emitted(sampled, num_sampled):
    return sampled.masked_fill(torch.arange(sampled.shape[1]) >= num_sampled[:, None], -1)


@case("spec_decode.rejection_sampler.gather_draft_sampled", 1)
def gather_draft_sampled(s, call):
    batch, prefill_len = s.batch(), s.states.prefill_len.gpu
    # One request's step starts on its prompt's last token, and another's just after it.
    prefill_len[s.idx_mapping[[0, 4]]] = int32(s.computed[[0, 4]] + [1, 0])
    rows = batch.logits_indices, batch.expanded_idx_mapping, batch.expanded_local_pos
    return call(batch.input_ids, batch.positions, *rows, prefill_len), batch.input_ids


@case("model_runner.GPUModelRunner._get_num_drafted_and_verified", 2)
def count_drafts(s, call):
    batch = s.batch()
    batch.num_draft_tokens_per_req = s.num_logits - 1
    s.states.draft_tokens[::2, 1:] = -1
    runner = object.__new__(GPUModelRunner)  # its constructor would want a model
    runner.speculator, runner.req_states = True, s.states
    runner.model_state = SimpleNamespace(num_new_sampled_tokens_per_step=1)
    return call(runner, batch)


@case("spec_decode.rejection_sampler._flatten_sampled_kernel", 1)
def flatten_sampled(s, call):
    flat = torch.zeros(s.num_rows, dtype=torch.int64)
    sampled = s.integers(1, 99, s.num_reqs, s.num_steps + 1).long()
    num_sampled = int32(s.rng.integers(1, s.num_logits + 1))
    call[(s.num_reqs,)](flat, sampled, s.num_steps + 1, num_sampled, s.cu_num_logits, num_warps=1)
    return flat


@case(VERIFY, 3)
def verify_drafts(s, call):
    """At a temperature, greedy drafts get other draws than vLLM's: see test_speculation.py."""
    mixed = [{"temperature": 0.7}, {}, {"temperature": 1.4}, {"temperature": 0}, {}]
    options = [[{"temperature": 0}], mixed, mixed][s.seed]
    sampler = s.sampler(options, use_fp64_gumbel=s.seed == 1)
    ctx = s.context()
    ctx.input_ids[2] = -1
    logits = plausible_logits(s, ctx.input_ids).half()
    # The first request accepts one draft, and would accept the placeholder if it were token 0.
    logits[0, ctx.input_ids[1]] = logits[1, 0] = 12
    processed, sampled, num_sampled = call(
        rejection_sampler(sampler, s.num_steps),
        logits,
        similar_draft_logits(s, logits, ctx) if s.seed else None,
        ctx.input_ids,
        ctx.pos,
        s.cu_num_logits,
        s.idx_mapping,
        s.idx_mapping_np,
        ctx.expanded_idx_mapping,
        ctx.expanded_local_pos,
        ctx.seq_lens_upper_bound_np,
    )
    return processed, emitted(sampled, num_sampled), num_sampled


@case(WHOLE_REJECTION_SAMPLER, 2)
def whole_rejection_sampler(s, call):
    options = [
        {"temperature": 0.8, "logprobs": 2, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
        {"temperature": 0, "logit_bias": {1: 2.0}, "presence_penalty": 1.0},
        {"min_p": 0.02, "logprob_token_ids": [4, 2], "_bad_words_token_ids": [[0, 0], [1, 2]]},
        {"allowed_token_ids": [0, 1, 2, 9], "min_tokens": 4, "stop_token_ids": [2]},
    ]
    sampler = s.sampler(options, logprobs_mode=["raw_logprobs", "processed_logprobs"][s.seed])
    batch = s.batch()
    logits = plausible_logits(s, batch.input_ids[batch.logits_indices])
    cache = similar_draft_logits(s, logits, batch)
    logits[2::5, 1::2] = -torch.inf  # A grammar, which the draft knows nothing of.
    output = call(rejection_sampler(sampler, s.num_steps), logits, batch, cache)
    tokens = emitted(output.sampled_token_ids, output.num_sampled)
    # Order and rank are undefined among tokens at -inf, which are never emitted.
    ids, scores, ranks, *row_starts = output.logprobs_tensors
    is_masked = scores == -torch.inf
    ids, ranks = ids.masked_fill(is_masked, -1), ranks.masked_fill(is_masked[:, 0], -1)
    return tokens, output.num_sampled, output.num_rejected, ids, scores, ranks, row_starts
