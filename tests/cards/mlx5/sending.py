"""Queue pairs, which carry out work requests, and the bare send queues of the driver's own."""

import contextlib
import struct
import time

from pci import Card, log

from .codes import Completion, Event, Failure, Operation, Service, State, Syndrome
from .fields import Struct, number
from .memory import Pages, scatter, segments
from .receiving import Receive, Receiver, Request, posted

BLOCK = 64
CONTROL_SEGMENT = 16
SEND_RECORD = 4  # A doorbell record counts receives, and then sends.
OWN_RECEIVES, SHARED_RECEIVES = 0, 1
ROUTING_HEADER = bytes(40)
LONG_ADDRESS = 0x80  # In the first byte of an address's queue pair number.
FOR_EVER = 7
PATIENCE = 5  # Seconds for which a sender waits for its peer, unless it asked to wait for ever.

SENDS = (Operation.SEND, Operation.SEND_IMM)
WRITES = (Operation.WRITE, Operation.WRITE_IMM)
ATOMICS = (Operation.SWAP, Operation.ADD)
OPERATIONS = {
    Service.UD: SENDS,
    Service.UC: SENDS + WRITES,
    Service.RC: SENDS + WRITES + ATOMICS + (Operation.READ,),
    Service.DCI: SENDS + WRITES + ATOMICS + (Operation.READ,),
}


