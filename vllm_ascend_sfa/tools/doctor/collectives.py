"""HCCL across the visible cards, with a process for each."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from vllm_ascend_sfa.device.base import Device
from vllm_ascend_sfa.tools.doctor.children import ChildError, run_together
from vllm_ascend_sfa.tools.doctor.report import one_line, show
from vllm_ascend_sfa.tools.doctor.workload import RunnerSizes

# Longer than HCCL's own wait for a connection, so that its message comes first.
TIMEOUT_SECONDS = 180.0


def examine_collectives(cards: int, sizes: RunnerSizes, graphs: bool) -> bool:
    if cards == 1:
        show("HCCL", "skipped: it takes two NPUs, and one is visible")
        return True
    with tempfile.TemporaryDirectory(prefix="sfa-") as folder:
        jobs = [
            partial(run_rank, rank, cards, Path(folder), sizes, graphs) for rank in range(cards)
        ]
        try:
            run_together(jobs, TIMEOUT_SECONDS)
            failure = None
        except ChildError as error:
            failure = f"FAILED on NPU {error.index}: {one_line(error)}"
        eager_passed = _eager_mark(Path(folder)).exists()
    passed = f"passed  across {cards} NPUs"
    show("HCCL", passed if eager_passed or not failure else failure)
    if eager_passed and graphs:
        show("HCCL in a graph", failure or passed)
        if failure:
            show("remedy", "serve with --enforce-eager")
    return failure is None


def join_ranks(rank: int, cards: int, folder: Path) -> tuple[Device, torch.device, dist.Store]:
    from vllm_ascend_sfa.device.npu.device import NpuDevice

    npu = NpuDevice()
    device = npu.activate(rank)
    # The ranks meet in a file, so nothing listens for them on a port.
    store = dist.FileStore(str(folder / "store"), cards)
    dist.init_process_group(npu.dist_backend, store=store, rank=rank, world_size=cards)
    return npu, device, store


@torch.inference_mode()
def run_rank(rank: int, cards: int, folder: Path, sizes: RunnerSizes, graphs: bool) -> None:
    npu, device, store = join_ranks(rank, cards, folder)
    # Activations, merged attention, picks and 8-bit cache rows.
    dtypes = dict.fromkeys((sizes.dtype, torch.float32, torch.int32, torch.int8))
    exchanges = [_Exchange(dtype, sizes.hidden_size, device) for dtype in dtypes]

    def check(step: int, run: Callable[[], object]) -> None:
        for exchange in exchanges:
            exchange.load(step)
        run()
        for exchange in exchanges:
            exchange.check(step)

    def run_all() -> None:
        for exchange in exchanges:
            exchange.run()

    check(0, run_all)
    _check_pipeline(device)
    _check_uneven_exchange(sizes.hidden_size, device)
    wait_for_all(store, "eager")
    _eager_mark(folder).touch()
    if graphs:
        graph = npu.new_graph()
        with graph.capture():
            run_all()
        for step in (1, 2):
            check(step, lambda: graph.replay([]))
        wait_for_all(store, "graph")


class _Exchange:
    """Each collective that a layer uses, on messages of one dtype in fixed buffers."""

    def __init__(self, dtype: torch.dtype, width: int, device: torch.device) -> None:
        self._rank, self._cards, self._width = dist.get_rank(), dist.get_world_size(), width
        self._sent = torch.empty(self._cards, width, dtype=dtype, device=device)
        self._results: dict[str, Tensor] = {}

    def load(self, step: int) -> None:
        self._sent.copy_(self._messages(step)[self._rank])

    def run(self) -> None:
        sent, results = self._sent, self._results
        results["all_gather"], results["all_to_all"] = sent.new_empty(2, *sent.shape)
        dist.all_gather_single(results["all_gather"], sent[:1])
        dist.all_to_all_single(results["all_to_all"], sent)
        if sent.is_floating_point():
            results["all_reduce"], results["reduce_scatter"] = sent.clone(), sent[:1].clone()
            dist.all_reduce(results["all_reduce"])
            dist.reduce_scatter_single(results["reduce_scatter"], sent)

    def check(self, step: int) -> None:
        messages, rank = self._messages(step), self._rank
        expected = {
            "all_gather": messages[:, 0],
            "all_to_all": messages[:, rank],
            "all_reduce": messages.sum(0),
            "reduce_scatter": messages.sum(0)[rank : rank + 1],
        }
        for name, result in self._results.items():
            if not torch.equal(result.cpu().double(), expected[name].double()):
                raise RuntimeError(f"{name} gave wrong values in {result.dtype}")

    def _messages(self, step: int) -> Tensor:
        """[sender, receiver, width], from -6 to 6, so that sums are exact in bf16 in any order."""
        senders, receivers = torch.arange(self._cards)[:, None, None], torch.arange(self._cards)
        columns = torch.arange(self._width)
        return (senders * (1 + columns // 13) + 3 * receivers[:, None] + columns + step) % 13 - 6


def _check_pipeline(device: torch.device) -> None:
    """Each stage adds its number and passes the sum on, and the last tells all the others."""
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    message = torch.zeros(8, device=device)
    if rank > 0:
        dist.recv(message, src=rank - 1)
    message += rank + 1
    if rank < last:
        dist.send(message, dst=rank + 1)
    dist.broadcast(message, src=last)
    if message.tolist() != [(last + 1) * (last + 2) / 2] * 8:
        raise RuntimeError("send, recv and broadcast gave wrong values")


def _check_uneven_exchange(width: int, device: torch.device) -> None:
    """As a prefill sends its int8 rows to their experts. Some pairs of ranks exchange none."""
    rank, others = dist.get_rank(), range(dist.get_world_size())
    counts = [(rank + other) % 3 for other in others]
    peers = torch.tensor(others).repeat_interleave(torch.tensor(counts))[:, None].expand(-1, width)
    sent, expected = ((2 * rank + peers) % 127).char(), ((2 * peers + rank) % 127).char()
    received = torch.empty(sent.shape, dtype=sent.dtype, device=device)
    dist.all_to_all_single(received, sent.to(device), counts, counts)
    if not torch.equal(received.cpu(), expected):
        raise RuntimeError("an uneven all_to_all gave wrong values")


def wait_for_all(store: dist.Store, stage: str) -> None:
    """Without HCCL, which is what is in doubt."""
    store.set(f"{stage} {dist.get_rank()}", "passed")
    store.wait([f"{stage} {rank}" for rank in range(dist.get_world_size())])


def _eager_mark(folder: Path) -> Path:
    return folder / "eager passed"
