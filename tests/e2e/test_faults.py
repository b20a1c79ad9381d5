"""A real server meets bad requests and faults. The last test of `server` ends it."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.e2e.engines import INT8_CACHES, engine_args, layout
from tests.e2e.fault_probes import DISK_FAULT
from tests.servers import END_SECONDS, START_SECONDS, greedy, serve, tokens_of, wait_for
from tests.stored import copy_of_model
from vllm_ascend_sfa.tools.tiny_model.lookup import LookupModel, make_questions

NAN_TOKEN = 300
ENGINE_ARGS = layout(tp=2, dcp=2) | INT8_CACHES
ENGINE_ARGS |= {
    "speculative_config": {"method": "mtp", "num_speculative_tokens": 1},
    "block_size": 64,
    "num_gpu_blocks_override": 13,
    "enable_prompt_tokens_details": True,
    "worker_extension_cls": "tests.e2e.fault_probes.FaultProbes",
}
# vLLM's remarks on the machine, on DeepSeek's chat format and on these tests' own flags.
EXPECTED_WARNINGS = ("ulimit", "max_num_scheduled_tokens", "Development endpoints are enabled")
EXPECTED_WARNINGS += ("num_gpu_blocks_override", "system-first ordering")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It does the lookup task, except that one token, which the task never uses, embeds as NaN."""
    model = copy_of_model(LookupModel(), tmp_path_factory.mktemp("nan"))
    for path in model.glob("*.safetensors"):
        weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
        for name in (name for name in weights if name.endswith("embed_tokens.weight")):
            weights[name][NAN_TOKEN] = torch.nan
        save_file(weights, path, metadata={"format": "pt"})
    log = tmp_path_factory.mktemp("log") / "server.log"
    # This one starts its ranks as `vllm serve` does by default.
    with serve(model, log, engine_args(**ENGINE_ARGS), quick=False) as running:
        running.wait_until_ready()
        yield running


def question(seed, links=140):
    (asked,) = make_questions(1, links, hops=8, seed=seed)
    assert NAN_TOKEN not in asked.prompt_tokens
    return asked


def assert_answers(server, asked):
    """Returns how many tokens of the prompt came from the prefix cache."""
    reply = server.complete(asked.prompt_tokens, len(asked.answer_tokens), logprobs=1)
    assert tokens_of(reply) == asked.answer_tokens
    assert all(-1 < logprob <= 0 for logprob in reply["choices"][0]["logprobs"]["token_logprobs"])
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_normal_start_logs_nothing_alarming(server):
    assert_answers(server, question(0))
    alarming = re.findall(r"^.*(?:WARNING|Warning|ERROR|Traceback|^W\d{4} ).*$", server.log, re.M)
    assert [line for line in alarming if not any(map(line.count, EXPECTED_WARNINGS))] == []
    assert "BREAKABLE" not in server.log


def test_garbage_collections_skip_what_the_start_has_built(server):
    """These ranks were spawned, so no other process has frozen their heaps for them."""
    assert server.on_ranks("layers_that_collections_visit") == [[], []]


BAD_REQUESTS = {
    "too long": greedy([7] * 1025, 1),
    "a megabyte of text": greedy("x" * 2**20, 1),
    "id past the vocabulary": greedy([7, LookupModel().config["vocab_size"]], 1),
    "negative id": greedy([7, -1], 1),
    "huge id": greedy([7, 2**70], 1),
    "empty text": greedy("", 1),
    "no ids": greedy([], 1),
    "one empty prompt of two": greedy([[7], []], 1),
    "no prompt": {"max_tokens": 1},
    "prompt of the wrong type": greedy({"a": 1}, 1),
    "negative length": greedy([7], -1),
    "temperature NaN": greedy([7], 1, temperature=float("nan")),
    "bias past the vocabulary": greedy([7], 1, logit_bias={"99999": 1}),
    "too many biases": greedy([7], 1, logit_bias=dict.fromkeys(range(2000), 1)),
    "allowed id past the vocabulary": greedy([7], 1, allowed_token_ids=[99999]),
    "stop id past the vocabulary": greedy([7], 4, stop_token_ids=[99999], min_tokens=2),
    "too many logprobs": greedy([7], 1, logprobs=10**6),
    "huge seed": greedy([7], 1, temperature=1, seed=2**64),
    "broken regex": greedy([7], 1, structured_outputs={"regex": "("}),
    "unknown model": greedy([7], 1, model="another"),
    "cut short": json.dumps(greedy([7], 1)).encode()[:-9],
    "not UTF-8": b'{"prompt": "\xff"}',
    "not an object": b"[]",
    "no body": b"",
}


