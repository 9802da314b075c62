"""How the card reaches memory: only through the physical pages that the driver listed."""

import struct
from collections.abc import Iterator

from pci import Card, DmaFault

from .codes import Failure, Status, Syndrome
from .fields import Bytes, Struct, number

# How a key's table is read: not at all, as pages, or as pieces of other keys.
PHYSICAL, PAGES, INDIRECT = 0, 1, 2
SEGMENT = struct.Struct(">IIQ")  # A length, a key and an address.
INLINE = 1 << 31  # In a segment's length: the data follows in place of the key and the address.
LAST_SEGMENT = 0x100  # In place of a key.
EVERYTHING = 1 << 62

# The bit of a UMR request's mask that names each field of the key.
UMR_MASK = dict(
    len=0, length64=0, log_page_size=1, start_addr=6, pd=7, mkey_7_0=13, lr=17, lw=18, rr=19, rw=20, a=21, free=29
)
UMR_HAS_OFFSET, UMR_IS_INLINE = 0x10, 0x80


class Pages:
    """Memory that is described by a list of physical pages."""

    def __init__(self, card: Card, table: Bytes, log_size: int, sixty_fourths: int = 0) -> None:
        """It starts so many sixty-fourths into its first page."""
        self.card, self.table, self.size = card, table, 1 << log_size
        self.skip = sixty_fourths * self.size // 64

    def views(self, at: int, length: int) -> Iterator[memoryview]:
        at += self.skip
        while length:
            page, within = divmod(at, self.size)
            address = number(self.table, 8 * page, 8) & ~0xFFF
            if not address:
                raise DmaFault(f"page {page} is not in the list")
            step = min(length, self.size - within)
            yield self.card.dma(address + within, step)
            at, length = at + step, length - step

    def read(self, at: int, length: int) -> bytes:
        return b"".join(self.views(at, length))

    def publish(self, at: int, entry: Bytes) -> None:
        """Store a queue's entry. Its last byte hands it over, so that goes last."""
        (view,) = self.views(at, len(entry))
        view[:-1] = entry[:-1]
        view[-1] = entry[-1]


def scatter(views: list[memoryview], data: Bytes) -> None:
    if len(data) > sum(map(len, views)):
        raise Failure(Syndrome.BAD_LENGTH)
    rest = memoryview(data)
    for view in views:
        view[: len(rest)], rest = rest[: len(view)], rest[len(view) :]


class Key:
    """A region or a window."""

    def __init__(self, card: Card, command: bytes) -> None:
        request = Struct("create_mkey_in", command)
        self.card, self.context = card, Struct("mkc", request.rest("memory_key_mkey_entry"))
        self.table = request.rest("klm_pas_mtt").ljust(16 * self.context.translations_octword_size, b"\0")
        if self.context.access_mode_1_0 > INDIRECT or request.mkey_umem_valid:
            raise Failure(Status.BAD_PARAMETER)

    def views(self, address: int, length: int) -> list[memoryview]:
        context = self.context
        if not context.length64 and not context.start_addr <= address <= context.start_addr + context.len - length:
            raise Failure(Syndrome.BAD_KEY)
        if context.access_mode_1_0 == PHYSICAL:
            return [self.card.dma(address, length)]
        if context.access_mode_1_0 == INDIRECT:
            _, key, start = SEGMENT.unpack_from(self.table)
            return translate(self.card, key, start + address - context.start_addr, length, context.pd, "lr")
        pages = Pages(self.card, self.table, context.log_page_size)
        return list(pages.views(address - (context.start_addr & -pages.size), length))

    def change(self, request: bytes, pd: int) -> None:
        """Carry out a UMR request, which has a control segment, its own, a key's context and a table."""
        flags, size, low, mask, high = struct.unpack_from(">B3xHHQI", request, 16)
        context, table = request[64:128], request[128:]
        if not flags & UMR_IS_INLINE:
            table = b"".join(segments(self.card, table, pd, "lr"))
        at = 16 * (high << 16 | low) if flags & UMR_HAS_OFFSET else 0
        self.table[at : at + 16 * size] = table[: 16 * size].ljust(16 * size, b"\0")
        self.context.take(Struct("mkc", context), [name for name, bit in UMR_MASK.items() if mask >> bit & 1])


def translate(card: Card, key: int, address: int, length: int, pd: int, right: str) -> list[memoryview]:
    """The memory behind a buffer, if the key belongs to `pd` and its context has the field `right` set."""
    if not length:
        return []
    found = card.objects["key"].get(key >> 8)
    if not found or found.context.free or not getattr(found.context, right):
        raise Failure(Syndrome.BAD_KEY)
    if (found.context.mkey_7_0, found.context.pd) != (key & 0xFF, pd):
        raise Failure(Syndrome.BAD_KEY)
    return found.views(address, length)


def segments(card: Card, data: bytes, pd: int, right: str, wanted: int = EVERYTHING) -> list[memoryview]:
    """The memory that a list of segments names, up to the number of bytes wanted."""
    views = []
    while data and wanted:
        length, key, address = SEGMENT.unpack_from(data)
        if length & INLINE:
            length &= 0x3FF
            views.append(memoryview(data[4 : 4 + length]))
            data = data[(4 + length + 15) & ~15 :]
        elif key == LAST_SEGMENT:
            break
        else:
            length = min(length or 1 << 31, wanted)
            views += translate(card, key, address, length, pd, right)
            data, wanted = data[SEGMENT.size :], wanted - length
    return views
