"""Serve a tiny DeepSeek-V3.2 on four ranks, and have it follow links through a long list."""

import argparse
import re
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import openai

from vllm_ascend_sfa.discovery import DEVICE_VARIABLE
from vllm_ascend_sfa.tools.comparison.report import verdict
from vllm_ascend_sfa.tools.processes import (
    LOCAL_ENVIRONMENT,
    exit_on_termination,
    free_port,
    process_group,
)
from vllm_ascend_sfa.tools.tiny_model.lookup import LINKS, LookupModel, Question, make_questions
from vllm_ascend_sfa.tools.tiny_model.model import TinyModel

MODEL_NAME = "tiny-deepseek-v3.2"
ENGINE_FLAGS = [
    "--tensor-parallel-size=2",
    "--prefill-context-parallel-size=2",
    "--decode-context-parallel-size=4",
    "--enable-expert-parallel",
    "--dtype=bfloat16",
    "--kv-cache-dtype=int8",
    '--attention-config={"indexer_kv_dtype":"int8"}',
    '--speculative-config={"method":"mtp","num_speculative_tokens":3}',
    '--compilation-config={"cudagraph_mode":"FULL_DECODE_ONLY"}',
    "--max-model-len=1024",
    "--max-num-seqs=4",
    "--max-num-batched-tokens=512",
]
# On CPU ranks, the memory profile would give the caches most of the host's memory.
SMALL_CACHES = "--kv-cache-memory-bytes=32M"
SERVER_ENVIRONMENT = LOCAL_ENVIRONMENT | {
    # Opens /collective_rpc, which tells the device, the graph replays and the fallbacks.
    "VLLM_SERVER_DEV_MODE": "1",
    # Spawned workers would each import vLLM again.
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "VLLM_API_KEY": "",
}
QUESTIONS = 4
START_TIMEOUT_SECONDS = 600
LOG_TAIL_LINES = 40

# The client calls its completions API deprecated. vLLM's is not, and this model cannot chat.
warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=0, help="on 127.0.0.1; default: a free one")
    parser.add_argument(
        "--npu",
        action="store_true",
        help="insist on NPUs and on no fallback, and size the caches by the memory profile",
    )
    options = parser.parse_args()
    asked, flags = options.port, ENGINE_FLAGS + ([] if options.npu else [SMALL_CACHES])
    try:
        with socket.create_server(("127.0.0.1", asked or free_port())) as probe:
            port = probe.getsockname()[1]
    except (OSError, OverflowError):
        print(f"Port {asked} is taken or not allowed. Leave --port out.", file=sys.stderr)
        return 2

    with exit_on_termination(), tempfile.TemporaryDirectory(prefix="sfa-") as scratch:
        model, log = LookupModel().write(Path(scratch, "model")), Path(scratch, "server.log")
        # The module behind the `vllm` command, from this interpreter's environment.
        command = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
        command += [f"--served-model-name={MODEL_NAME}", "--host=127.0.0.1", f"--port={port}"]
        # vLLM leaves sockets and other temporary files behind.
        environment = SERVER_ENVIRONMENT | {"TMPDIR": scratch}
        if options.npu:
            environment[DEVICE_VARIABLE] = "npu"
        print("Starting: vllm serve", MODEL_NAME, *flags, flush=True)
        try:
            with process_group(command + flags, log, environment) as server:
                client = connect(port, server)
                passed = all([ask_questions(client), show_counters(client, options.npu)])
        except (openai.OpenAIError, RuntimeError) as error:
            tail = log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]
            print("The server's log ends:", *tail, sep="\n", file=sys.stderr)
            print(f"The demo failed: {error}", file=sys.stderr)
            passed = False
    print("PASSED" if passed else "FAILED")
    return 0 if passed else 1


def connect(port: int, server: subprocess.Popen[bytes]) -> openai.OpenAI:
    client = openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1",
        api_key="unused",
        max_retries=0,
        # A proxy set in the environment could not reach this loopback server.
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        if server.poll() is not None:
            raise RuntimeError(f"the server stopped with status {server.returncode}")
        with suppress(openai.APIConnectionError):
            client.models.list(timeout=2)
            return client
        time.sleep(0.5)
    raise RuntimeError(f"the server was not ready after {START_TIMEOUT_SECONDS} s")


def ask_questions(client: openai.OpenAI) -> bool:
    def ask(question: Question) -> openai.types.Completion:
        return client.completions.create(
            model=MODEL_NAME,
            prompt=question.prompt,
            temperature=0,
            max_tokens=len(question.answer_tokens),
        )

    # A list each, so that the prefix cache does not flatter the speed.
    questions = [make_questions(1, hops=12, seed=seed)[0] for seed in range(QUESTIONS)]
    print(
        f"\nEach prompt lists {LINKS} links in random order, such as\n"
        f"  {questions[0].prompt[:60]} ...\n"
        f"and names a start. A token attends to only {TinyModel.index_topk} others, "
        "so the indexer has to find every next link.\n",
        flush=True,
    )
    start = time.perf_counter()
    with ThreadPoolExecutor(QUESTIONS) as pool:
        replies = list(pool.map(ask, questions))
    seconds = time.perf_counter() - start

    passed = True
    for question, reply in zip(questions, replies, strict=True):
        asked, answer = question.prompt.splitlines()[-1], reply.choices[0].text
        right = answer == question.answer
        print(f"  {reply.usage.prompt_tokens} tokens in. {asked}{answer}  {verdict(right)}")
        if not right:
            print(f"  The list says {asked}{question.answer}")
        passed &= right
    tokens_in = sum(reply.usage.prompt_tokens for reply in replies)
    tokens_out = sum(reply.usage.completion_tokens for reply in replies)
    print(
        f"\n{tokens_in} tokens in and {tokens_out} out in {seconds:.1f} s: "
        f"{(tokens_in + tokens_out) / seconds:.0f} tokens/s in all, "
        f"{tokens_out / seconds:.1f} output tokens/s"
    )
    return passed


def show_counters(client: openai.OpenAI, forbid_fallbacks: bool) -> bool:
    """Right answers alone would not show that graphs and drafts were at work."""
    root = str(client.base_url).removesuffix("/v1/")
    report = client.post(f"{root}/collective_rpc", body={"method": "sfa_report"}, cast_to=object)
    ranks, metrics = report["results"], client.get(f"{root}/metrics", cast_to=str)
    devices = ", ".join(dict.fromkeys(rank["device"] for rank in ranks))
    replays = min(rank["graph_replays"] for rank in ranks)
    accepted, drafted = (
        float(re.findall(rf"^vllm:spec_decode_num_{kind}_tokens_total\S* (\S+)", metrics, re.M)[0])
        for kind in ("accepted", "draft")
    )
    print(f"{len(ranks)} ranks on {devices}, each with at least {replays} graph replays")
    print(f"{accepted:.0f} of {drafted:.0f} MTP drafts accepted")
    fallbacks = {name: why for rank in ranks for name, why in rank["fallbacks"].items()}
    for name, why in fallbacks.items():
        print(f"Operator {name} fell back: {why}")
    if forbid_fallbacks and not fallbacks:
        print("No operator fell back")
    return replays > 0 and accepted > 0 and not (forbid_fallbacks and fallbacks)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
