"""What a decode and a prefill say to each other. Any change here needs a new `VERSION`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from vllm_ascend_sfa.transfer.pair.runs import Placement

VERSION = 1

Cause = Literal["parameters", "unreachable", "protocol", "lease", "mismatch", "read"]
_Count = Annotated[int, Meta(ge=0, lt=2**31)]


class HandoverError(Exception):
    """A hand-over that cannot be made. It fails one request's load, and nothing else."""

    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause


class PlaneAddress(Struct, frozen=True, array_like=True):
    group: _Count
    placement: Placement
    shard: _Count
    address: Annotated[int, Meta(ge=0, lt=2**62)]
    row_bytes: _Count


class RankMemory(Struct, frozen=True):
    session: str  # Mooncake's name for the rank
    planes: dict[str, PlaneAddress]


class Engine(Struct, frozen=True):
    instance: str  # new at every start, unlike the engine's id and its port
    identity: dict[str, str]
    ranks: list[RankMemory]


class Open(Struct, frozen=True, tag=True):
    """Answered by `Leased`."""

    lease: str
    prompt: bytes
    known_instance: str


class Confirm(Struct, frozen=True, tag=True):
    """Answered by `Done` if the lease still stands."""

    lease: str
    prompt: bytes


class Release(Struct, frozen=True, tag=True):
    """It names no prompt, since a decode that rejects a request has none. Answered by `Done`."""

    lease: str
    readers: _Count | None  # how many have finished, or None for all


class Leased(Struct, frozen=True, tag=True):
    blocks: list[list[_Count]]  # by cache group
    engine: Engine | None  # left out if the decode knows this instance


class Done(Struct, frozen=True, tag=True):
    pass


class Refused(Struct, frozen=True, tag=True):
    cause: Cause
    detail: Annotated[str, Meta(max_length=400)]


Question = Open | Confirm | Release
Answer = Leased | Done | Refused
