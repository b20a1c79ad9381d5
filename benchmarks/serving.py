"""`vllm bench serve` against `vllm serve` on loopback. These times hold for this machine only."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks import measure
from vllm_ascend_sfa.tools.processes import (
    LOCAL_ENVIRONMENT,
    exit_on_termination,
    free_port,
    process_group,
)
from vllm_ascend_sfa.tools.tiny_model.model import TinyModel

VLLM, HOST = str(Path(sys.executable).with_name("vllm")), "127.0.0.1"
ENGINE = {"dtype": "bfloat16", "max-model-len": 2048, "max-num-seqs": 4}
LOAD = {"random-input-len": 1024, "random-output-len": 64, "num-prompts": 16}
QUICK_LOAD = {"random-input-len": 200, "random-output-len": 4, "num-prompts": 4}


def flags(values: dict[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items()]


def is_healthy(port: int) -> bool:
    with suppress(OSError), closing(HTTPConnection(HOST, port, timeout=5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def main() -> None:
    options = measure.parser(__doc__).parse_args()
    load, address = QUICK_LOAD if options.quick else LOAD, {"host": HOST, "port": free_port()}
    os.environ.update(LOCAL_ENVIRONMENT, HF_HUB_OFFLINE="1")
    with exit_on_termination(), tempfile.TemporaryDirectory(prefix="sfa-bench-") as scratch:
        model = TinyModel().write(Path(scratch, "model"))
        log, result = Path(scratch, "server.log"), Path(scratch, "result.json")
        with process_group([VLLM, "serve", str(model), *flags(ENGINE | address)], log) as server:
            while not is_healthy(address["port"]):
                if server.poll() is not None:
                    sys.exit(f"{log.read_text()}\nThe server did not start.")
                time.sleep(0.5)
            client = load | address | {"dataset-name": "random", "max-concurrency": 4}
            client |= {"model": model, "result-filename": result}
            command = [VLLM, "bench", "serve", "--ignore-eos", "--save-result", *flags(client)]
            subprocess.run(command, check=True, stdout=sys.stderr)
        figures = json.loads(result.read_text())
    if figures["completed"] != load["num-prompts"]:
        sys.exit("Some requests failed, so nothing is reported.")
    print("| | Median | 99th percentile |\n|---|--:|--:|")
    for name, key in (("Time to first token", "ttft"), ("Time per output token", "tpot")):
        median, tail = (figures[f"{kind}_{key}_ms"] for kind in ("median", "p99"))
        print(f"| {name} | {median:,.0f} ms | {tail:,.0f} ms |")
    if options.json:
        print(json.dumps(figures))


if __name__ == "__main__":
    main()
