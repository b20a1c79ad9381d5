"""What an engine's scheduler and its own ranks tell each other."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
)

from vllm_ascend_sfa.transfer.pair.messages import RankMemory
from vllm_ascend_sfa.transfer.pair.ticket import Ticket


@dataclass
class RankHandshake(KVConnectorHandshakeMetadata):
    memory: RankMemory


@dataclass(frozen=True)
class Load:
    request: str
    # Or why there is none. Only a rank can fail a load, and so invoke `kv_load_failure_policy`.
    ticket: Ticket | str
    prompt: bytes
    blocks: tuple[list[int], ...]  # by cache group
    span: range


@dataclass
class StepOrders(KVConnectorMetadata):
    loads: list[Load] = field(default_factory=list)
    # Requests whose lease has ended. vLLM frees their blocks once every rank has named them.
    ended: list[str] = field(default_factory=list)
    # Whether a decode may read this step's rows as soon as its output has left.
    ends_prompt: bool = False
