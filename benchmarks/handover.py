"""The hand-over of a 32K prompt: its bytes, its rate, and the decode's other requests meanwhile.

The decode's side is the connector's own code. The prefill is only its caches' memory and its lease
server, so no 32K prompt is computed. Run it through tests/transfer/isolated.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

sys.path[0] = str(Path(__file__).resolve().parents[1])
# The engine computes on one core, and leaves the rest to the copy.
os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import psutil

from benchmarks import measure, small_engines
from benchmarks.measure import Figure
from benchmarks.pages import PERFORMANCE, write_section

# isort: split
from vllm import SamplingParams, TokensPrompt

from vllm_ascend_sfa.tools.comparison.recording import make_prompts
from vllm_ascend_sfa.tools.tiny_model.model import TinyModel
from vllm_ascend_sfa.transfer.identity import engine_identity
from vllm_ascend_sfa.transfer.pair.leases import Leases
from vllm_ascend_sfa.transfer.pair.link import Link
from vllm_ascend_sfa.transfer.pair.messages import Engine, PlaneAddress, RankMemory
from vllm_ascend_sfa.transfer.pair.metrics import Recorder
from vllm_ascend_sfa.transfer.pair.orders import Load
from vllm_ascend_sfa.transfer.pair.reader import Reader
from vllm_ascend_sfa.transfer.pair.runs import Placement
from vllm_ascend_sfa.transfer.pair.server import LeaseServer
from vllm_ascend_sfa.transfer.pair.ticket import Ticket, prompt_hash

HOST, BLOCK, LAYERS, ROUNDS = "127.0.0.1", 128, 61, 5
FORK = multiprocessing.get_context("fork")


class Case(NamedTuple):
    """DeepSeek-V3.2's planes, by the bytes of a row."""

    name: str
    main: tuple[int, ...]
    indexer: tuple[int, ...]
    dcp: int
    run: int  # how many blocks lie side by side, on both sides


CASES = [
    Case("bf16, runs of 8 blocks", (1024, 128), (256,), 1, 8),
    Case("int8, runs of 8 blocks", (656,), (128, 2), 1, 8),
    Case("int8, every block apart", (656,), (128, 2), 1, 1),
    Case("bf16, runs of 8 blocks into one rank of DCP 8", (1024, 128), (256,), 8, 8),
]
WHOLE = Placement(BLOCK, 1, BLOCK)


class Caches:
    """One rank's planes in one allocation, with a prompt in scattered runs of blocks."""

    def __init__(
        self, shapes: dict[str, tuple[int, Placement]], pages: int, run: int, seed: int
    ) -> None:
        runs = np.arange(1, pages + 1).reshape(-1, min(run, pages))
        self.blocks = np.random.default_rng(seed).permutation(runs).ravel().tolist()
        sizes = [(pages + 1) * place.page_rows * width for width, place in shapes.values()]
        self.memory = np.zeros(sum(sizes), np.uint8)
        self.planes, self._rows = {}, {}
        parts = np.split(self.memory, np.cumsum(sizes[:-1]))
        for (name, (width, place)), part in zip(shapes.items(), parts, strict=True):
            self.planes[name] = PlaneAddress(0, place, 0, part.ctypes.data, width)
            self._rows[name] = part.reshape(pages + 1, place.page_rows, width)
        self.link = Link("tcp", self.memory.ctypes.data, self.memory.nbytes)

    def _marks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each plane, and for the prompt's rows a byte that follows from plane and position."""
        for number, (name, plane) in enumerate(self.planes.items()):
            rows, shards, _ = plane.placement
            positions = np.arange(len(self.blocks))[:, None] * rows * shards + np.arange(rows)
            yield self._rows[name], (1 + (positions + number) % 251).astype(np.uint8)[..., None]

    def mark(self) -> None:
        for rows, marks in self._marks():
            rows[self.blocks] = marks

    def is_marked(self) -> bool:
        return all((rows[self.blocks] == marks).all() for rows, marks in self._marks())


