"""The big-endian bit fields of Linux's mlx5_ifc.h, by name. fields.txt says where each lies."""

from collections.abc import Iterable
from pathlib import Path

Bytes = bytes | bytearray | memoryview


def _read_table() -> dict[str, dict[str, tuple[int, int]]]:
    """For each structure, the first bit and the width of each field. A nested one goes by its last name."""
    table = {}
    for line in Path(__file__).with_name("fields.txt").read_text().replace("\n ", " ").splitlines():
        structure, *fields = line.split()
        if structure != "#":
            parts = (field.split(":") for field in fields)
            table[structure] = {path.split(".")[-1]: (int(first), int(bits)) for path, first, bits in parts}
    return table


FIELDS = _read_table()


def number(data: Bytes, at: int, size: int = 4) -> int:
    return int.from_bytes(data[at : at + size], "big")


class Struct:
    """A buffer whose fields are attributes."""

    def __init__(self, name: str, data: Bytes) -> None:
        vars(self).update(fields=FIELDS[name], data=data)

    def __getattr__(self, name: str) -> int:
        span, shift, mask = self._locate(name)
        return int.from_bytes(self.data[span], "big") >> shift & mask

    def __setattr__(self, name: str, value: int) -> None:
        span, shift, mask = self._locate(name)
        word = int.from_bytes(self.data[span], "big") & ~(mask << shift) | value << shift
        self.data[span] = word.to_bytes(span.stop - span.start, "big")

    def set(self, **values: int) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def take(self, other: "Struct", names: Iterable[str]) -> None:
        self.set(**{name: getattr(other, name) for name in names})

    def offset(self, name: str) -> int:
        return self.fields[name][0] // 8

    def rest(self, name: str) -> bytearray:
        """A copy of the bytes from that field on."""
        return bytearray(self.data[self.offset(name) :])

    def _locate(self, name: str) -> tuple[slice, int, int]:
        first, bits = self.fields[name]
        return slice(first // 8, (first + bits + 7) // 8), -(first + bits) % 8, (1 << bits) - 1
