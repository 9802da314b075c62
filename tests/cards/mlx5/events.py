"""The queues in which the card reports: completions for the libraries, and events for the driver."""

import struct
import time

from pci import Card, log

from .codes import Completion, Event
from .fields import Struct, number
from .memory import Pages

LID = 1
ENTRY = 64
COUNTER_MASK = 0xFFFFFF
# A completion: the sender's LID and queue pair, a user index, an immediate, a length, a time or a
# syndrome, the queue pair, the request's index, and a byte with the kind and the owner.
CQE = struct.Struct(">22xHI4xII4xIQIHxB")


class EventQueue:
    def __init__(self, card: Card, command: bytes) -> None:
        request = Struct("create_eq_in", command)
        self.card, self.context = card, Struct("eqc", request.rest("eq_context_entry"))
        self.pages = Pages(card, request.rest("pas"), 12 + self.context.log_page_size)
        self.kinds = request.event_bitmask >> 192
        self.count, self.is_armed = 0, False

    def wants(self, kind: Event) -> bool:
        return bool(self.kinds >> kind & 1)

    def post(self, kind: Event, value: int) -> None:
        """`value` is an object's number, or the bits of the commands that are done."""
        lap, slot = divmod(self.count, 1 << self.context.log_eq_size)
        entry = bytearray(ENTRY)
        entry[1], entry[-1] = kind, lap & 1
        struct.pack_into(">I", entry, 32 if kind == Event.COMMAND else 56, value)
        self.pages.publish(ENTRY * slot, entry)
        self.count += 1
        if self.is_armed:
            self.arm(seen=None)

    def arm(self, seen: int | None) -> None:
        self.is_armed = seen == self.count & COUNTER_MASK
        if not self.is_armed:
            self.card.interrupt(self.context.intr)


class CompletionQueue:
    id: int

    def __init__(self, card: Card, command: bytes) -> None:
        self.card, self.count, self.last_solicited = card, 0, 0
        self.armed: tuple[bool, int] | None = None
        self.context = self._place(command)

    def resize(self, command: bytes) -> None:
        self.post(Completion.RESIZED)
        self._place(command)

    def post(
        self,
        kind: Completion,
        qpn: int = 0,
        index: int = 0,
        user: int = 0,
        length: int = 0,
        immediate: int = 0,
        source: int = 0,
        syndrome: int = 0,
        solicited: bool = False,
    ) -> None:
        consumed = number(self.card.dma(self.context.dbr_addr, 4), 0)
        if (self.count - consumed) & COUNTER_MASK >= self.entries and not self.context.oi:
            log(f"CQ {self.id:#x} overran: {self.count} written, and its doorbell record says {consumed} read")
            return
        lap, slot = divmod(self.count, self.entries)
        last = kind << 4 | solicited << 1 | lap & 1
        stamp = syndrome or time.monotonic_ns()
        entry = CQE.pack(LID, source, user, immediate, length, stamp, qpn, index & 0xFFFF, last)
        self.pages.publish((slot + 1) * self.stride - ENTRY, entry)
        self.count += 1
        if solicited or syndrome:
            self.last_solicited = self.count
        if self.armed:
            self.arm(*self.armed)

    def arm(self, solicited_only: bool, seen: int) -> None:
        self.armed = solicited_only, seen
        newest = self.last_solicited if solicited_only else self.count
        if 0 < (newest - seen) & COUNTER_MASK <= self.entries:
            self.armed = None
            self.card.objects["eq"][self.context.c_eqn_or_apu_element].post(Event.COMPLETION, self.id)

    def _place(self, command: bytes) -> Struct:
        """The commands that create and resize are laid out alike."""
        request = Struct("create_cq_in", command)
        context = Struct("cqc", request.rest("cq_context"))
        self.pages = Pages(self.card, request.rest("pas"), 12 + context.log_page_size, context.page_offset)
        self.entries = 1 << context.log_cq_size
        self.stride = 2 * ENTRY if context.cqe_sz else ENTRY
        return context
