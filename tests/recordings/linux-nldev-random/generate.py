#!/usr/bin/env python3
"""Print random cases, without results, for ../linux-nldev/record.py to record. See README.md."""

import argparse
import json
import random
import struct
from typing import Any

Step = dict[str, Any]

NLDEV, REQUEST, ACK, DUMP = 5 << 10, 1, 4, 0x300
PEEK, TRUNC, DONTWAIT = 2, 0x20, 0x40
SOL_SOCKET, SOL_NETLINK = 1, 270
SOCK_NONBLOCK = 0o4000
# The attributes that each command reads.
READS = {
    1: [1], 5: [1, 3], 6: [], 9: [1, 97], 10: [1, 3, 21], 11: [1, 3, 63], 12: [1, 61], 13: [1, 62],
    14: [1, 60], 15: [1, 3, 69], 17: [1, 3, 74, 75, 79, 62], 22: [1, 64], 23: [1, 90], 24: [1, 3],
}  # fmt: skip
# Options that depend on the machine, or that take a pointer, a descriptor or a clock.
UNRECORDED_OPTIONS = {25, 26, 31, 37, 50, 51, 52, 57, 61, 62, 65, 71}
# The message type of the port mapper's greeting. Linux 6.12 never returned from sending one.
IWPM_HELLO = struct.pack("=H", 2 << 10 | 8)


def attribute(number: int, payload: bytes) -> bytes:
    return struct.pack("=HH", 4 + len(payload), number) + payload + bytes(-len(payload) % 4)


