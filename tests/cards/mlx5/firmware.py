"""The commands with which the driver makes, changes and destroys objects."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from pci import Card

from .codes import Command, Event, Failure, State, Status
from .events import CompletionQueue, EventQueue
from .fields import Struct, number
from .memory import Key
from .receiving import DcTarget, SharedQueue
from .sending import QueuePair, SendQueue

UARS = 1024
RESIZE = 1  # As MODIFY_CQ's modifier.


class Plain:
    """An object that is no more than its number."""

    def __init__(self, card: Card, command: bytes) -> None:
        pass


class Kind(NamedTuple):
    create: Command
    destroy: Command
    build: Callable[[Card, bytes], object] = Plain
    numbers: range = range(1, 1 << 14)
    named_at: int = 9  # Where the command that destroys one has its three-byte number.


KINDS = {
    "key": Kind(Command.CREATE_MKEY, Command.DESTROY_MKEY, Key, range(0x100, 1 << 20)),
    "eq": Kind(Command.CREATE_EQ, Command.DESTROY_EQ, EventQueue, range(1, 256)),
    "cq": Kind(Command.CREATE_CQ, Command.DESTROY_CQ, CompletionQueue),
    "sq": Kind(Command.CREATE_SQ, Command.DESTROY_SQ, SendQueue, range(0x80, 0x100)),
    "qp": Kind(Command.CREATE_QP, Command.DESTROY_QP, QueuePair, range(0x100, 1 << 14)),
    "dct": Kind(Command.CREATE_DCT, Command.DESTROY_DCT, DcTarget, range(1 << 14, 1 << 15)),
    "rq": Kind(Command.CREATE_RQ, Command.DESTROY_RQ, Plain, range(1 << 15, 1 << 16)),
    "srq": Kind(Command.CREATE_RMP, Command.DESTROY_RMP, SharedQueue),
    "xrc srq": Kind(Command.CREATE_XRC_SRQ, Command.DESTROY_XRC_SRQ, Plain, range(1 << 14, 1 << 15)),
    "pd": Kind(Command.ALLOC_PD, Command.DEALLOC_PD),
    "uar": Kind(Command.ALLOC_UAR, Command.DEALLOC_UAR, Plain, range(16, UARS)),
    "xrc domain": Kind(Command.ALLOC_XRCD, Command.DEALLOC_XRCD),
    "devx context": Kind(Command.CREATE_UCTX, Command.DESTROY_UCTX, Plain, range(1, 256)),
    "devx memory": Kind(Command.CREATE_UMEM, Command.DESTROY_UMEM),
    # These are the Ethernet interface's.
    "counter": Kind(Command.ALLOC_Q_COUNTER, Command.DEALLOC_Q_COUNTER, Plain, range(1, 256)),
    "transport domain": Kind(Command.ALLOC_TRANSPORT_DOMAIN, Command.DEALLOC_TRANSPORT_DOMAIN),
    "tir": Kind(Command.CREATE_TIR, Command.DESTROY_TIR),
    "tis": Kind(Command.CREATE_TIS, Command.DESTROY_TIS),
    "rqt": Kind(Command.CREATE_RQT, Command.DESTROY_RQT),
    "flow table": Kind(Command.CREATE_FLOW_TABLE, Command.DESTROY_FLOW_TABLE, named_at=21),
    "flow group": Kind(Command.CREATE_FLOW_GROUP, Command.DESTROY_FLOW_GROUP, named_at=25),
}

# For each transition of a queue pair: the new state, and the fields that it always takes.
TRANSITIONS = {
    Command.RST2INIT_QP: (State.INIT, "pd rre rwe rae q_key primary_address_path"),
    Command.INIT2INIT_QP: (State.INIT, ""),
    Command.INIT2RTR_QP: (
        State.RTR,
        "remote_qpn mtu log_msg_max next_rcv_psn min_rnr_nak log_rra_max primary_address_path",
    ),
    Command.RTR2RTS_QP: (State.RTS, "next_send_psn retry_count rnr_retry log_sra_max"),
    Command.RTS2RTS_QP: (State.RTS, ""),
    Command.TO_ERROR_QP: (State.ERROR, ""),
    Command.TO_RESET_QP: (State.RESET, ""),
}
# The bit of a transition's mask that names each other field that it changes.
OPTIONAL = dict(rre=1, rae=2, rwe=3, q_key=5)

# These succeed, with an answer of zeros.
NOTHING_TO_DO = {
    Command.ENABLE_HCA,
    Command.DISABLE_HCA,
    Command.INIT_HCA,
    Command.TEARDOWN_HCA,
    Command.QUERY_PAGES,
    Command.MANAGE_PAGES,
    Command.SET_HCA_CAP,
    Command.SET_ISSI,
    Command.NOP,
    Command.MAD_IFC,
    Command.MODIFY_HCA_VPORT_CONTEXT,
    Command.ATTACH_TO_MCG,
    Command.DETACH_FROM_MCG,
    Command.MODIFY_SQ,
    Command.MODIFY_RQ,
    Command.MODIFY_TIR,
    Command.MODIFY_RQT,
    Command.MODIFY_VPORT_STATE,
    Command.MODIFY_NIC_VPORT_CONTEXT,
    Command.SET_ROCE_ADDRESS,
    Command.QUERY_VPORT_COUNTER,
    Command.QUERY_Q_COUNTER,
    Command.SET_FLOW_TABLE_ROOT,
    Command.MODIFY_FLOW_TABLE,
    Command.SET_FLOW_TABLE_ENTRY,
    Command.DELETE_FLOW_TABLE_ENTRY,
}


class Firmware:
    def __init__(self, card: Card) -> None:
        self.card = card
        # A freed number is not used again soon, so that a stale one shows.
        self.next_numbers = {name: itertools.cycle(kind.numbers) for name, kind in KINDS.items()}

    def run(self, opcode: int, request: bytes, reply: memoryview) -> None:
        for name, kind in KINDS.items():
            if opcode == kind.create:
                reply[8:12] = self._create(name, request).to_bytes(4, "big")
                return
            if opcode == kind.destroy:
                gone = self.card.objects[name].pop(self._named(name, request).id)
                self.card.waiting.pop(gone, None)
                return
        if opcode in TRANSITIONS:
            self._transition(opcode, request)
        elif opcode == Command.QUERY_QP:
            self._copy_context("qp", request, reply, "create_qp_in", "qpc")
        elif opcode == Command.QUERY_RMP:
            self._copy_context("srq", request, reply, "create_rmp_in", "wq")
        elif opcode == Command.QUERY_DCT:
            self._copy_context("dct", request, reply, "create_dct_in", "dct_context_entry")
        elif opcode == Command.DRAIN_DCT:
            self.card.event(Event.DCT_DRAINED, self._named("dct", request).id)
        elif opcode == Command.MODIFY_CQ:
            if number(request, 6, 2) == RESIZE:
                self._named("cq", request).resize(request)
        elif opcode not in NOTHING_TO_DO:
            self.card.port.describe(opcode, request, reply)

    def _create(self, name: str, request: bytes) -> int:
        kind, table = KINDS[name], self.card.objects[name]
        if len(table) == len(kind.numbers):
            raise Failure(Status.NO_ROOM)
        new = kind.build(self.card, request)
        if name in ("cq", "qp", "srq") and new.context.dbr_umem_valid:  # A queue in DEVX's memory.
            raise Failure(Status.BAD_PARAMETER)
        new.id = next(free for free in self.next_numbers[name] if free not in table)
        table[new.id] = new
        return new.id

    def _named(self, name: str, request: bytes) -> object:
        return self.card.objects[name][number(request, KINDS[name].named_at, 3)]

    def _transition(self, opcode: int, request: bytes) -> None:
        qp = self._named("qp", request)
        state, always = TRANSITIONS[opcode]
        if state not in (State.RESET, State.ERROR):
            asked = Struct("rst2init_qp_in", request)
            optional = [name for name, bit in OPTIONAL.items() if asked.opt_param_mask >> bit & 1]
            qp.context.take(Struct("qpc", asked.rest("qpc")), always.split() + optional)
        qp.enter(state)

    def _copy_context(self, name: str, request: bytes, reply: memoryview, layout: str, field: str) -> None:
        """A query's answer has the context where the command that created the object had it."""
        first, bits = Struct(layout, reply).fields[field]
        reply[first // 8 : (first + bits) // 8] = self._named(name, request).context.data[: bits // 8]
