"""PCI cards that live outside QEMU: their BARs, DMA into the VM's memory, and MSI-X.

Accesses arrive through QEMU 7.2's x-pci-proxy-dev. That device has no MSI-X, so the table is kept
here, and a message is sent as a store to its address through QEMU's qtest socket.
"""

import contextlib
import mmap
import os
import select
import socket
import struct
import subprocess
import sys

# The messages of QEMU's hw/remote/mpqemu-link.h.
MEMORY_MAP, REPLY, CONFIG_WRITE, CONFIG_READ, BAR_WRITE, BAR_READ, INTX, RESET = range(8)
MESSAGE_HEADER = struct.Struct("<i4xQ")
MOST_RANGES = 8

# Offsets in configuration space.
COMMAND, FIRST_BAR, SUBSYSTEM, MSIX = 0x04, 0x10, 0x2C, 0x40
MSIX_FLAGS = MSIX + 3
HAS_CAPABILITIES, WRITABLE_COMMAND_BITS = 0x10, 0x0546
MSIX_ID, MSIX_ENABLED, MSIX_MASKED = 0x11, 0x80, 0x40

MSIX_BAR = 5
MSIX_ENTRY = struct.Struct("<QII")  # An address, the data to store there, and whether it is masked.
PENDING_BITS = 0x8000  # In the MSI-X BAR, after the table.

FIRST_SLOT = 0x10


class DmaFault(Exception):
    """The card was pointed at something that is not the VM's memory. It ends the VM."""


class Card:
    """What all cards have. A model overrides read, write, reset and tick, and calls dma and interrupt."""

    def __init__(self, vendor: int, device: int, class_code: int, bars: dict[int, int], vectors: int) -> None:
        """`bars` maps a BAR's number to its size, a power of two. All are 32-bit memory BARs."""
        self.bars = {**bars, MSIX_BAR: 2 * PENDING_BITS}
        self.config = bytearray(256)
        struct.pack_into("<HHHHI", self.config, 0, vendor, device, 0, HAS_CAPABILITIES, class_code << 8)
        struct.pack_into("<HH4xB", self.config, SUBSYSTEM, vendor, device, MSIX)
        struct.pack_into("<BBHII", self.config, MSIX, MSIX_ID, 0, vectors - 1, MSIX_BAR, PENDING_BITS | MSIX_BAR)

        self.writable = bytearray(256)  # The bits of `config` that the VM may change.
        struct.pack_into("<H", self.writable, COMMAND, WRITABLE_COMMAND_BITS)
        self.writable[MSIX_FLAGS] = MSIX_ENABLED | MSIX_MASKED
        for bar, size in self.bars.items():
            struct.pack_into("<I", self.writable, FIRST_BAR + 4 * bar, -size & 0xFFFFFFF0)

        self.vectors = bytearray(MSIX_ENTRY.pack(0, 0, 1) * vectors)
        self.pending: set[int] = set()
        self.qtest: socket.socket | None = None
        self.ram: memoryview | None = None
        self.ranges: list[tuple[int, ...]] = []  # Each has a physical address, a size and an offset in `ram`.
        self.timeout: float | None = None  # When set, tick() runs after that many seconds without an access.

    def read(self, bar: int, offset: int, size: int) -> int:
        """A load from a BAR. The VM's processor stands still until it returns."""
        return 0

    def write(self, bar: int, offset: int, size: int, value: int) -> None:
        """A store to a BAR. The VM's processor stands still until it returns."""

    def reset(self) -> None:
        """Forget everything."""

    def tick(self) -> None:
        """Try again what had to wait."""

    def dma(self, address: int, length: int) -> memoryview:
        """A writable view of the VM's physical memory."""
        for start, size, offset in self.ranges:
            if start <= address and address + length <= start + size:
                at = offset + address - start
                return self.ram[at : at + length]
        raise DmaFault(f"{length} bytes at {address:#x}")

    def interrupt(self, vector: int) -> None:
        """Raise an MSI-X vector. A masked one is held until it is unmasked."""
        self.pending.add(vector)
        self._deliver_interrupts()

    def serve(self, link: socket.socket) -> None:
        """Answer one message from QEMU."""
        header, descriptors, _, _ = socket.recv_fds(link, MESSAGE_HEADER.size, MOST_RANGES)
        if not header:
            raise ConnectionResetError
        kind, size = MESSAGE_HEADER.unpack(header)
        body = link.recv(size, socket.MSG_WAITALL) if size else b""
        if kind == MEMORY_MAP and descriptors:
            self.ram = self.ram or memoryview(mmap.mmap(descriptors[0], 0))
            columns = struct.unpack(f"<{3 * MOST_RANGES}Q", body)
            self.ranges = [columns[row::MOST_RANGES] for row in range(len(descriptors))]
        for descriptor in descriptors:
            os.close(descriptor)
        if kind in (MEMORY_MAP, INTX):
            return

        answer = 0
        if kind == RESET:
            self.reset()
        elif kind in (CONFIG_READ, CONFIG_WRITE):
            answer = self._access_config(kind, *struct.unpack("<III", body))
        else:
            answer = self._access_bar(kind, *struct.unpack_from("<QQI", body))
        link.sendall(MESSAGE_HEADER.pack(REPLY, 8) + struct.pack("<Q", answer))

    def _deliver_interrupts(self) -> None:
        if self.config[MSIX_FLAGS] & (MSIX_ENABLED | MSIX_MASKED) != MSIX_ENABLED:
            return
        for vector in sorted(self.pending):
            address, data, masked = MSIX_ENTRY.unpack_from(self.vectors, MSIX_ENTRY.size * vector)
            if not masked & 1:
                self.pending.remove(vector)
                self.qtest.sendall(b"writel %#x %#x\n" % (address, data))

    def _access_config(self, kind: int, offset: int, value: int, size: int) -> int:
        if kind == CONFIG_READ:
            return int.from_bytes(self.config[offset : offset + size], "little")
        for at, byte in enumerate(value.to_bytes(4, "little")[:size], offset):
            self.config[at] ^= (self.config[at] ^ byte) & self.writable[at]
        self._deliver_interrupts()
        return 0

    def _access_bar(self, kind: int, address: int, value: int, size: int) -> int:
        value &= (1 << 8 * size) - 1
        for bar, length in self.bars.items():
            (base,) = struct.unpack_from("<I", self.config, FIRST_BAR + 4 * bar)
            offset = address - (base & ~15)
            if not 0 <= offset < length:
                continue
            if kind == BAR_READ and bar == MSIX_BAR:
                return int.from_bytes(self.vectors[offset : offset + size], "little")
            if kind == BAR_READ:
                return self.read(bar, offset, size)
            if bar != MSIX_BAR:
                self.write(bar, offset, size, value)
            elif offset + size <= len(self.vectors):
                self.vectors[offset : offset + size] = value.to_bytes(size, "little")
                self._deliver_interrupts()
            break
        return 0