def _serve(
    pipe: Connection, widths: dict[str, int], identity: Any, tokens: int, run: int, mark: bool
) -> None:
    shapes = {name: (width, WHOLE) for name, width in widths.items()}
    caches = Caches(shapes, tokens // BLOCK, run, 0)
    if mark:
        caches.mark()
    leases, ranks = Leases(3600), [RankMemory(caches.link.session, caches.planes)]
    server = LeaseServer(HOST, 0, leases, Engine("benchmark", identity, ranks))
    pipe.send((caches.link.session, caches.memory.ctypes.data))
    while True:
        name, prompt = pipe.recv()
        pipe.send(Ticket(*server.address, leases.grant(name, name, prompt, [caches.blocks]).name))


@contextmanager
def prefill(*arguments: Any) -> Iterator[Connection]:
    """It says where its memory is, and then answers a name and a prompt's hash with a ticket."""
    ours, theirs = FORK.Pipe()
    process = FORK.Process(target=_serve, args=(theirs, *arguments))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def reads(case: Case, tokens: int) -> list[Figure]:
    from mooncake.engine import TransferEngine

    page = BLOCK * case.dcp
    kinds = [(width, Placement(BLOCK, case.dcp, BLOCK)) for width in case.main]
    kinds += [(width, Placement(page, 1, page)) for width in case.indexer]
    shapes = {f"{layer}:{n}": kind for layer in range(LAYERS) for n, kind in enumerate(kinds)}
    needed = LAYERS * tokens * (sum(case.main) // case.dcp + sum(case.indexer))

    widths = {name: width for name, (width, _) in shapes.items()}
    with prefill(widths, {}, tokens, case.run, True) as pipe:
        (session, source), caches = pipe.recv(), Caches(shapes, tokens // page, case.run, 1)
        reader, target = Reader(caches.link, caches.planes, {}, 0, Recorder()), caches.memory
        pipe.send(("request", b"prompt"))
        load = Load("request", pipe.recv(), b"prompt", (caches.blocks,), range(tokens))

        def hand_over() -> None:
            reader.start(load, lambda: None)
            while not (results := reader.results()):
                time.sleep(0.002)
            if not results["request"]:
                sys.exit("The hand-over failed, so nothing is reported.")

        # Nothing else uses this namespace's loopback, so this counts every message and header.
        before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        hand_over()
        moved = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before
        if not caches.is_marked():
            sys.exit("Rows arrived in the wrong place, so nothing is reported.")

        bare = TransferEngine()
        bare.initialize(HOST, "P2PHANDSHAKE", "tcp", "")
        bare.register_memory(target.ctypes.data, target.nbytes)

        def read_once() -> None:
            if bare.transfer_sync_read(session, target.ctypes.data, source, needed):
                sys.exit("The bare read failed, so nothing is reported.")

        read_once()
        seconds = measure.median_seconds({"ours": hand_over, "bare": read_once}, ROUNDS)
    ours, theirs = (needed / seconds[key] / 1e9 for key in ("ours", "bare"))
    sizes = f"{moved / 1e6:,.0f} against {needed / 1e6:,.0f} MB"
    rates = f"{ours:.2f} against {theirs:.2f} GB/s"
    return [
        Figure(f"Bytes moved, {case.name}", "those needed", moved / needed, None, 1.05, sizes),
        Figure(f"Rate, {case.name}", "one bare read", ours / theirs, 0.7, None, rates),
    ]


def decoding_meanwhile(tokens: int) -> Figure:
    """One request decodes in a real engine, while 32K prompts are handed to it one by one."""
    link = {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_consumer"}
    options = {"kv_transfer_config": link, "max_model_len": tokens + BLOCK}
    options |= {"kv_cache_memory_bytes": 1 << 30, "enable_prefix_caching": False}
    options["compilation_config"] = {"decode_cudagraph_capture_request_sizes": [1, 2]}
    short, long = make_prompts([300, tokens])
    digest = prompt_hash(SimpleNamespace(cache_salt=None, prompt_token_ids=long))
    with (
        tempfile.TemporaryDirectory(prefix="sfa-bench-") as scratch,
        small_engines.engine(TinyModel(num_layers=8).write(Path(scratch)), **options) as llm,
    ):
        engine, (widths,) = llm.llm_engine, llm.collective_rpc("plane_widths")

        def add(name: str, prompt: list[int], count: int, **more: Any) -> None:
            sampling = SamplingParams(
                temperature=0, max_tokens=count, ignore_eos=True, detokenize=False, **more
            )
            engine.add_request(name, TokensPrompt(prompt_token_ids=prompt), sampling)

        def step_times(until: Any) -> list[float]:
            """The step that ends the wait runs the long request too, and is left out."""
            stamps = [time.perf_counter()]
            while not until(outputs := engine.step(), stamps):
                stamps += [time.perf_counter()] * bool(outputs)
            return [later - earlier for earlier, later in pairwise(stamps)]

        def has_arrived(outputs: list[Any], _: list[float]) -> bool:
            answers = [each.outputs[0] for each in outputs if each.request_id != "short"]
            if any(each.finish_reason == "error" for each in answers):
                sys.exit("The hand-over failed, so nothing is reported.")
            return bool(answers)

        alone, during = [], []
        with prefill(widths, engine_identity(engine.vllm_config), tokens, 1, False) as pipe:
            pipe.recv()
            add("short", short, tokens - len(short))
            for number in range(ROUNDS + 1):
                pipe.send((f"long {number}", digest))
                params = pipe.recv().params(None)
                alone.append(step_times(lambda _, stamps: len(stamps) > 20))
                add(f"long {number}", long, 1, extra_args={"kv_transfer_params": params})
                during.append(step_times(has_arrived))
    # The first round makes the connections.
    usual, slowed = ([each for steps in rounds[1:] for each in steps] for rounds in (alone, during))
    size = sum(widths.values()) * tokens / 1e6
    return Figure(
        "Speed of another request's decoding during a hand-over",
        "without one",
        statistics.mean(usual) / statistics.mean(slowed),
        detail=f"{len(slowed) / ROUNDS:.0f} tokens in each read of {size:,.0f} MB. The longest "
        f"step takes {1e3 * max(slowed):.0f} against {1e3 * max(usual):.0f} ms",
    )


def main() -> None:
    parser = measure.parser(__doc__)
    parser.add_argument("--write", action="store_true", help="put the table into the docs")
    options = parser.parse_args()
    outside = "Mooncake listens on every interface, so run this through tests/transfer/isolated"
    if why_not := os.getenv("NO_NAMESPACE", outside):
        sys.exit(f"The hand-over cannot be measured: {why_not}.")
    os.environ["VLLM_HOST_IP"] = HOST
    tokens, figures = 4096 if options.quick else 32768, []
    for case in CASES:
        # Mooncake's threads would not survive a later fork, so they never start in this process.
        with ProcessPoolExecutor(1, FORK) as child:
            figures += child.submit(reads, case, tokens).result()
        print(*figures[-2:], sep="\n", file=sys.stderr, flush=True)
    figures.append(decoding_meanwhile(tokens))
    measure.report(figures, options.json)
    if options.write:
        text = f"{measure.table(figures)}\n\nMachine: {measure.machine()}."
        write_section(PERFORMANCE, "handover", text)


if __name__ == "__main__":
    main()