class Generator(random.Random):
    def __init__(self, seed: int, devices: int) -> None:
        super().__init__(seed)
        self.devices = devices

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def sensible_attribute(self, number: int) -> bytes:
        if number == 69:
            names = [b"uverbs", b"umad", b"issm", b"rdma_cm"] * 3
            name = self.choice([*names, b"", b"cm", b"mad", b"uverbs\0x", b"x" * 32])
            return attribute(number, name + b"\0")
        values = {
            1: range(self.devices + 1),
            3: [1, 1, 1, 1, 0, 2],
            21: [1, 0x1000001, 0x1000001, 0],
            75: [19, 19, 40, 35],
        }.get(number, [0, 0, 0, 1])
        return attribute(number, struct.pack("=I", self.choice(values)))

    def odd_attribute(self) -> bytes:
        number = self.randrange(110) | self.choice([0, 0, 0, 0, 0x8000, 0x4000, 0x2000])
        size = self.choice([0, 1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 18, 33, 34, 65, 66, 127, 128, 400])
        payload = self.choice([bytes(size), b"a" * size, b"a" * size + b"\0", self.randbytes(size)])
        return attribute(number, payload)

    def message(self, oddness: float) -> bytes:
        command = self.randrange(31) if self.chance(oddness / 2) else self.choice(list(READS))
        kind = NLDEV | command
        if self.chance(oddness / 5):
            kind = self.choice([0, 0, 1, 2, 2, 3, 4, 6, 63]) << 10 | self.randrange(18)
        flags = REQUEST | self.choice([0, 0, ACK, DUMP, DUMP | ACK, 0x100, 0x200])
        if self.chance(oddness / 4):
            flags = self.getrandbits(16)
        parts = [self.sensible_attribute(n) for n in READS.get(command, []) if self.chance(0.8)]
        while self.chance(oddness):
            usual = self.sensible_attribute(self.choice([1, 3, 21, 60, 69, 74, 75, 79]))
            parts.append(self.choice([usual, self.odd_attribute(), self.odd_attribute()]))
        self.shuffle(parts)
        body = b"".join(parts)
        if self.chance(oddness / 3):
            body = body[: self.randint(0, len(body))] + self.randbytes(self.randrange(6))
        header = struct.pack("=IHHII", 16 + len(body), kind, flags, self.randrange(99), 0)
        return header + body + bytes(-len(body) % 4)

    def datagram(self, oddness: float, most: int) -> bytes:
        data = bytearray().join(self.message(oddness) for _ in range(self.randint(1, most)))
        if self.chance(oddness / 3):
            data[self.randrange(len(data))] ^= 1 << self.randrange(8)
        if self.chance(oddness / 6):
            del data[self.randrange(len(data)) :]
        return self.datagram(oddness, most) if IWPM_HELLO in data else bytes(data)

    def address(self, port: int) -> Step:
        odd = {
            "family": [0, 2],
            "len": [0, 1, 2, 11, 13, 128, 129],
            "groups": [1, 8, 0xFFFFFFFF],
            "port": ["pid", port, port + 1],
        }
        return {key: self.choice(values) for key, values in odd.items() if self.chance(0.2)}

    def send(self, port: int) -> Step:
        step: Step = {"op": "send", "data": self.datagram(0.15, 5).hex()}
        if self.chance(0.2):
            step |= {"to": self.address(port), "call": self.choice(["sendto", "sendmsg"])}
        if self.chance(0.1):
            step["flags"] = self.choice([1, DONTWAIT, 0x80, 0x4000, 0x8000])
        if self.chance(0.05):
            step["pad_to"] = self.choice([4576, 4577, 212960, 212961, 425952, 425953])
        return step

    def receive(self) -> Step:
        # A buffer that ends within a header's port would record part of the process id.
        step: Step = {"op": "recv", "size": self.choice([0, 8, 16, 36, 3776, 4096, 8000, 32768])}
        step["flags"] = self.choice([0, 0, 0, PEEK, PEEK | TRUNC, TRUNC, 1, 0x2000, 0x40000000])
        if self.chance(0.3):
            step["control_size"] = self.randrange(60)
        if self.chance(0.2):
            step["call"] = self.choice(["recvfrom", "read", "readv"])
        return step

    def option(self, options: list[tuple[int, int]]) -> Step:
        level, option = self.choice(options)
        step: Step = {"level": level, "option": option}
        if self.chance(0.4):
            return step | {"op": "getsockopt", "size": self.choice([0, 2, 4, 4, 8, 12, 16, 36])}
        numbers = [0, 0, 1, 1, 1, 2, 4, 7, 32, 33, 1500, 2500, 9000, 999999, 1000000, 1 << 30, -1]
        value = struct.pack("=qq", self.choice(numbers), self.choice(numbers))
        return step | {"op": "setsockopt", "value": value[: self.choice([3, 4, 4, 8, 16])].hex()}

    def requests(self) -> list[Step]:
        steps: list[Step] = [{"op": "socket"}]
        for option in (10, 11):
            if self.chance(0.5):
                on = {"level": SOL_NETLINK, "option": option, "value": "01000000"}
                steps.append({"op": "setsockopt", **on})
        for oddness in (0.05, 0.3, 0.6):
            data = self.datagram(oddness, 3)
            steps += [{"op": "send", "data": data.hex()}, {"op": "drain"}]
        return steps

    def calls(self) -> list[Step]:
        port = 0x5EED0000 + self.randrange(1 << 15) * 2
        acting = [(SOL_SOCKET, n) for n in (4, 7, 8, 8, 8, 16, 34, 45, 55, 76)]
        acting += [(SOL_NETLINK, n) for n in (1, 2, 3, 5, 9, 10, 11)]
        steps: list[Step] = [{"op": "socket", "type": 3 | SOCK_NONBLOCK, "as": fd} for fd in "ab"]
        if self.chance(0.5):
            size = struct.pack("=i", self.choice([0, 1500, 2500, 5000, 20000])).hex()
            steps.append({"op": "setsockopt", "level": SOL_SOCKET, "option": 8, "value": size})
        for _ in range(20):
            step = self.choice(
                [self.send(port), self.send(port), self.send(port), self.receive(), self.receive()]
                + [self.receive(), self.option(acting), self.option(acting)]
                + [{"op": "poll", "events": 0x23C7}, {"op": "getsockname"}]
                + [{"op": self.choice(["bind", "connect"]), "address": self.address(port)}]
            )
            steps.append(step | {"fd": "b"} if self.chance(0.15) else step)
        meminfo = {"op": "getsockopt", "level": SOL_SOCKET, "option": 55, "size": 36}
        return [*steps, meminfo, {"op": "drain"}]

    def options(self) -> list[Step]:
        known = [(SOL_SOCKET, n) for n in range(82) if n not in UNRECORDED_OPTIONS]
        chosen = self.sample(known + [(SOL_NETLINK, n) for n in range(14)], 4)
        return [{"op": "socket"}, *(self.option(chosen) for _ in range(20))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("devices", type=int, help="how many device indices are in use")
    args = parser.parse_args()
    generator = Generator(args.seed, args.devices)
    for number in range(args.count):
        make = [generator.requests, generator.calls, generator.requests, generator.options]
        group = make[number % len(make)]
        case = {"name": f"{args.seed}-{number}", "group": group.__name__, "steps": group()}
        print(json.dumps(case, separators=(",", ":")))


if __name__ == "__main__":
    main()
