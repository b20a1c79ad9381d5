"""A prefill and a decode as servers on two hosts, and all that can go wrong between them.

A server runs until a test kills it or needs another policy. In this order, four are started.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest

from tests.e2e.engines import ON_CPU, engine_args
from tests.servers import ANSWER_SECONDS, greedy, serve, wait_for
from tests.transfer.hosts import FAR, NEAR, far_host
from tests.transfer.pairs import ASK_PREFILL, as_decode, as_prefill, ticket_from
from tests.transfer.served import (
    WITH_LOGPROBS,
    against_transformers,
    lets_go_of_every_block,
    recording_of,
    router,
)
from vllm_ascend_sfa.tools.comparison.recording import make_prompts

pytestmark = pytest.mark.skipif(not ON_CPU, reason="only the CPU runs in fp32")

COMPLETIONS = "/v1/completions"
NEW_TOKENS = 8
LEASE_SECONDS = 20
# Three layers, each with 512 + 64 main values and 128 of the indexer, in fp32.
BYTES_PER_POSITION = 3 * (512 + 64 + 128) * 4
# Three blocks each. The decode has five, so it cannot hold both.
PROMPT, OTHER_PROMPT = make_prompts([300, 300], seed=1)
SMALL_DECODE = {
    "num_gpu_blocks_override": 6,
    "max_model_len": 512,
    "compilation_config": {"decode_cudagraph_capture_request_sizes": [2]},
}


def eventually(condition):
    assert wait_for(condition, ANSWER_SECONDS)


@contextmanager
def growing(server, name, by, label=""):
    """A counter may lag behind the reply by a step."""
    before = server.metric(name, label)
    yield
    wait_for(lambda: server.metric(name, label) - before >= by, 2 * LEASE_SECONDS)
    assert server.metric(name, label) - before == by, name


def question(prompt, ticket, count=NEW_TOKENS):
    return greedy(prompt, count, kv_transfer_params=ticket, **WITH_LOGPROBS)


class Site:
    """The prefill is on the far host."""

    def __init__(self, model, logs, far, stack):
        self.model, self.logs, self.far, self._stack = model, logs, far, stack
        self.prefill = self.decode = self.policy = None

    def living(self):
        return [each for each in (self.prefill, self.decode) if each and each.leader.poll() is None]

    def start(self, policy):
        """Whatever is not running yet."""
        running = self.living()
        if self.decode in running and policy != self.policy:
            self.decode.kill()
        if self.prefill not in running:
            lease = {"VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT": str(LEASE_SECONDS)}
            arguments = as_prefill(kv_port=30000)
            self.prefill = self._serve("prefill", arguments, FAR, lease, under=self.far.enter)
        if self.decode not in self.living():
            arguments = as_decode(kv_load_failure_policy=policy) | SMALL_DECODE
            self.decode = self._serve("decode", arguments, NEAR, {"MC_TRANSFER_TIMEOUT": "15"})
        self.policy = policy
        for server in set(self.living()) - set(running):
            server.wait_until_ready()
            server.on_ranks("poison_caches")

    def _serve(self, name, arguments, host, variables, **options):
        options |= {"host": host, "environment": variables | {"VLLM_HOST_IP": host}}
        log = self.logs / f"{name}.log"
        return self._stack.enter_context(
            serve(self.model, log, engine_args(**arguments), **options)
        )

    def forget(self):
        """Check that the living are well and hold no block, and leave NaN in every row."""
        for server in self.living():
            assert server.request("/health")[0] == 200, server.log[-5000:]
            assert lets_go_of_every_block(server), server.log[-5000:]
            server.on_ranks("poison_caches")

    def ticket(self, prompt=PROMPT):
        return ticket_from(self.prefill, prompt)

    def assert_right(self, prompt, status, text):
        assert status == 200, text
        recording = recording_of(prompt, json.loads(text)["choices"])
        report = against_transformers(self.model, [recording])
        assert len(recording.answer) == NEW_TOKENS and report.passed, f"\n{report}"

    def assert_hands_over(self):
        with growing(self.decode, "handover_bytes_total", 299 * BYTES_PER_POSITION):
            reply = self.decode.request(COMPLETIONS, question(PROMPT, self.ticket()))
        self.assert_right(PROMPT, *reply)
        self.forget()

    def assert_follows_policy(self, prompt, status, text):
        if self.policy == "recompute":
            self.assert_right(prompt, status, text)
        else:
            assert status == 500 and json.loads(text)["error"]["message"], text

    @contextmanager
    def failing(self, cause, words):
        """One hand-over fails, and the decode's counter and log say why."""
        seen = len(self.decode.log)
        with growing(self.decode, "handover_failures_total", 1, f'cause="{cause}"'):
            yield
        assert words in self.decode.log[seen:]
        # Else the next request for this prompt would find most of it in the prefix cache.
        assert lets_go_of_every_block(self.decode)
        self.decode.on_ranks("poison_caches")

    def assert_fails(self, cause, words, ticket, prompt=PROMPT):
        with self.failing(cause, words):
            reply = self.decode.request(COMPLETIONS, question(prompt, ticket))
        self.assert_follows_policy(prompt, *reply)

    @contextmanager
    def reading(self, ticket, stack):
        """PROMPT's read is under way until this is left. `stack` holds the client's connection."""
        with self.far.slowed():
            begun = self.far.bytes_sent() + 20 * BYTES_PER_POSITION
            client = stack.enter_context(self.decode.sent(COMPLETIONS, question(PROMPT, ticket)))
            eventually(lambda: self.far.bytes_sent() > begun)
            yield client


