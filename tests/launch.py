"""Launch scripts, and the folders of the real models without their weights."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.checkpoints import DESCRIPTION, RECIPES, scheme_of

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
CONFIGS = EXAMPLES / "configs"

_ATTENTION = ("q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "kv_b_proj", "o_proj", "indexer.wq_b")


def script_arguments(script, *arguments):
    """What a script passes to `vllm serve`."""
    with tempfile.TemporaryDirectory() as folder:
        recorder = Path(folder, "vllm")
        recorder.write_text('#!/bin/sh\nprintf "%s\\0" "$@"\n')
        recorder.chmod(0o755)
        environment = os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
        output = subprocess.check_output([script, *arguments], env=environment, text=True)
    command, *passed = output.split("\0")[:-1]
    assert command == "serve"
    return passed


def describe_model(folder, name, recipe, **overrides):
    """A ModelSlim folder that has only config.json and the description of its matrices."""
    shutil.copytree(CONFIGS / name, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | overrides
    (folder / "config.json").write_text(json.dumps(config))
    layers, description = config["num_hidden_layers"], {}
    for layer in range(layers + 1):
        prefix = f"model.layers.{layer}"

        def scheme(module, prefix=prefix):
            return scheme_of(RECIPES[recipe], f"{prefix}.{module}.weight", (1, 1), layers)

        schemes = {f"self_attn.{each}": scheme(f"self_attn.{each}") for each in _ATTENTION}
        mlps = {"mlp": ["mlp"]}
        if layer >= config["first_k_dense_replace"]:
            experts = [f"mlp.experts.{expert}" for expert in range(config["n_routed_experts"])]
            mlps = {experts[0]: experts, "mlp.shared_experts": ["mlp.shared_experts"]}
        for first, alike in mlps.items():
            matrices = [f"{mlp}.{part}_proj" for mlp in alike for part in ("gate", "up", "down")]
            schemes |= dict.fromkeys(matrices, scheme(f"{first}.up_proj"))
        description |= {f"{prefix}.{module}.weight": each for module, each in schemes.items()}
    (folder / DESCRIPTION).write_text(json.dumps(description))
    return folder
