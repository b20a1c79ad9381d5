"""From the addresses of two engines' planes to the batches that one decode rank reads."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vllm_ascend_sfa.transfer.endpoint import MOST_DESCRIPTORS
from vllm_ascend_sfa.transfer.pair.messages import HandoverError, PlaneAddress, RankMemory
from vllm_ascend_sfa.transfer.pair.runs import Placement, Runs, Side, plan_runs

# Mooncake's time limit for a batch assumes 1 GiB/s, with 30 s to spare. Slower links need those.
MOST_BYTES = 2**28


class Batch(NamedTuple):
    """In the order of Mooncake's arguments."""

    session: str
    targets: list[int]
    sources: list[int]
    sizes: list[int]


class _Addressing(NamedTuple):
    """Planes that agree in this have the same runs, so an engine has only a few kinds."""

    source_group: int
    source: Placement
    target_group: int
    target: Placement
    target_shard: int


class Route:
    """How one decode rank reads from one prefill. It is worked out once, for all requests.

    Planes are matched by name, which covers pipeline stages and the draft. Where several prefill
    ranks have the same rows, `reader`, a number that differs between decode ranks, picks one.
    """

    def __init__(
        self, own: Mapping[str, PlaneAddress], ranks: Sequence[RankMemory], reader: int
    ) -> None:
        self._reader = reader
        found: dict[_Addressing, dict[tuple[int, str], list[tuple[int, int, int]]]]
        found = defaultdict(lambda: defaultdict(list))
        for name, here in own.items():
            for session, there in _holders(name, here, ranks, reader):
                kind = _Addressing(
                    there.group, there.placement, here.group, here.placement, here.shard
                )
                found[kind][there.shard, session].append(
                    (here.address, there.address, here.row_bytes)
                )
        self._planes = {
            kind: {source: np.array(planes, np.int64).T for source, planes in sources.items()}
            for kind, sources in found.items()
        }

    def batches(
        self, source_blocks: Sequence[list[int]], target_blocks: Sequence[list[int]], span: range
    ) -> Iterator[Batch]:
        """What is written where follows from this rank's own planes and blocks alone."""
        reads = []
        for kind, sources in self._planes.items():
            try:
                source = Side(kind.source, source_blocks[kind.source_group])
                target = Side(kind.target, target_blocks[kind.target_group])
                runs = plan_runs(source, target, kind.target_shard, span)
            except LookupError as error:
                raise HandoverError("lease", f"the lease lacks rows ({error})") from None
            reads += [
                (session, planes, runs[shard])
                for (shard, session), planes in sources.items()
                if shard in runs
            ]
        # The ranks of a decode start together, and should not all queue at one prefill rank.
        first = self._reader % max(len(reads), 1)
        for read in reads[first:] + reads[:first]:
            yield from _batches(*read)


def _holders(
    name: str, here: PlaneAddress, ranks: Sequence[RankMemory], reader: int
) -> Iterator[tuple[str, PlaneAddress]]:
    """One rank for each shard of a plane."""
    copies = [(rank.session, rank.planes[name]) for rank in ranks if name in rank.planes]
    if not copies:
        raise HandoverError("mismatch", f"the prefill has no {name}")
    placement = copies[0][1].placement
    if any(there.row_bytes != here.row_bytes for _, there in copies):
        raise HandoverError("mismatch", f"the prefill's rows of {name} have another size")
    if min(placement) < 1 or placement.page_rows % placement.interleave:
        raise HandoverError("protocol", f"the prefill's {name} has no valid layout")
    for shard in range(placement.shards):
        if not (holders := [copy for copy in copies if copy[1].shard == shard]):
            raise HandoverError("protocol", f"no rank of the prefill has shard {shard} of {name}")
        yield holders[reader % len(holders)]


def _batches(session: str, planes: np.ndarray, runs: Runs) -> Iterator[Batch]:
    """Every run in every plane. Single rows make millions, so only one batch exists at a time."""
    targets, sources, row_bytes = planes
    total = len(targets) * len(runs.rows)
    first = 0
    while first < total:
        indices = np.arange(first, min(first + MOST_DESCRIPTORS, total))
        plane, run = np.divmod(indices, len(runs.rows))
        width = row_bytes[plane]
        sizes = runs.rows[run] * width
        count = max(int(sizes.cumsum().searchsorted(MOST_BYTES, "right")), 1)
        into = targets[plane] + runs.targets[run] * width
        out_of = sources[plane] + runs.sources[run] * width
        yield Batch(session, *(each[:count].tolist() for each in (into, out_of, sizes)))
        first += count
