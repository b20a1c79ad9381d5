"""One question and one answer on a TCP connection, each within a size and a time limit.

A frame is a mark, the protocol's version, a size, and that many bytes of msgpack. Only the last
part may ever change, so that any two versions can tell that they differ.
"""

import socket
import struct
import time
from typing import Any, TypeVar

import msgspec

from vllm_ascend_sfa.transfer.pair import messages
from vllm_ascend_sfa.transfer.pair.messages import Answer, HandoverError, Question, Refused

Expected = TypeVar("Expected")

ANSWER_SECONDS = 10.0
LARGEST_QUESTION = 2**10
# The planes of 80 layers take about 20 KB on each rank.
LARGEST_ANSWER = 2**24

_HEADER = struct.Struct("!4sII")
_MARK = b"SFAP"


def send(connection: socket.socket, message: Question | Answer) -> None:
    body = msgspec.msgpack.encode(message)
    connection.settimeout(ANSWER_SECONDS)
    connection.sendall(_HEADER.pack(_MARK, messages.VERSION, len(body)) + body)


def receive(connection: socket.socket, kind: Any, largest: int) -> Any:
    deadline = time.monotonic() + ANSWER_SECONDS
    mark, version, size = _HEADER.unpack(_read(connection, _HEADER.size, deadline))
    if mark != _MARK:
        raise HandoverError("protocol", "the other side is no engine of vllm-ascend-sfa")
    if size > largest:
        raise HandoverError("protocol", f"a message of {size} bytes is over the limit of {largest}")
    # Closing with bytes unread would reset the connection, and lose the refusal.
    body = _read(connection, size, deadline)
    if version != messages.VERSION:
        versions = f"{messages.VERSION} here and {version} there"
        raise HandoverError("protocol", f"the hand-over's protocol version is {versions}")
    try:
        return msgspec.msgpack.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HandoverError("protocol", f"a message is malformed: {error!s:.200}") from None


def ask(address: tuple[str, int], question: Question, expected: type[Expected]) -> Expected:
    try:
        with socket.create_connection(address, ANSWER_SECONDS) as connection:
            send(connection, question)
            answer = receive(connection, Answer, LARGEST_ANSWER)
    except OSError as error:
        raise HandoverError("unreachable", f"the prefill does not answer ({error})") from None
    if isinstance(answer, Refused):
        raise HandoverError(answer.cause, answer.detail)
    if not isinstance(answer, expected):
        raise HandoverError("protocol", f"the prefill answered with {type(answer).__name__}")
    return answer


def _read(connection: socket.socket, size: int, deadline: float) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if (seconds := deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        connection.settimeout(seconds)
        if not (more := connection.recv(min(size - len(data), 2**20))):
            raise ConnectionError("the connection was closed")
        data += more
    return data
