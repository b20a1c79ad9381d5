"""`kv_transfer_params`, which any client can write, and the prompt to which a lease is bound."""

import hashlib
from ipaddress import ip_address
from typing import Annotated, Any, Self

import msgspec
from vllm.v1.request import Request

from vllm_ascend_sfa.transfer.pair.messages import HandoverError


class Ticket(msgspec.Struct, frozen=True):
    """Where to ask, and for what. It names no block and no memory: only the prefill does."""

    remote_host: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-fA-F.:]{2,45}\Z")]
    remote_port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    remote_lease: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]

    def __post_init__(self) -> None:
        # A name would have to be looked up, which has no time limit.
        ip_address(self.remote_host)

    @classmethod
    def of(cls, params: dict[str, Any]) -> Self:
        known = {name: params[name] for name in cls.__struct_fields__ if name in params}
        try:
            return msgspec.convert(known, cls)
        except (msgspec.ValidationError, UnicodeError) as error:
            detail = f"kv_transfer_params are not those of a vllm-ascend-sfa prefill: {error}"
            raise HandoverError("parameters", detail) from None

    @property
    def address(self) -> tuple[str, int]:
        return self.remote_host, self.remote_port

    def params(self, engine_id: str | None) -> dict[str, Any]:
        """For the prefill's reply. Proxies copy them to the decode as they are."""
        fixed = {"do_remote_prefill": True, "do_remote_decode": False}
        return fixed | {"remote_engine_id": engine_id} | msgspec.structs.asdict(self)


def prompt_hash(request: Request) -> bytes:
    """Of all that sets a request's cache apart from another's in the same engine."""
    facts = request.cache_salt, list(request.prompt_token_ids or ())
    return hashlib.sha256(msgspec.msgpack.encode(facts)).digest()
