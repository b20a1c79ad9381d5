"""The bytes that a launch moves, from its operands. The same rules judge both plugins.

An operand is read or written once, whole. The exceptions are tables, of which a kernel touches only
some rows, and strided operands, which CANN first copies.
"""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.tracing.cases import BLOCK_SIZE, CONTEXT, MAX_MODEL_LEN, STEP_TOKENS, Case
from benchmarks.tracing.traces import Event, Operand

_GATHERS = re.compile(r"^(Embedding|Index|IndexSelect|Gather|GatherV\d|Take)$")
_SCATTERS = re.compile(r"Scatter|IndexPut|IndexCopy|IndexFill|IndexAdd|InplacePut")
_OVERWRITES = re.compile(r"^Inplace(Copy|Fill\w+|Zero|One|Uniform|Random\w*)$")
# These read a transposed matrix where it lies.
_PRODUCTS = re.compile(r"Mat[mM]ul|^(Add|Badd)?[bB]?[mM]m")
_ATTENDS = re.compile(r"Attention|gather_picks")
_SCORES = re.compile(r"LightningIndexer")


class Traffic(NamedTuple):
    read: int = 0
    written: int = 0
    hidden: int = 0  # the part of both that is copies of strided operands


class Accountant:
    def __init__(self, case: Case) -> None:
        self._case, self._config = case, case.config()

    def of_launch(self, launch: Event, wanted: Callable[[Operand], bool] = bool) -> Traffic:
        read = written = hidden = 0
        for position, operand in enumerate(launch.operands):
            if not wanted(operand):
                continue
            size = self._touched(launch, position)
            only_written = size < operand.size or launch.is_custom or _OVERWRITES.match(launch.name)
            updated = operand.role == "changed" and not only_written
            read += size * (operand.role == "read" or updated)
            written += size * (operand.role != "read")
            if _is_copied(launch, operand) and not self._is_cache(operand):
                hidden += operand.size
        return Traffic(read + hidden, written + hidden, 2 * hidden)

    def _touched(self, launch: Event, position: int) -> int:
        operand, name = launch.operands[position], launch.name
        others = [each for each in launch.operands if each is not operand]
        if self._is_cache(operand):
            return self._cache_rows(launch) * operand.size // self._slots(operand)
        if position == 0 and others and (_GATHERS.match(name) or _SCATTERS.search(name)):
            results = [each.size for each in others if each.role == "written"]
            return min(operand.size, results[0] if results else max(each.size for each in others))
        if operand.shape and operand.shape[0] >= self._config["max_position_embeddings"]:
            return min(operand.size, self._tokens(launch) * operand.size // operand.shape[0])
        if launch.is_custom and self._is_history(operand):
            return self._tokens(launch) * operand.size // math.prod(operand.shape)
        if launch.is_custom and _rows(operand) == STEP_TOKENS:  # a buffer for the largest step
            return self._tokens(launch) * operand.size // STEP_TOKENS
        if _ATTENDS.search(name) and self._is_picked_rows(operand):
            return operand.size // self._case.dcp
        return operand.size

    def _is_cache(self, operand: Operand) -> bool:
        return _rows(operand) % self._case.blocks == 0

    def is_per_pick(self, operand: Operand) -> bool:
        return self._is_cache(operand) or self._config["index_topk"] in operand.shape

    def _is_picked_rows(self, operand: Operand) -> bool:
        """There is room for every pick, and a rank uses the rows of those that it owns."""
        return operand.shape[1:2] == [self._config["index_topk"]] and len(operand.shape) > 2

    def _is_history(self, operand: Operand) -> bool:
        """Each request's tokens so far, or how often it has used each."""
        widths = [MAX_MODEL_LEN], [self._config["vocab_size"]]
        return operand.dtype == "int32" and operand.shape[1:] in widths

    def _slots(self, cache: Operand) -> int:
        rows = cache.shape[0]
        return rows if rows >= self._case.blocks * BLOCK_SIZE else rows * BLOCK_SIZE

    def _cache_rows(self, launch: Event) -> int:
        if _SCORES.search(launch.name):
            return self._case.requests * CONTEXT
        if _GATHERS.match(launch.name):
            cache, *_, result = launch.operands
            return result.size * self._slots(cache) // cache.size
        writes = any(each.role == "changed" and self._is_cache(each) for each in launch.operands)
        if _ATTENDS.search(launch.name) and not writes:
            return self._tokens(launch) * self._config["index_topk"] // self._case.dcp
        return self._tokens(launch)

    def _tokens(self, launch: Event) -> int:
        """A later draft step has one for each request, and the others one more for each draft."""
        most = self._case.requests * (1 + self._case.drafts)
        is_wide = any(_rows(each) == most for each in launch.operands)
        return most if is_wide else self._case.requests


def _rows(operand: Operand) -> int:
    return operand.shape[0] if operand.shape else 1


def _is_copied(launch: Event, operand: Operand) -> bool:
    if operand.is_dense or launch.name == "InplaceCopy" or launch.is_custom:
        return False
    return not (operand.is_transposed and _PRODUCTS.search(launch.name))


def wire_bytes(collective: Event) -> int:
    """What one rank sends, on a ring."""
    sent, _, ranks = (int(word.partition("=")[2]) for word in collective.words[1:4])
    if collective.name == "AllGather":
        return sent * (ranks - 1)
    if collective.name in ("Send", "Broadcast"):
        return sent
    return sent * (ranks - 1) // ranks * (2 if collective.name == "AllReduce" else 1)