def run(cards: list[Card], qemu: list[str]) -> int:
    """Run the command `qemu` with `cards` plugged in, serve them, and return its status."""
    qtest, far_qtest = socket.socketpair()
    far_ends = [far_qtest]
    memory = qemu[qemu.index("-m") + 1]
    command = [
        *qemu,
        *("-object", f"memory-backend-memfd,id=ram,share=on,size={memory}M"),
        *("-machine", "memory-backend=ram"),
        *("-chardev", f"socket,id=msi,fd={far_qtest.fileno()}"),
        *("-object", "qtest,id=qtest,chardev=msi,log=none"),
    ]
    links: dict[socket.socket, Card] = {}
    for slot, card in enumerate(cards, FIRST_SLOT):
        link, far_link = socket.socketpair()
        card.qtest = qtest
        links[link] = card
        far_ends.append(far_link)
        command += ["-device", f"x-pci-proxy-dev,id=card{slot},addr={slot:#x},fd={far_link.fileno()}"]

    process = subprocess.Popen(command, pass_fds=[end.fileno() for end in far_ends])
    for end in far_ends:
        end.close()
    try:
        with contextlib.suppress(ConnectionError):
            _serve_until_closed(links, qtest)
    except BaseException:
        process.kill()
        raise
    return process.wait()


def _serve_until_closed(links: dict[socket.socket, Card], qtest: socket.socket) -> None:
    while True:
        waiting = [card for card in links.values() if card.timeout]
        timeout = min((card.timeout for card in waiting), default=None)
        ready, _, _ = select.select([qtest, *links], [], [], timeout)
        for link in ready:
            if link is not qtest:
                links[link].serve(link)
            elif not qtest.recv(4096):
                return
        if not ready:
            for card in waiting:
                card.tick()


def log(text: str) -> None:
    """Say what a card saw. `run-in-linux-vm -v` shows it."""
    print("card:", text, file=sys.stderr, flush=True)
