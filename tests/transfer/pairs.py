"""A prefill and a decode, as engines in this process or as servers, and the proxy's part."""

from contextlib import ExitStack, contextmanager

from vllm import SamplingParams, TokensPrompt
from vllm.v1.metrics.reader import get_metrics_snapshot

from tests.e2e.engines import engine, engine_args
from tests.servers import serve, wait_for
from vllm_ascend_sfa.tools.comparison.recording import greedy_sampling, record

# What vllm-ascend's proxy sends to the prefill.
ASK_PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}
_PROBES = {"worker_extension_cls": "tests.transfer.handover_probes.HandoverProbes"}


def as_prefill(**transfer):
    """Engine arguments. Port 0 is any free one."""
    link = {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_producer", "kv_port": 0}
    return _PROBES | {"kv_transfer_config": link | transfer, "enforce_eager": True}


def as_decode(**transfer):
    link = {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_consumer"}
    return _PROBES | {"kv_transfer_config": link | transfer}


def with_params(sampling, params):
    sampling = sampling.clone()
    sampling.extra_args = {"kv_transfer_params": params}
    return sampling


class Pair:
    """It stands in for an `LLM`: prompts go through both engines, and all else to the decode."""

    def __init__(self, prefill, decode):
        self.prefill, self.decode = prefill, decode
        self.llm_engine, self.collective_rpc = decode.llm_engine, decode.collective_rpc

    def tickets(self, prompts, n=1):
        sampling = with_params(SamplingParams(max_tokens=1, n=n, detokenize=False), ASK_PREFILL)
        outputs = self.prefill.generate(prompts, sampling, use_tqdm=False)
        return [output.kv_transfer_params for output in outputs]

    def generate(self, prompts, sampling, use_tqdm=False):
        samplings = [with_params(sampling, each) for each in self.tickets(prompts, sampling.n)]
        return self.decode.generate(prompts, samplings, use_tqdm=False)

    def redeem(self, ticket, tokens, **prompt_fields):
        """The decode's output for a prompt and a ticket, which need not belong together."""
        sampling = with_params(greedy_sampling(8, prompt_logprobs=False), ticket)
        prompt = TokensPrompt(prompt_token_ids=tokens, **prompt_fields)
        return self.decode.generate([prompt], sampling, use_tqdm=False)[0]

    def recording(self, ticket, tokens):
        return record(self.redeem(ticket, tokens))

    def assert_no_block_is_held(self):
        """This empties the prefix caches, which vLLM refuses while one is."""
        for side in self.prefill, self.decode:
            assert wait_for(side.reset_prefix_cache, 20)

    def forget(self):
        """Check that neither side holds a block, and leave NaN in every row."""
        self.assert_no_block_is_held()
        for side in self.prefill, self.decode:
            side.collective_rpc("poison_caches")

    def counter(self, name, **labels):
        """Of the decode, whose metrics took the place of the prefill's in this process."""
        samples = [each for each in get_metrics_snapshot() if each.name == f"vllm:{name}"]
        assert samples, f"vLLM reports no {name}"
        return sum(each.value for each in samples if labels.items() <= each.labels.items())


@contextmanager
def pair(model, prefill=(), decode=(), **both):
    """Two running engines whose caches hold NaN."""
    decode = as_decode() | both | dict(decode) | {"disable_log_stats": False}
    with (
        engine(model, **as_prefill() | both | dict(prefill)) as first,
        engine(model, **decode) as second,
    ):
        yield Pair(first, second)


@contextmanager
def served_pair(model, logs, prefill=(), decode=(), environment=(), **both):
    """(prefill, decode) as `Server`s that are ready, and whose caches hold NaN."""
    sides = {"prefill": as_prefill() | both | dict(prefill)}
    sides["decode"] = as_decode() | both | dict(decode)
    with ExitStack() as stack:
        servers = [
            stack.enter_context(
                serve(model, logs / f"{name}.log", engine_args(**args), environment=environment)
            )
            for name, args in sides.items()
        ]
        for server in servers:
            server.wait_until_ready()
            server.on_ranks("poison_caches")
        yield servers


def ticket_from(server, prompt, **options):
    """The `kv_transfer_params` of a prefill server's reply."""
    reply = server.complete(prompt, 1, kv_transfer_params=ASK_PREFILL, **options)
    return reply["kv_transfer_params"]
