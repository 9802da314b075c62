"""Waits on a NETLINK_RDMA socket, copies it, forks with it and abandons it, and prints what each gave.

usage: socket_life.py alone|threaded
"""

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

with select.epoll() as watcher:
    watcher.register(link, select.EPOLLIN)
    # Each call has changed the readiness by the time that it returns, however the two are scheduled.
    seen = set()
    for _ in range(3000):
        before = len(watcher.poll(0))
        link.send(SYS_GET)
        during = len(watcher.poll(0))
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

port = link.getsockname()
link.close()
copy.send(SYS_GET)
print("dup", copy.getsockname() == port, copy.recvfrom(4096)[1], fcntl.fcntl(copy, fcntl.F_GETFD))

# A receiver that was already waiting learns of an overflow too.
with rdma() as small:
    small.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    if libc.fork() == 0:
        libc.usleep(100_000)
        os._exit(small.send(SYS_GET * 100) != 1600)
    results = [receive(small)]
    os.wait()
    small.setblocking(False)
    print("overflows", (results + [receive(small) for _ in range(100)]).count("ENOBUFS"))

# A process that ends without a close gives up its port.
for _ in range(2):
    if libc.fork() == 0:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        os._exit(libc.bind(rdma().detach(), struct.pack("=HHII", socket.AF_NETLINK, 0, 77, 0), 12) != 0)
    print("port", os.wait()[1])

# Together, these processes leave behind more sockets than may be open at once.
for _ in range(5):
    if libc.fork() == 0:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        os._exit(any(libc.socket(socket.AF_NETLINK, socket.SOCK_RAW, 20) < 0 for _ in range(1000)))
    print("abandoned", os.wait()[1])
