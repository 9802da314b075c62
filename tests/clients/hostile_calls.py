"""Makes socket calls that a careless or greedy guest would, and prints what each gave."""

import ctypes
import errno
import mmap
import os
import resource
import select
import socket
import struct

SYS_GET = struct.pack("=IHHII", 16, 5 << 10 | 6, 1, 1, 0)
libc = ctypes.CDLL(None, use_errno=True)


def rdma() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 20)


def show(name: str, *args: int) -> None:
    result = getattr(libc, name)(*map(ctypes.c_long, args))
    print(name, errno.errorcode[ctypes.get_errno()] if result < 0 else result)


page = mmap.mmap(-1, 4096)
good, bad = ctypes.addressof(ctypes.c_char.from_buffer(page)), 8
link = rdma()
fd = link.fileno()
show("bind", fd, bad, 12)
show("bind", fd, good, -1)
show("connect", fd, good, 129)
show("getsockname", fd, good, bad)
show("setsockopt", fd, 270, 10, bad, 4)
show("getsockopt", fd, 270, 10, good, bad)
show("sendto", fd, bad, 16, 0, 0, 0)
show("sendto", fd, good, 1 << 40, 0, 0, 0)
show("sendmsg", fd, bad, 0)
struct.pack_into("=QQQQ", page, 0, 0, 0, good, 1025)
show("recvmsg", fd, good, 0)
show("sendmsg", fd, good, 0)
show("readv", fd, good, 1025)
show("recvmsg", fd, bad, 0)

# The reply to an untrapped send is there for a receive that does not wait.
link = rdma()
at_once = (link.send(SYS_GET) < len(link.recvmsg(4096, 0, socket.MSG_DONTWAIT)[0]) for _ in range(2000))
print("at once", sum(at_once))

# A guest that does not read is held back in the end, and loses no reply.
link.setblocking(False)
sent = 0
while select.select([], [link], [], 1)[1]:
    sent += link.send(SYS_GET) // len(SYS_GET)
link.settimeout(60)
print("flood held back, and all answered:", sent == sum(len(link.recv(4096)) > 16 for _ in range(sent)))

# It may stay well ahead of its replies.
link = rdma()
link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("qq", 30, 0))
for _ in range(200):
    os.write(link.fileno(), SYS_GET)
replies = 0
for _ in range(5000):
    os.write(link.fileno(), SYS_GET)
    replies += os.read(link.fileno(), 4096).endswith(b"\x01\0\0\0")
print("pipelined", replies + sum(len(os.read(link.fileno(), 4096)) > 16 for _ in range(200)))

# A child shares the queue and the port.
link = rdma()
link.bind((0, 0))
if os.fork() == 0:
    link.send(SYS_GET)
    os._exit(0)
os.wait()
watcher = select.poll()
watcher.register(link, select.POLLIN)
watcher.poll()
print("inherited", struct.unpack_from("=I", link.recv(4096), 12)[0] == link.getsockname()[0])
link.close()

# A send is not trapped, so one that is too long is refused by a reply.
link = rdma()
link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("qq", 30, 0))
try:
    link.sendmsg([SYS_GET.ljust(212_961, b"\0")])
    refusal = -struct.unpack_from("=i", link.recv(4096), 16)[0]
except OSError as error:
    refusal = error.errno
print("oversized", errno.errorcode[refusal])
link.close()

# What was asked after an empty datagram, or before a shutdown, is still answered.
with rdma() as link:
    link.send(b"")
    link.send(SYS_GET)
    link.recv(4096)
    link.send(SYS_GET)
    link.shutdown(socket.SHUT_WR)
    print("shut down", len(link.recv(4096)) > 16)

resource.setrlimit(resource.RLIMIT_NOFILE, (5000, 5000))
held = []
try:
    while len(held) < 4500:
        held.append(rdma())
except OSError as error:
    print("sockets", len(held), errno.errorcode[error.errno])
held.pop().close()
link = rdma()
link.send(SYS_GET)
print("afterwards", len(link.recv(4096)) > 16)
