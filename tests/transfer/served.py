"""The router in front of served pairs, and the checks of their replies and their blocks."""

import sys
from pathlib import Path
from unittest.mock import patch

from tests.e2e.references import StoredReference
from tests.servers import launch, wait_for
from vllm_ascend_sfa.tools.comparison import compare as comparison
from vllm_ascend_sfa.tools.comparison.recording import TOP_TOKENS, Recording

WITH_LOGPROBS = {"logprobs": TOP_TOKENS, "return_tokens_as_token_ids": True}


def router(prefills, decodes, log, *flags):
    """vllm-router in its default mode, as a `Server` that is starting."""
    command = [Path(sys.executable).with_name("vllm-router"), "--vllm-pd-disaggregation", *flags]
    for role, servers in ("prefill", prefills), ("decode", decodes):
        for server in servers:
            command += [f"--{role}", f"http://{server.host}:{server.port}"]
    return launch([*command, "--worker-startup-check-interval=1"], log)


def recording_of(prompt, choices):
    """From a reply's one choice, or from its streamed pieces, asked for `WITH_LOGPROBS`."""
    answer = [token for each in choices for token in each["token_ids"]]
    rows = [row for each in choices for row in each["logprobs"]["top_logprobs"]]
    logprobs = {
        position: {int(name.removeprefix("token_id:")): value for name, value in row.items()}
        for position, row in enumerate(rows, len(prompt) - 1)
    }
    return Recording(prompt + answer, len(prompt), logprobs)


def against_transformers(model, recordings):
    """The report for an engine in fp32."""
    with patch.object(comparison, "Reference", StoredReference):
        return comparison.compare(model, recordings)


def lets_go_of_every_block(server, seconds=60):
    """vLLM refuses to reset its prefix cache while a block is referenced."""
    gauges = "num_requests_running", "num_requests_waiting", "handover_leases_held"

    def is_empty():
        is_idle = not any(map(server.metric, gauges))
        return is_idle and server.post("/reset_prefix_cache", b"")["success"]

    return wait_for(is_empty, seconds)