def test_bad_requests_get_a_4xx_and_the_server_goes_on(server):
    replies = {name: server.request("/v1/completions", body) for name, body in BAD_REQUESTS.items()}
    replies["no messages"] = server.request("/v1/chat/completions", {"messages": "hello"})
    assert {name: reply for name, reply in replies.items() if reply[0] // 100 != 4} == {}
    assert_answers(server, question(1))


def test_nan_stays_in_its_own_request(server):
    healthy = question(2, links=200)
    # The first shares three whole blocks with the healthy prompt, and fills them in its own steps.
    sick = [[*healthy.prompt_tokens[:390], NAN_TOKEN, 7], [NAN_TOKEN] * 130]
    sampled = {"temperature": 1, "top_p": 0.5, "top_k": 5, "repetition_penalty": 1.5}
    with (
        closing(server.stream(sick[0], 400)) as first,
        closing(server.stream(sick[1], 400, **sampled)) as second,
    ):
        next(first), next(second)
        assert assert_answers(server, healthy) > 0
        assert_answers(server, question(3))
        assert server.metric("num_requests_running") >= 2

    # Six whole blocks each: between them they take all, and leave NaN for the next requests.
    assert wait_for(lambda: not server.metric("num_requests_running"), END_SECONDS)
    for filler in range(2):
        server.complete([filler] + [NAN_TOKEN] * 768, 1)
    assert server.on_ranks("blocks_without_nan") == [[], []]
    with ThreadPoolExecutor(2) as clients:
        list(clients.map(lambda asked: assert_answers(server, asked), map(question, (4, 5))))


def test_a_block_that_vllm_copies_takes_every_plane_along(server):
    assert wait_for(lambda: server.post("/reset_prefix_cache", b"")["success"], END_SECONDS)
    server.on_ranks("poison_caches")
    asked = question(6, links=260)
    assert assert_answers(server, asked) == 0
    # Three layers and the draft, each with main rows, indexer keys and their scales.
    assert server.on_ranks("move_blocks_out_and_back") == [[True] * 12] * 2
    assert assert_answers(server, asked) >= 384
    # vLLM's zeroing takes a block's bytes to be adjacent, so it must never run.
    assert server.on_ranks("zeroes_new_blocks") == ["False"] * 2


def test_a_rank_killed_during_decode_ends_the_server(server):
    victim = int(server.on_ranks("process_id")[1])
    with closing(server.stream(question(7).prompt_tokens, 600)) as stream:
        next(stream)
        os.kill(victim, signal.SIGKILL)
        rest = []
        with suppress(ConnectionError):
            rest.extend(stream)
    assert len(rest) < 599
    server.assert_ends()
    assert re.search(r"Worker proc VllmWorker-1 died unexpectedly", server.log)
    # vLLM's own status, which docs/reliability.md warns of.
    assert server.leader.wait() == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"worker_cls": "tests.e2e.fault_probes.WorkerWithBadDisk"}, DISK_FAULT),
        (
            {"gpu_memory_utilization": 0.001, "num_gpu_blocks_override": False},
            "--gpu-memory-utilization: no memory remains for the caches",
        ),
    ],
    ids=["one rank fails", "the cache cannot fit"],
)
def test_a_failed_start_ends_with_its_cause(checkpoint, tmp_path, flags, cause):
    arguments = engine_args(**layout(tp=2, dcp=2), **flags)
    with serve(checkpoint(), tmp_path / "server.log", arguments) as server:
        wait_for(lambda: cause in server.log or server.leader.poll() is not None, START_SECONDS)
        server.assert_ends()
    assert server.leader.returncode != 0
    assert cause in server.log
