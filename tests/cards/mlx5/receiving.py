"""The far end of a transfer: shared receive queues, and what queue pairs and DC targets have in common."""

from typing import NamedTuple

from pci import Card

from .codes import Completion, Failure, Operation, Syndrome
from .fields import Struct, number
from .memory import Pages, scatter, segments, translate

RECEIVED = {
    Operation.WRITE_IMM: Completion.RECEIVED_WRITE_IMM,
    Operation.SEND: Completion.RECEIVED,
    Operation.SEND_IMM: Completion.RECEIVED_IMM,
}
SHARED_LINK = 16  # A shared queue's entry starts with the index of the next.


class Request:
    """A work request, with the fields of its control segment."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.index, self.operation = number(data, 1, 2), data[3]
        self.qpn, self.size = number(data, 4, 3), 16 * (data[7] & 63)
        self.is_signalled, self.is_solicited = bool(data[11] & 8), bool(data[11] & 2)
        self.immediate = number(data, 12)
        self.blocks = max(1, (self.size + 63) // 64)


class Receive(NamedTuple):
    index: int
    segments: bytes
    pd: int


def posted(card: Card, address: int) -> int:
    """The count in a doorbell record."""
    return number(card.dma(address, 4), 2, 2)


class SharedQueue:
    def __init__(self, card: Card, command: bytes) -> None:
        self.card, self.context = card, Struct("wq", Struct("create_rmp_in", command).rest("wq"))
        self.pages = Pages(card, self.context.rest("pas"), 12 + self.context.log_wq_pg_sz, self.context.page_offset)
        self.taken = self.head = 0

    def take_receive(self) -> Receive | None:
        if posted(self.card, self.context.dbr_addr) == self.taken & 0xFFFF:
            return None
        stride, index = 1 << self.context.log_wq_stride, self.head
        entry = self.pages.read(index * stride, stride)
        self.taken += 1
        self.head = number(entry, 2, 2) % (1 << self.context.log_wq_sz)
        return Receive(index, entry[SHARED_LINK:], self.context.pd)


class Receiver:
    """Its context has `pd`, `user_index` and the rights `rre`, `rwe` and `rae`."""

    id: int
    card: Card
    context: Struct
    receive_cq: int

    def take_receive(self) -> Receive | None:
        raise NotImplementedError

    def fail(self) -> None:
        """What follows from a bad request."""

    def complete(self, cq: int, kind: Completion, operation: int = 0, **fields: int) -> None:
        qpn = operation << 24 | self.id
        self.card.objects["cq"][cq].post(kind, qpn, user=self.context.user_index, **fields)

    def expose(self, address: int, key: int, length: int, own_right: str, key_right: str) -> list[memoryview]:
        """The memory that a peer's read, write or atomic names."""
        try:
            if not getattr(self.context, own_right):
                raise Failure(Syndrome.BAD_KEY)
            return translate(self.card, key, address, length, self.context.pd, key_right)
        except Failure:
            self.fail()
            raise Failure(Syndrome.REMOTE_KEY) from None

    def receive(self, sender: int, request: Request, data: bytes, written: int = 0) -> None:
        """Use up a receive, for `data` or to announce so many bytes written."""
        receive = self.take_receive()
        if not receive:
            raise Failure(Syndrome.NO_RECEIVE)
        try:
            scatter(segments(self.card, receive.segments, receive.pd, "lw", len(data)), data)
        except Failure as failure:
            self.complete(self.receive_cq, Completion.RECEIVE_FAILED, index=receive.index, syndrome=failure.code)
            self.fail()
            is_too_long = failure.code == Syndrome.BAD_LENGTH
            raise Failure(Syndrome.REMOTE_LENGTH if is_too_long else Syndrome.REMOTE_FAILURE) from None
        self.complete(
            self.receive_cq,
            RECEIVED[request.operation],
            index=receive.index,
            source=sender,
            length=written or len(data),
            immediate=request.immediate,
            solicited=request.is_solicited,
        )


class DcTarget(Receiver):
    """It takes requests from any initiator that knows its key."""

    def __init__(self, card: Card, command: bytes) -> None:
        self.card = card
        self.context = Struct("dctc", Struct("create_dct_in", command).rest("dct_context_entry"))
        self.receive_cq = self.context.cqn
        self.take_receive = card.objects["srq"][self.context.srqn_xrqn].take_receive
