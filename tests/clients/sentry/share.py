"""What a guest gets under --share-host. The working folder has `file`, `link` to it, `fifo` and `socket`."""

import errno
import mmap
import os
import socket
import time
import unittest
from collections.abc import Callable


class Share(unittest.TestCase):
    def fails(self, number: int, call: Callable[..., object], *arguments: object) -> None:
        with self.assertRaises(OSError) as caught:
            call(*arguments)
        self.assertEqual(errno.errorcode[caught.exception.errno], errno.errorcode[number])

    def test_files_can_be_read(self) -> None:
        with open("link", "rb") as file:
            self.assertEqual(file.read(), b"0123456789")
            self.assertEqual(os.pread(file.fileno(), 2, 4), b"45")
            self.assertEqual(file.seek(-3, os.SEEK_END), 7)
            view = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            view[:1] = b"x"
            self.assertEqual(view[:], b"x123456789")
        self.assertEqual(os.readlink("link"), "file")
        self.assertEqual((os.stat("link").st_size, os.lstat("link").st_size), (10, 4))
        kinds = {entry.name: (entry.is_file(), entry.is_symlink()) for entry in os.scandir(os.getcwd())}
        others = dict.fromkeys(["fifo", "socket"], (False, False))
        self.assertEqual(kinds, {"file": (True, False), "link": (True, True), **others})
        self.fails(errno.EINVAL, os.readlink, "file")

    def test_nothing_can_be_changed(self) -> None:
        for name, flags in ("file", os.O_WRONLY), ("file", os.O_TRUNC), ("new", os.O_CREAT):
            self.fails(errno.EROFS, os.open, name, flags)
        self.fails(errno.EROFS, os.unlink, "file")
        self.fails(errno.EROFS, os.mkdir, "new")
        self.fails(errno.EROFS, os.chmod, "file", 0)
        self.assertFalse(os.access("file", os.W_OK))
        file = os.open("file", os.O_RDONLY)
        self.fails(errno.EBADF, os.write, file, b"x")
        self.fails(errno.EINVAL, os.ftruncate, file, 0)
        self.fails(errno.EACCES, mmap.mmap, file, 0)
        self.assertEqual(os.write(os.open(os.devnull, os.O_WRONLY), b"x"), 1)

    def test_special_files_and_processes_are_out_of_reach(self) -> None:
        self.fails(errno.EACCES, os.open, "fifo", os.O_RDONLY)
        self.fails(errno.ENOENT, os.open, "/dev/kmsg", os.O_RDONLY)
        self.fails(errno.ENOENT, os.open, "/proc/1/status", os.O_RDONLY)
        self.assertEqual([name for name in os.listdir("/proc") if name.isdigit()], [str(os.getpid())])
        for name in "kcore", "kmsg", "kpageflags":
            with self.assertRaises((PermissionError, FileNotFoundError)):
                os.open(f"/proc/{name}", os.O_RDONLY)
        with open("/proc/cpuinfo") as cpus:
            self.assertIn("processor", cpus.read())

    def test_a_descriptor_of_a_path_opens_only_what_the_path_does(self) -> None:
        def link_to(name: str) -> str:
            return f"/proc/self/fd/{os.open(name, os.O_PATH)}"

        self.assertEqual(os.read(os.open(link_to("file"), os.O_RDONLY), 2), b"01")
        self.fails(errno.EACCES, os.open, link_to("fifo"), os.O_RDONLY)
        with self.assertRaises((PermissionError, FileNotFoundError)):
            os.open(link_to("/proc/kpageflags"), os.O_RDONLY)

    def test_environment_and_clocks(self) -> None:
        self.assertLess(abs(time.time() - float(os.environ["STARTED"])), 600)
        start = time.monotonic()
        time.sleep(0.05)
        self.assertGreaterEqual(time.monotonic() - start, 0.05)

    def test_tcp_between_two_processes_that_both_block(self) -> None:
        sent = os.urandom(12 << 20)
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = server.getsockname()
            if os.fork() == 0:
                peer, _ = server.accept()
                peer.sendall(peer.recv(len(sent), socket.MSG_WAITALL)[::-1])
                os._exit(0)
            with socket.create_connection(address) as client:
                self.assertEqual(client.getpeername(), address)
                client.sendall(sent)
                self.assertTrue(client.makefile("rb").read() == sent[::-1])
            self.assertEqual(os.wait()[1], 0)

    def test_other_sockets_are_refused(self) -> None:
        with socket.socket() as unheard:
            unheard.bind(("127.0.0.1", 0))
            self.fails(errno.ECONNREFUSED, socket.create_connection, unheard.getsockname())
            self.fails(errno.ECONNREFUSED, socket.create_connection, unheard.getsockname(), 60)
        self.fails(errno.EAFNOSUPPORT, socket.socket, socket.AF_PACKET, socket.SOCK_RAW)
        self.fails(errno.EPROTONOSUPPORT, socket.socket, socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP)
        # The test is listening there, outside the sandbox.
        self.fails(errno.ECONNREFUSED, socket.socket(socket.AF_UNIX).connect, "socket")


unittest.main()