def reply_on(client):
    with client.getresponse() as response:
        return response.status, response.read().decode()


@pytest.fixture(scope="module")
def running(checkpoint, tmp_path_factory):
    with far_host() as far, ExitStack() as stack:
        yield Site(checkpoint(), tmp_path_factory.mktemp("logs"), far, stack)


@pytest.fixture
def site(running, request):
    running.start(getattr(request, "param", "recompute"))
    yield running
    running.forget()


@pytest.fixture
def clients(site):
    with ExitStack() as stack:
        yield stack


under_fail = pytest.mark.parametrize("site", ["fail"], indirect=True)


def test_the_router_hands_over_between_two_hosts(site):
    prefill, decode, sent = site.prefill, site.decode, site.far.bytes_sent()
    with (
        router([prefill], [decode], site.logs / "router.log") as proxy,
        growing(prefill, "handover_leases_total", 2),
        growing(prefill, "handover_leases_expired_total", 0),
        growing(decode, "external_prefix_cache_hits_total", 2 * 299),
        growing(decode, "handover_bytes_total", 2 * 299 * BYTES_PER_POSITION),
        growing(decode, "handover_seconds_count", 2),
        growing(decode, "handover_failures_total", 0),
    ):
        proxy.wait_until_ready()
        whole = proxy.request(COMPLETIONS, greedy(PROMPT, NEW_TOKENS, **WITH_LOGPROBS))
        events = proxy.events(COMPLETIONS, greedy(OTHER_PROMPT, NEW_TOKENS, **WITH_LOGPROBS))
        streamed = {"choices": [event["choices"][0] for event in events]}
    site.assert_right(PROMPT, *whole)
    site.assert_right(OTHER_PROMPT, 200, json.dumps(streamed))
    assert site.far.bytes_sent() - sent > 2 * 299 * BYTES_PER_POSITION


def assert_bad_tickets_fail(site):
    site.assert_fails("parameters", "missing required field", {"do_remote_prefill": True})
    ticket = site.ticket()
    site.assert_fails("lease", "no such lease", ticket | {"remote_lease": "0" * 32})
    site.assert_fails("lease", "another prompt", ticket, OTHER_PROMPT)
    eventually(lambda: not site.prefill.metric("handover_leases_held"))
    site.assert_fails("lease", "no such lease", ticket)
    site.assert_fails("parameters", "remote_port", ticket | {"remote_port": "30000"})
    site.assert_hands_over()


def test_malformed_forged_and_stale_tickets_are_recomputed(site):
    assert_bad_tickets_fail(site)


def test_a_ticket_cannot_name_the_blocks_of_another_lease(site):
    """The fields are those in which vllm-ascend's tickets name blocks."""
    other, ticket = site.ticket(OTHER_PROMPT), site.ticket()
    forged = ticket | {"remote_block_ids": [list(range(1, 48))], "remote_request_id": "other"}
    with growing(site.decode, "handover_bytes_total", 2 * 299 * BYTES_PER_POSITION):
        first = site.decode.request(COMPLETIONS, question(PROMPT, forged))
        second = site.decode.request(COMPLETIONS, question(OTHER_PROMPT, other))
    site.assert_right(PROMPT, *first)
    site.assert_right(OTHER_PROMPT, *second)


def test_no_value_of_the_parameters_ends_a_server(site):
    odd_tickets = [
        "text",
        [1],
        {"do_remote_prefill": [1], "remote_host": {"a": None}, "remote_lease": 7},
        {"do_remote_prefill": True, "remote_port": 2**70},
        {"do_remote_prefill": True, "remote_host": "\ud800"},
        {"do_remote_prefill": True, "remote_prefill_cached_tokens": -(2**62)},
    ]
    fields = [{"kv_transfer_params": each} for each in odd_tickets]
    fields += [{"vllm_xargs": {"kv_transfer_params": each}} for each in ("text", "", 0, [1])]
    for server in site.prefill, site.decode:
        for each in fields:
            status, text = server.request(COMPLETIONS, greedy(PROMPT[:9], 1) | each)
            assert ("choices" if status == 200 else "error") in json.loads(text), each
            assert server.request("/health")[0] == 200, each
    site.forget()
    site.assert_hands_over()