class QueuePair(Receiver):
    def __init__(self, card: Card, command: bytes) -> None:
        request = Struct("create_qp_in", command)
        context = Struct("qpc", request.rest("qpc"))
        self.card, self.context, self.receive_cq = card, context, context.cqn_rcv
        self.pages = Pages(card, request.rest("pas"), 12 + context.log_page_size, context.page_offset)
        self.shared = card.objects["srq"][context.srqn_rmpn_xrqn] if context.rq_type == SHARED_RECEIVES else None
        self.stride = 16 << context.log_rq_stride
        # The send queue follows the receive queue.
        self.receive_bytes = self.stride << context.log_rq_size if context.rq_type == OWN_RECEIVES else 0
        self.sent = self.taken = 0

    def enter(self, state: State) -> None:
        before, self.context.state = self.context.state, state
        if state == State.RESET:
            self.sent = self.taken = 0
        if state == State.ERROR:
            self.card.waiting.setdefault(self, time.monotonic())
            if self.shared and before != State.ERROR:
                self.card.event(Event.LAST_RECEIVE, self.id)

    def fail(self) -> None:
        self.enter(State.ERROR)

    def take_receive(self) -> Receive | None:
        if self.shared:
            return self.shared.take_receive()
        if not self.receive_bytes or posted(self.card, self.context.dbr_addr) == self.taken & 0xFFFF:
            return None
        index = self.taken
        self.taken += 1
        return Receive(index, self.pages.read(index * self.stride % self.receive_bytes, self.stride), self.context.pd)

    def has_requests(self) -> bool:
        return posted(self.card, self.context.dbr_addr + SEND_RECORD) != self.sent & 0xFFFF

    def run(self) -> None:
        """Do what the doorbell record says is posted, or as much of it as the peer is ready for."""
        context = self.context
        since = self.card.waiting.pop(self, time.monotonic())
        while context.state in (State.RTS, State.ERROR) and self.has_requests():
            request = self._next_request()
            try:
                length = self._perform(request)
                if request.is_signalled:
                    self.complete(context.cqn_snd, Completion.SENT, request.operation, index=self.sent, length=length)
            except Failure as failure:
                if self._waits(failure.code, since):
                    self.card.waiting[self] = since
                    return
                details = dict(index=self.sent, syndrome=failure.code)
                self.complete(context.cqn_snd, Completion.SEND_FAILED, request.operation, **details)
                self.fail()
            self.sent, since = self.sent + request.blocks, time.monotonic()
        while context.state == State.ERROR and not self.shared and (receive := self.take_receive()):
            self.complete(context.cqn_rcv, Completion.RECEIVE_FAILED, index=receive.index, syndrome=Syndrome.FLUSHED)

    def _waits(self, syndrome: Syndrome, since: float) -> bool:
        is_patient = time.monotonic() - since < PATIENCE
        if syndrome == Syndrome.NO_RECEIVE:
            return self.context.rnr_retry == FOR_EVER or is_patient and self.context.rnr_retry > 0
        return syndrome == Syndrome.NO_PEER and is_patient

    def _next_request(self) -> Request:
        def block(index: int) -> bytes:
            slot = (self.sent + index) % (1 << self.context.log_sq_size)
            return self.pages.read(self.receive_bytes + BLOCK * slot, BLOCK)

        first = Request(block(0))
        return Request(b"".join(map(block, range(first.blocks)))[: max(first.size, CONTROL_SEGMENT)])

    def _perform(self, request: Request) -> int:
        """Returns the number of bytes that it moved."""
        context = self.context
        if context.state == State.ERROR:
            raise Failure(Syndrome.FLUSHED)
        if (request.qpn, request.index) != (self.id, self.sent & 0xFFFF):
            log(f"QP {self.id:#x}: entry {self.sent} of the send queue is stale: {request.data[:16].hex()}")
            raise Failure(Syndrome.BAD_REQUEST)
        if request.operation == Operation.NOP:
            return 0
        if request.operation == Operation.UMR and (key := self.card.objects["key"].get(request.immediate >> 8)):
            key.change(request.data, context.pd)
            return 0
        if request.operation not in OPERATIONS.get(context.st, ()):
            raise Failure(Syndrome.BAD_REQUEST)

        peer, body = self._address(request.data[CONTROL_SEGMENT:])
        # Before the local segments come the remote address, and an atomic's two operands.
        skip = 0 if request.operation in SENDS else 32 if request.operation in ATOMICS else 16
        right = "lr" if request.operation in SENDS + WRITES else "lw"
        local = segments(self.card, body[skip:], context.pd, right)
        if context.st in (Service.UD, Service.UC):
            with contextlib.suppress(Failure):  # An unreliable sender hears nothing from the far side.
                self._deliver(peer, request, body, local)
        else:
            self._deliver(peer, request, body, local)
        return sum(map(len, local))

    def _address(self, body: bytes) -> tuple[Receiver | None, bytes]:
        """Whom a request is for, if they are there to take it, and the rest of the request."""
        context, objects = self.context, self.card.objects
        if context.st in (Service.RC, Service.UC):
            peer = objects["qp"].get(context.remote_qpn)
            if peer and peer.context.remote_qpn != self.id:
                peer = None
        else:
            key, qpn = number(body, 0, 8), number(body, 9, 3)
            body = body[48 if body[8] & LONG_ADDRESS else 16 :]
            if context.st == Service.DCI:
                target = objects["dct"].get(qpn)
                return target if target and target.context.dc_access_key == key else None, body
            peer = objects["qp"].get(qpn)
        is_ready = peer and peer.context.st == context.st and peer.context.state in (State.RTR, State.RTS)
        return peer if is_ready else None, body

    def _deliver(self, peer: Receiver | None, request: Request, body: bytes, local: list[memoryview]) -> None:
        if not peer:
            raise Failure(Syndrome.NO_PEER)
        if request.operation in SENDS:
            header = ROUTING_HEADER if self.context.st == Service.UD else b""
            peer.receive(self.id, request, header + b"".join(local))
            return
        address, key = struct.unpack_from(">QI", body)
        length = sum(map(len, local))
        if request.operation in WRITES:
            scatter(peer.expose(address, key, length, "rwe", "rw"), b"".join(local))
            if request.operation == Operation.WRITE_IMM:
                peer.receive(self.id, request, b"", length)
        elif request.operation == Operation.READ:
            scatter(local, b"".join(peer.expose(address, key, length, "rre", "rr")))
        else:
            remote = peer.expose(address, key, length, "rae", "a")
            before = b"".join(remote)
            value = int.from_bytes(before, "little")
            operand, expected = struct.unpack_from(">QQ", body, 16)
            if request.operation == Operation.ADD:
                value = (value + operand) % 2**64
            elif value == expected:
                value = operand
            scatter(local, before)
            scatter(remote, value.to_bytes(8, "little"))


class SendQueue:
    """It completes each request, and carries none. The driver tries BlueFlame on one, and its
    Ethernet interface sends on others.
    """

    id: int

    def __init__(self, card: Card, command: bytes) -> None:
        request = Struct("create_sq_in", command)
        self.card, self.cq = card, card.objects["cq"][request.cqn]
        self.context = Struct("wq", request.rest("wq"))
        self.pages = Pages(card, self.context.rest("pas"), 12 + self.context.log_wq_pg_sz)
        self.sent = 0

    def run(self) -> None:
        while posted(self.card, self.context.dbr_addr + SEND_RECORD) != self.sent & 0xFFFF:
            request = Request(self.pages.read(BLOCK * (self.sent % (1 << self.context.log_wq_sz)), BLOCK))
            if request.is_signalled:
                self.cq.post(Completion.SENT, self.id, self.sent)
            self.sent += request.blocks
