"""Serve a tiny DeepSeek-V3.2 on four ranks, query it, and check the answers with transformers."""

import random
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import openai

from vllm_ascend_sfa.accuracy.compare import compare
from vllm_ascend_sfa.accuracy.precision import Precision
from vllm_ascend_sfa.accuracy.processes import exit_on_termination, process_group
from vllm_ascend_sfa.accuracy.recording import TOP_TOKENS, Recording
from vllm_ascend_sfa.accuracy.tiny_model import TinyModel

MODEL_NAME = "tiny-deepseek-v3.2"
ENGINE_FLAGS = [
    "--tensor-parallel-size=2",
    "--prefill-context-parallel-size=2",
    "--decode-context-parallel-size=4",
    "--enable-expert-parallel",
    "--dtype=bfloat16",
    "--kv-cache-dtype=int8",
    '--attention-config={"indexer_kv_dtype":"int8"}',
    '--compilation-config={"cudagraph_mode":"FULL_DECODE_ONLY"}',
    "--max-model-len=1024",
    "--max-num-seqs=4",
    "--max-num-batched-tokens=512",
]
PRECISION = Precision("bfloat16", main_cache="int8", indexer_cache="int8")
# Every prompt is longer than one block of 128 tokens on each of the four DCP ranks.
READINGS_PER_PROMPT = (32, 36, 40)
NEW_TOKENS = 32
START_TIMEOUT_SECONDS = 600
LOG_TAIL_LINES = 40


def main() -> int:
    with exit_on_termination(), tempfile.TemporaryDirectory(prefix="sfa-demo-") as scratch:
        model = TinyModel().write(Path(scratch, "model"))
        log = Path(scratch, "server.log")
        try:
            passed = serve_and_check(model, log)
        except (openai.OpenAIError, RuntimeError) as error:
            print(f"The demo failed: {error}", file=sys.stderr)
            passed = False
        if not passed:
            tail = log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]
            print("The server's log ends:", *tail, sep="\n", file=sys.stderr)
    return 0 if passed else 1


def serve_and_check(model: Path, log: Path) -> bool:
    port = free_port()
    # The module behind the `vllm` command, so that it comes from this interpreter's environment.
    command = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
    command += [f"--served-model-name={MODEL_NAME}", "--host=127.0.0.1", f"--port={port}"]
    client = openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1",
        api_key="unused",
        max_retries=0,
        # A proxy set in the environment could not reach this loopback server.
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )
    print("Starting: vllm serve", MODEL_NAME, *ENGINE_FLAGS, flush=True)
    # Development mode opens /collective_rpc, which tells the device and the graph replays.
    with process_group(command + ENGINE_FLAGS, log, {"VLLM_SERVER_DEV_MODE": "1"}) as server:
        wait_until_ready(client, server)
        ask(client, "Warm up.")
        prompts = [write_prompt(readings) for readings in READINGS_PER_PROMPT]
        start = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            replies = list(pool.map(lambda prompt: ask(client, prompt), prompts))
        seconds = time.perf_counter() - start
        ranks = client.post(
            f"http://127.0.0.1:{port}/collective_rpc", body={"method": "sfa_report"}, cast_to=object
        )["results"]

    print("\nThe weights are random, so the answers are noise. What counts is that they match.")
    recordings = [to_recording(reply) for reply in replies]
    for reply, recording in zip(replies, recordings, strict=True):
        print(f"  {recording.prompt_length} tokens in: {reply.choices[0].message.content!a}")
    report = compare(model, recordings, PRECISION)
    print(f"\nLogprobs against transformers in fp32:\n{report}\n")

    replays = min(rank["graph_replays"] for rank in ranks)
    devices = ", ".join(dict.fromkeys(rank["device"] for rank in ranks))
    tokens_in = sum(recording.prompt_length for recording in recordings)
    tokens_out = sum(len(recording.answer) for recording in recordings)
    print(f"{len(ranks)} ranks on {devices}, each with at least {replays} graph replays")
    print(
        f"{tokens_in} tokens in and {tokens_out} out in {seconds:.1f} s on {devices}: "
        f"{(tokens_in + tokens_out) / seconds:.0f} tokens/s in all, "
        f"{tokens_out / seconds:.1f} output tokens/s"
    )
    passed = report.passed and replays > 0
    print("PASSED" if passed else "FAILED")
    return passed


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until_ready(client: openai.OpenAI, server: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        if server.poll() is not None:
            raise RuntimeError(f"the server stopped with status {server.returncode}")
        with suppress(openai.APIConnectionError):
            client.models.list(timeout=2)
            return
        time.sleep(0.5)
    raise RuntimeError(f"the server was not ready after {START_TIMEOUT_SECONDS} s")


def write_prompt(readings: int) -> str:
    generator = random.Random(readings)
    lines = [f"Sensor {index} reads {generator.randrange(10_000)}." for index in range(readings)]
    return " ".join([*lines, "Which reading is the highest?"])


def ask(client: openai.OpenAI, prompt: str) -> Any:
    return client.chat.completions.create(
        model=MODEL_NAME,
        messages=[{"role": "user", "content": prompt}],
        temperature=0,
        max_completion_tokens=NEW_TOKENS,
        logprobs=True,
        top_logprobs=TOP_TOKENS,
        extra_body={
            "ignore_eos": True,
            "prompt_logprobs": TOP_TOKENS,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        },
    )


def to_recording(reply: Any) -> Recording:
    prompt, choice = reply.prompt_token_ids, reply.choices[0]
    rows = [
        {int(token): entry["logprob"] for token, entry in row.items()}
        for row in reply.prompt_logprobs[1:]
    ]
    rows += [
        {
            int(entry.token.removeprefix("token_id:")): entry.logprob
            for entry in [step, *step.top_logprobs]
        }
        for step in choice.logprobs.content
    ]
    return Recording(prompt + choice.token_ids, len(prompt), dict(enumerate(rows)))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
