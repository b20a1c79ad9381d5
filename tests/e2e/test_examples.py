"""The examples as a user runs them, and `plan` held against running engines."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import openai
import pytest

from tests.checkpoints import write_checkpoint
from tests.e2e.engines import ON_CPU, config_of, engine, engine_args, layout, mtp
from tests.e2e.probes import WorkerProbes
from tests.launch import CONFIGS, EXAMPLES, script_arguments
from tests.servers import quick_start
from vllm_ascend_sfa.tools.plan.output import as_json, as_text
from vllm_ascend_sfa.tools.plan.sizing import make_plan
from vllm_ascend_sfa.tools.processes import free_port, process_group

ROWS_SHARED_WITH_PLAN = ("layout", "main cache", "indexer cache", "bytes per token", "weights")
ROWS_SHARED_WITH_PLAN += ("capacity", "graph mode", "translated", "ignored", "note")
START_TIMEOUT_SECONDS = 300


def rows_of(table):
    rows = {}
    for name, value in re.findall(r"^(?:.*?:\d+\])? *([a-z][a-z ]*?) {2,}(\S.*)$", table, re.M):
        rows.setdefault(name, []).append(value)
    return rows


def start_up_table(log):
    assert log.count("bytes per token") == 1, log
    return rows_of(log[log.index("] vllm-ascend-sfa") :].replace("\r", ""))


def assert_tables_agree(logged, plan):
    planned = rows_of(as_text(plan))
    for name in ROWS_SHARED_WITH_PLAN:
        assert logged.get(name) == planned.get(name), name


def test_offline_generation(checkpoint):
    command = [sys.executable, EXAMPLES / "offline.py", checkpoint()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.findall(r"^(.+) \([1-9]\d* tokens\) ", result.stdout, re.M) == [
        "What is sparse attention?",
        "Name three rivers.",
    ]
    table = start_up_table(result.stdout)
    assert table["bytes per token"] == [f"{3 * (1152 + 256):,} on each rank"]
    assert "activations take" in table["memory"][0]


def wait_until_ready(client, server, log):
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(openai.APIConnectionError):
            return client.models.list()
        time.sleep(0.5)
    pytest.fail(log.read_text())


def test_the_four_card_server_parses_reasoning_and_tool_calls(checkpoint, tmp_path):
    engine_args(**layout(tp=2, dp=2))  # skips without four cards
    port = free_port()
    script, log = EXAMPLES / "serve_four_cards.sh", tmp_path / "server.log"
    arguments = [str(checkpoint()), f"--port={port}", "--kv-cache-memory-bytes=20000000"]
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    client = openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1",
        api_key="unused",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )

    def ask(extra_body, **options):
        question = [{"role": "user", "content": "Is it raining?"}]
        reply = client.chat.completions.create(
            model=arguments[0], messages=question, temperature=0, extra_body=extra_body, **options
        )
        return reply.choices[0].message

    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    tool = {"type": "function", "function": {"name": "rain", "parameters": parameters}}
    call = (
        '<|DSML|function_calls>\n<|DSML|invoke name="rain">\n'
        '<|DSML|parameter name="city" string="true">Oslo</|DSML|parameter>\n'
        "</|DSML|invoke>\n</|DSML|function_calls>"
    ).replace("|", "\N{FULLWIDTH VERTICAL LINE}")
    # Otherwise vLLM also lets the model make up a call of its own.
    environment = path | quick_start() | {"VLLM_ENFORCE_STRICT_TOOL_CALLING": "0"}
    with process_group([str(script), *arguments], log, environment) as server:
        wait_until_ready(client, server, log)
        thought = ask({"chat_template_kwargs": {"thinking": True}}, max_tokens=4)
        # Random weights call no tool by themselves, so the model is left only this text to say.
        dictated = {"structured_outputs": {"regex": re.escape(call)}, "skip_special_tokens": False}
        called = ask(dictated, tools=[tool], max_tokens=300)

    assert thought.reasoning and not thought.content
    (function,) = (each.function for each in called.tool_calls)
    assert (function.name, json.loads(function.arguments)) == ("rain", {"city": "Oslo"})
    table = start_up_table(log.read_text())
    assert table["layout"] == ["TP 2, DCP 2, DP 2, EP 4, DSA-CP; blocks of 128, interleave 1"]
    assert table["bytes per token"] == [f"{3 * (656 // 2 + 130):,} on each rank"]
    if ON_CPU:  # on a card, a plan in this process would probe the operators
        assert_tables_agree(table, make_plan(script_arguments(script, *arguments), None))


class SizeProbes(WorkerProbes):
    def sizes(self):
        runner = self.model_runner
        models = filter(None, (runner.get_model(), runner.get_draft_model()))
        tensors = [each for model in models for each in (*model.parameters(), *model.buffers())]
        storages = {
            each.data_ptr(): each.nbytes() for each in (t.untyped_storage() for t in tensors)
        }
        return {
            "weights": sum(storages.values()),
            "caches": sum(sum(self.cache_bytes(kind).values()) for kind in ("main", "indexer")),
            "activations": self.profiled_memory.activations,
        }


@pytest.mark.skipif(not ON_CPU, reason="on a card, a plan in this process would probe operators")
def test_plan_gives_the_figures_of_an_engine_started_by_an_old_script(
    checkpoint, tmp_path, monkeypatch, capfd
):
    variables = ("VLLM_BATCH_INVARIANT", "VLLM_USE_V2_MODEL_RUNNER", "VLLM_ASCEND_ENABLE_MLAPO")
    for variable in variables:
        monkeypatch.setenv(variable, "1")
    source = checkpoint("glm_moe_dsa", mtp=True)
    model = write_checkpoint(source, tmp_path, "glm5-w8a8", quarot=True).directory
    keys = {"enable_sparse_c8": True, "multistream_overlap_shared_expert": True}
    keys["enable_prefetch"] = True
    settings = layout(tp=2, dcp=2, pp=2, ep=True) | mtp(
        method="deepseek_mtp", kv_cache_dtype="auto"
    )
    settings |= {"additional_config": keys, "dcp_kv_cache_interleave_size": 4}
    settings |= {"dtype": "bfloat16", "worker_extension_cls": f"{__name__}.SizeProbes"}
    settings |= {"cp_kv_cache_interleave_size": 4, "fail_on_environ_validation": True}
    with engine(model, **settings) as llm:
        ranks, config = llm.collective_rpc("sizes"), config_of(llm)
        (reply,) = llm.generate("Count the rivers.")
    table = start_up_table(capfd.readouterr().out)

    arguments = [str(model)]
    for name, value in engine_args(**settings).items():
        if value is not False:
            arguments.append(f"--{name}")
        if not isinstance(value, bool):
            arguments.append(value if isinstance(value, str) else json.dumps(value))
    plan = make_plan(arguments, None)
    figures = as_json(plan)

    assert reply.outputs[0].token_ids
    assert figures["weight_bytes_per_rank"] == max(rank["weights"] for rank in ranks)
    slots = config.cache_config.num_gpu_blocks * 128 * 2
    assert figures["cache_bytes_per_token_per_rank"] * slots == max(r["caches"] for r in ranks)
    assert figures["token_capacity"] == config.cache_config.kv_cache_size_tokens == slots
    # The estimate is for the vendor's operators, and tests/npu/engines/test_requests.py holds it
    # to them. The portable ones widen to fp32, so they take more than twice as much.
    assert 1 / 5 < plan.profile.activations / max(rank["activations"] for rank in ranks) < 1 / 2
    assert_tables_agree(table, plan)
    assert table["main cache"] == [
        "int8 (656 bytes) in layers 0-3",
        "bfloat16 (1152 bytes) in draft layer 4",
    ]
    assert table["ignored"] == ["enable_prefetch"]
    assert "VLLM_ASCEND_ENABLE_MLAPO to enable_mlapo=true" in " ".join(table["translated"])
    assert sum("multistream_overlap_shared_expert" in note for note in table["note"]) == 1
    assert "enable_mlapo has no effect on a CPU." in table["note"]
    assert sum("VLLM_BATCH_INVARIANT" in note for note in table["note"]) == 1


def test_plan_keeps_vllms_log_out_of_its_json():
    command = [Path(sys.executable).with_name("vllm-ascend-sfa"), "plan", CONFIGS / "glm-5.2"]
    environment = os.environ | {"VLLM_LOGGING_LEVEL": "INFO"}
    result = subprocess.run([*command, "--json"], capture_output=True, text=True, env=environment)
    assert result.returncode == 0 and " INFO " in result.stderr, result.stderr
    assert json.loads(result.stdout)["cache_bytes_per_token_per_rank"] == 95_232