def test_a_client_hangs_up_on_the_prefill(site):
    """It asks for many tokens, so that the prefill is sure to be at work still."""
    with growing(site.prefill, "handover_leases_total", 0):
        with site.prefill.sent(COMPLETIONS, question(PROMPT, ASK_PREFILL, 700)):
            eventually(lambda: site.prefill.metric("num_requests_running"))
        site.forget()


def test_a_client_hangs_up_in_the_queue_during_the_read_and_during_the_answer(site, clients):
    prefill, decode = site.prefill, site.decode
    with growing(prefill, "handover_leases_expired_total", 0):
        queued, ticket = site.ticket(OTHER_PROMPT), site.ticket()
        with site.reading(ticket, clients) as client:
            with decode.sent(COMPLETIONS, question(OTHER_PROMPT, queued)):
                eventually(lambda: decode.metric("num_requests_waiting") == 2)
            eventually(lambda: decode.metric("num_requests_waiting") == 1)
            client.close()
            eventually(lambda: decode.metric("num_requests_waiting") == 0)
            # Rows still arrive, so their blocks must not go to another request.
            assert not decode.post("/reset_prefix_cache", b"")["success"]
        site.forget()

        with closing(decode.stream(PROMPT, 200, kv_transfer_params=site.ticket())) as tokens:
            next(tokens)
        site.forget()
    site.assert_hands_over()


def test_a_request_that_the_decode_rejects_ends_its_lease(site):
    with growing(site.prefill, "handover_leases_expired_total", 0):
        too_many_logprobs = question(PROMPT, site.ticket()) | {"logprobs": 500}
        assert site.decode.request(COMPLETIONS, too_many_logprobs)[0] == 400
        site.forget()


def test_hand_overs_wait_for_room_in_a_full_cache(site):
    """Two prompts fill four of the five blocks, and each needs one more for its answer."""
    prompts = make_prompts([252] * 4, seed=2)
    with (
        growing(site.decode, "handover_bytes_total", 4 * 251 * BYTES_PER_POSITION),
        growing(site.decode, "handover_failures_total", 0),
        ThreadPoolExecutor(len(prompts)) as threads,
    ):
        questions = [question(prompt, site.ticket(prompt)) for prompt in prompts]
        with site.far.slowed():
            replies = threads.map(lambda each: site.decode.request(COMPLETIONS, each), questions)
            eventually(lambda: site.decode.metric("num_requests_waiting") == len(prompts))
        replies = list(replies)
    for prompt, reply in zip(prompts, replies, strict=True):
        site.assert_right(prompt, *reply)


def test_a_client_hangs_up_between_the_two_and_its_lease_expires(site):
    with growing(site.prefill, "handover_leases_expired_total", 1):
        ticket = site.ticket()
        assert not site.prefill.post("/reset_prefix_cache", b"")["success"]
    site.forget()
    site.assert_fails("lease", "it has expired", ticket)


def kill_the_prefill(site, clients):
    """During one read and before another. Returns the ticket of the second."""
    unread, ticket = site.ticket(), site.ticket()
    with site.failing("read", "Mooncake failed to read"):
        with site.reading(ticket, clients) as client:
            site.prefill.kill()
        reply = reply_on(client)
    site.assert_follows_policy(PROMPT, *reply)
    site.assert_fails("unreachable", "does not answer", unread)
    return unread


def test_a_killed_prefill_is_recomputed_and_its_successor_is_used(site, clients):
    stale = kill_the_prefill(site, clients)
    site.start("recompute")
    site.assert_fails("lease", "no such lease", stale)
    site.assert_hands_over()


def test_a_decode_is_killed_during_a_read_and_its_successor_is_served(site, clients):
    with growing(site.prefill, "handover_leases_expired_total", 1):
        with site.reading(ticket := site.ticket(), clients) as client:
            site.decode.kill()
        with pytest.raises(ConnectionError):
            reply_on(client)
        site.start("fail")
    site.forget()
    site.assert_fails("lease", "it has expired", ticket)
    site.assert_hands_over()


@under_fail
def test_malformed_forged_and_stale_tickets_give_errors(site):
    assert_bad_tickets_fail(site)


@under_fail
def test_a_killed_prefill_gives_errors(site, clients):
    kill_the_prefill(site, clients)
    site.assert_right(PROMPT, *site.decode.request(COMPLETIONS, question(PROMPT, None)))
