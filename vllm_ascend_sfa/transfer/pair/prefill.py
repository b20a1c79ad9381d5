"""The prefill's scheduler: it leases the blocks of finished prompts, and takes them back."""

import re
import secrets
import socket

from vllm import envs
from vllm.config import VllmConfig
from vllm.utils.network_utils import get_ip
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_ascend_sfa.log import logger
from vllm_ascend_sfa.transfer.identity import engine_identity
from vllm_ascend_sfa.transfer.pair.leases import Leases
from vllm_ascend_sfa.transfer.pair.messages import Engine, RankMemory
from vllm_ascend_sfa.transfer.pair.metrics import Recorder
from vllm_ascend_sfa.transfer.pair.server import LeaseServer
from vllm_ascend_sfa.transfer.pair.ticket import Ticket, prompt_hash

_ANSWERED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
# vLLM runs a request for n samples as n requests, and puts a number before each one's id.
_SAMPLE_NUMBER = re.compile(r"\A\d+_")


class Prefill:
    def __init__(
        self, config: VllmConfig, port: int, ranks: list[RankMemory], recorder: Recorder
    ) -> None:
        self._recorder = recorder
        self._requests: dict[str, Request] = {}
        self._leases = Leases(envs.VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT)
        engine = Engine(secrets.token_hex(16), engine_identity(config), ranks)
        host = get_ip()
        host = host if ":" in host else socket.gethostbyname(host)
        # Port 0 asks for any free one. Decodes learn it from the ticket either way.
        port = port and port + config.parallel_config.data_parallel_index
        self._server = LeaseServer(host, port, self._leases, engine)
        logger.info("Decodes reach this prefill on %s, port %d.", *self._server.address)

    def add(self, request: Request) -> None:
        self._requests[request.request_id] = request

    def ends_prompt(self, step: SchedulerOutput) -> bool:
        return any(
            request.num_computed_tokens + tokens >= request.num_prompt_tokens
            for name, tokens in step.num_scheduled_tokens.items()
            if (request := self._requests.get(name))
        )

    def finish(self, request: Request, blocks: tuple[list[int], ...]) -> tuple[bool, Ticket | None]:
        """Whether the request's blocks are now held, and the ticket for its reply."""
        name = request.request_id
        if self._requests.pop(name, None) is None or request.status not in _ANSWERED:
            return False, None
        family = _SAMPLE_NUMBER.sub("", name)
        lease = self._leases.grant(name, family, prompt_hash(request), list(blocks))
        if holds := lease.holder == name:
            self._recorder.add(leases=1, leases_held=1)
        return holds, Ticket(*self._server.address, lease.name)

    def ended(self) -> list[str]:
        """vLLM goes on stepping while blocks are held, so an idle prefill comes here too."""
        released, expired = self._leases.collect()
        if expired:
            logger.warning(
                "No decode took the prompts of %s within VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT. "
                "Their blocks are freed.",
                ", ".join(expired),
            )
        if ended := released + expired:
            self._recorder.add(leases_expired=len(expired), leases_held=-len(ended))
        return ended

    def close(self) -> None:
        self._server.close()
