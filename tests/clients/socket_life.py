"""Waits on a NETLINK_RDMA socket, copies it, forks with it and abandons it, and prints what each gave.

usage: socket_life.py alone|threaded
"""

import asyncio
import ctypes
import errno
import fcntl
import os
import resource
import select
import signal
import socket
import struct
import sys
import threading

SYS_GET = struct.pack("=IHHII", 16, 5 << 10 | 6, 1, 1, 0)
libc = ctypes.CDLL(None, use_errno=True)


def rdma() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 20)


def receive(link: socket.socket) -> str:
    """One bare call, which Python would repeat after EINTR."""
    size = libc.recv(link.fileno(), ctypes.create_string_buffer(4096), 4096, 0)
    return "a reply" if size > 16 else errno.errorcode[ctypes.get_errno()]


if sys.argv[1] == "threaded":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
link = rdma()

signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
print("signal", receive(link))

# With SA_RESTART the wait goes on, until a child sends on the socket that it inherited.
signal.siginterrupt(signal.SIGALRM, False)
if libc.fork() == 0:
    libc.usleep(300_000)
    link.send(SYS_GET)
    link.close()
    os._exit(0)
print("restart", receive(link))
signal.setitimer(signal.ITIMER_REAL, 0)
os.wait()

link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("qq", 0, 50_000))
print("timeout", receive(link))
link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("qq", 0, 0))

with select.epoll() as watcher:
    watcher.register(link, select.EPOLLIN)
    seen = set()
    for _ in range(300):
        before = len(watcher.poll(0))
        link.send(SYS_GET)
        during = len(watcher.poll(60))
        receive(link)
        seen.add((before, during, len(watcher.poll(0))))
    for counts in sorted(seen):
        print("epoll", *counts)

copy = link.dup()
with select.epoll() as watcher:
    watcher.register(link, select.EPOLLOUT)
    watcher.register(copy, select.EPOLLOUT)
    both = len(watcher.poll(0))
    watcher.unregister(copy)
    print("watched twice", both, len(watcher.poll(0)))

link.close()
copy.send(SYS_GET)
print("dup", receive(copy), fcntl.fcntl(copy, fcntl.F_GETFD))


async def ask_the_event_loop(link: socket.socket) -> bool:
    return len(await asyncio.get_running_loop().sock_recv(link, 4096)) > 16


with rdma() as link:
    link.settimeout(0.05)
    try:
        link.recv(4096)
    except TimeoutError as error:
        print("python", error, end=", ")
    link.setblocking(False)
    link.send(SYS_GET)
    print("select", len(select.select([link], [], [], 60)[0]), end=", ")
    print("asyncio", asyncio.run(ask_the_event_loop(link)), end=", ")
    print(socket.socket(fileno=link.detach()).family.name)

# As on Linux, one datagram can ask for more replies than a queue holds. The last is then the error.
with rdma() as link:
    link.send(SYS_GET * 1000)
    replies = 0
    while (reply := link.recv(4096))[4] != 2:
        replies += 1
    print("overflow", errno.errorcode[-struct.unpack_from("=i", reply, 16)[0]], "after", replies > 200)

# A process that ends without a close gives up its port.
for _ in range(2):
    if libc.fork() == 0:
        os._exit(libc.bind(rdma().detach(), struct.pack("=HHII", socket.AF_NETLINK, 0, 77, 0), 12) != 0)
    print("port", os.wait()[1])

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
# Together, these processes leave behind more sockets than may be open at once.
for _ in range(5):
    if libc.fork() == 0:
        os._exit(any(libc.socket(socket.AF_NETLINK, socket.SOCK_RAW, 20) < 0 for _ in range(900)))
    print("abandoned", os.wait()[1])
