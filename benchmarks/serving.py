"""`vllm bench serve` against `vllm serve` on loopback. These times hold for this machine only."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

import tests.conftest  # noqa: F401  (keeps the server and the client on loopback)
from tests.servers import serve
from vllm_ascend_sfa.tools.tiny_model.model import TinyModel

ENGINE = {"dtype": "bfloat16", "max_model_len": 2048, "max_num_seqs": 4}
CLIENT = {
    "dataset-name": "random",
    "random-input-len": 1024,
    "random-output-len": 64,
    "num-prompts": 16,
    "max-concurrency": 4,
    "host": "127.0.0.1",
}


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="sfa-bench-") as scratch:
        model, result = TinyModel().write(Path(scratch, "model")), Path(scratch, "result.json")
        with serve(model, Path(scratch, "server.log"), ENGINE) as server:
            server.wait_until_ready()
            flags = CLIENT | {"model": model, "port": server.port, "result-filename": result}
            command = [Path(sys.executable).with_name("vllm"), "bench", "serve", "--ignore-eos"]
            command += ["--save-result", *(f"--{name}={value}" for name, value in flags.items())]
            subprocess.run(command, check=True, stdout=sys.stderr)
        figures = json.loads(result.read_text())
    if figures["completed"] != CLIENT["num-prompts"]:
        sys.exit("Some requests failed, so nothing is reported.")
    print("| | Median | 99th percentile |\n|---|--:|--:|")
    for name, key in (("Time to first token", "ttft"), ("Time per output token", "tpot")):
        median, tail = (figures[f"{kind}_{key}_ms"] for kind in ("median", "p99"))
        print(f"| {name} | {median:,.0f} ms | {tail:,.0f} ms |")


if __name__ == "__main__":
    main()
