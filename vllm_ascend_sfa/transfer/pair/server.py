"""The prefill's answers on `kv_port`, given beside its scheduler so that no step delays them."""

import socket
import threading
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from typing import Any

from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.transfer.pair import wire
from vllm_ascend_sfa.transfer.pair.leases import Leases
from vllm_ascend_sfa.transfer.pair.messages import (
    Answer,
    Done,
    Engine,
    HandoverError,
    Leased,
    Open,
    Question,
    Refused,
    Release,
)


class LeaseServer(ThreadingTCPServer):
    """A thread for each connection, so a silent one holds up no other."""

    allow_reuse_address = True  # a restarted prefill takes its port at once
    daemon_threads = True
    request_queue_size = 1024  # every rank of every decode may ask at the same moment

    def __init__(self, host: str, port: int, leases: Leases, engine: Engine) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._leases, self._engine = leases, engine
        try:
            super().__init__((host, port), BaseRequestHandler)
        except (OSError, OverflowError) as error:
            raise ConfigurationError(
                "kv_port in --kv-transfer-config",
                f"the prefill cannot listen on port {port} of {host} ({error})",
                "Choose a kv_port that leaves one free port for each DP rank, and set VLLM_HOST_IP "
                "to an address of this host",
            ) from None
        threading.Thread(target=self.serve_forever, name="leases", daemon=True).start()

    @property
    def address(self) -> tuple[str, int]:
        return self.socket.getsockname()[:2]

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def finish_request(self, request: Any, client_address: Any) -> None:
        with suppress(OSError):
            try:
                answer = self._answer(wire.receive(request, Question, wire.LARGEST_QUESTION))
            except HandoverError as error:
                answer = Refused(error.cause, str(error))
            wire.send(request, answer)

    def _answer(self, question: Question) -> Answer:
        if isinstance(question, Release):
            self._leases.release(question.lease, question.readers)
            return Done()
        blocks = self._leases.blocks(question.lease, question.prompt)
        if isinstance(question, Open):
            is_known = question.known_instance == self._engine.instance
            return Leased(blocks, None if is_known else self._engine)
        return Done()
