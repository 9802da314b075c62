#!/usr/bin/env python3
"""Changes the VM's RDMA devices step by step, and prints the monitor events of each step as JSON lines.

With --listen it changes nothing: it prints `ready`, and then each event as it comes.
"""

import json
import socket
import subprocess
import sys

NETLINK_RDMA = 20
RDMA_NL_GROUP_NOTIFY = 4

STEPS = [
    "true",
    "ip link add spare type dummy && rdma link add late type rxe netdev spare",
    "rdma link add hidden type rxe netdev lo",
    "ip link set dummy1 down",
    "ip link set dummy1 name cable",
    "ip link set dummy0 down && ip link set dummy0 name other",
    "rdma dev set rxe1 name a/b",
    "rdma dev set a/b name rxe1",
    "rdma link delete hidden",
    "rdma link delete late",
    "printf 'link add late type rxe netdev spare\\nlink add hidden type rxe netdev lo\\n' | rdma -b -"
    " && printf 'link delete late\\nlink delete hidden\\n' | rdma -b -",
    "ip link delete cable && while [ -e /sys/class/infiniband/rxe1 ]; do sleep 0.1; done && sleep 0.5",
]


def listener() -> socket.socket:
    events = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_RDMA)
    events.bind((0, 1 << (RDMA_NL_GROUP_NOTIFY - 1)))
    return events


def receive(events: socket.socket) -> dict[str, object]:
    datagram, (port, groups) = events.recvfrom(8192)
    return {"port": port, "groups": groups, "datagram": datagram.hex()}


def record() -> None:
    events = listener()
    events.setblocking(False)
    for step in STEPS:
        subprocess.run(step, shell=True, check=True)
        heard = []
        try:
            while True:
                heard.append(receive(events))
        except BlockingIOError:
            pass
        links = json.loads(subprocess.check_output(["rdma", "-j", "-d", "link"]))
        print(json.dumps({"step": step, "events": heard, "links": links}), flush=True)


def listen() -> None:
    events = listener()
    print("ready", flush=True)
    while True:
        print(json.dumps(receive(events)), flush=True)


if __name__ == "__main__":
    listen() if sys.argv[1:] == ["--listen"] else record()
