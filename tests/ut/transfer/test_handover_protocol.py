"""Tickets, leases, and the prefill's answers on a loopback port."""

import pickle
import socket
import struct
from contextlib import closing

import msgspec
import pytest

from vllm_ascend_sfa.errors import ConfigurationError
from vllm_ascend_sfa.transfer.pair import wire
from vllm_ascend_sfa.transfer.pair.leases import Leases
from vllm_ascend_sfa.transfer.pair.messages import (
    VERSION,
    Answer,
    Confirm,
    Done,
    Engine,
    HandoverError,
    Leased,
    Open,
    Release,
)
from vllm_ascend_sfa.transfer.pair.server import LeaseServer
from vllm_ascend_sfa.transfer.pair.ticket import Ticket

ENGINE = Engine("instance", {"--dtype": "float32"}, [])
TICKET = Ticket("127.0.0.1", 30000, "0123456789abcdef" * 2)


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture(scope="module")
def served():
    leases = Leases(480)
    with closing(LeaseServer("127.0.0.1", 0, leases, ENGINE)) as server:
        yield leases, server.address


def test_a_ticket_survives_a_proxy_that_adds_fields():
    assert Ticket.of(TICKET.params("engine") | {"remote_block_ids": [1], 5: None}) == TICKET


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("remote_host", [None, 1, "", "localhost", "1.2.3", "::1%lo", "\ud800", "1" * 10**6]),
        ("remote_port", [None, 0, -1, 65536, "80", 80.0, True, [80], 2**63]),
        ("remote_lease", [None, "", "g" * 32, "0" * 33, "0" * 32 + "\n", {"a": 1}, b"0" * 32]),
    ],
)
def test_malformed_parameters_are_refused_in_a_short_message(field, values):
    params = TICKET.params("engine")
    without = {name: value for name, value in params.items() if name != field}
    for wrong in [without, *(params | {field: value} for value in values)]:
        with pytest.raises(HandoverError, match="kv_transfer_params") as refusal:
            Ticket.of(wrong)
        assert refusal.value.cause == "parameters" and len(str(refusal.value)) < 300


def test_a_lease_expires_once_and_only_when_its_time_is_up():
    leases = Leases(10, clock := Clock())
    early = leases.grant("early", "early", b"p", [[1]])
    clock.now = 9
    late = leases.grant("late", "late", b"p", [[2]])
    assert early.name != late.name and leases.collect() == ([], [])
    clock.now = 10
    assert leases.collect() == ([], ["early"])
    leases.release(early.name, 1)
    assert leases.collect() == ([], [])
    assert leases.blocks(late.name, b"p") == [[2]]
    with pytest.raises(HandoverError, match="expired"):
        leases.blocks(early.name, b"p")


@pytest.mark.parametrize("releases", [[1, 1, 1], [2, 1], [3], [None], [1, 7]])
def test_the_samples_of_a_request_share_a_lease_until_the_last_has_read(releases):
    leases = Leases(10, Clock())
    (name,) = {leases.grant(f"{n}_r", "r", b"p", [[n + 1]]).name for n in range(3)}
    for readers in releases:
        assert leases.blocks(name, b"p") == [[1]]
        leases.release(name, readers)
    assert leases.collect() == (["0_r"], [])


def test_a_lease_is_opened_confirmed_and_released(served):
    leases, address = served
    name = leases.grant("r", "r", b"prompt", [[3, 4]]).name
    assert wire.ask(address, Open(name, b"prompt", ""), Leased) == Leased([[3, 4]], ENGINE)
    assert wire.ask(address, Open(name, b"prompt", "instance"), Leased).engine is None
    with pytest.raises(HandoverError, match="another prompt"):
        wire.ask(address, Open(name, b"other", ""), Leased)
    wire.ask(address, Confirm(name, b"prompt"), Done)
    wire.ask(address, Release(name, 1), Done)
    with pytest.raises(HandoverError, match="no such lease"):
        wire.ask(address, Confirm(name, b"prompt"), Done)
    assert leases.collect() == (["r"], [])


def frame(body, version=VERSION, size=None):
    return struct.pack("!4sII", b"SFAP", version, len(body) if size is None else size) + body


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"GET / HTTP/1", "no engine of vllm-ascend-sfa"),
        (frame(b"", size=2**31), "over the limit"),
        (frame(msgspec.msgpack.encode(Release("", 1)), VERSION + 1), "protocol version is"),
        (frame(pickle.dumps(Release("", 1))), "malformed"),
        (frame(msgspec.msgpack.encode({"type": "Release", "lease": 1})), "malformed"),
        (frame(msgspec.msgpack.encode({"type": "x" * 900})), "malformed"),
    ],
    ids=["http", "huge", "version", "pickle", "field", "verb"],
)
def test_a_bad_question_is_refused_while_a_silent_client_waits(served, data, complaint):
    with socket.create_connection(served[1]), socket.create_connection(served[1]) as connection:
        connection.sendall(data)
        refusal = wire.receive(connection, Answer, wire.LARGEST_ANSWER)
    assert refusal.cause == "protocol" and complaint in refusal.detail


def test_an_answer_of_another_version_is_refused_with_both_versions():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(frame(b"anything", VERSION + 1))
        with pytest.raises(HandoverError, match=f"is {VERSION} here and {VERSION + 1} there"):
            wire.receive(ours, Answer, wire.LARGEST_ANSWER)


def test_a_silent_or_absent_prefill_is_unreachable(monkeypatch):
    monkeypatch.setattr(wire, "ANSWER_SECONDS", 0.05)
    with socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        with pytest.raises(HandoverError, match=r"does not answer.*refused"):
            wire.ask(mute.getsockname(), Release("", 1), Done)
        mute.listen()
        with pytest.raises(HandoverError, match=r"does not answer.*timed out"):
            wire.ask(mute.getsockname(), Release("", 1), Done)


def test_a_port_in_use_is_refused_by_name(served):
    with pytest.raises(ConfigurationError, match="kv_port"):
        LeaseServer(*served[1], Leases(1), ENGINE)
