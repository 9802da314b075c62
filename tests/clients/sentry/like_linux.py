"""What jobs ask of a kernel. It passes on Linux, and under --share-host. The working folder can be changed."""

import array
import ctypes
import errno
import fcntl
import mmap
import multiprocessing
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from collections.abc import Callable
from pathlib import Path

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = libc.shmat.restype = ctypes.c_void_p
PAGE = mmap.PAGESIZE
MAP_HUGETLB = 0x40000


def in_child(work: Callable[[], object]) -> int:
    """Returns the id of a child that exits with 0 if `work` returns."""
    if child := os.fork():
        return child
    try:
        work()
    except BaseException:
        os._exit(1)
    os._exit(0)


def exit_code(child: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


class Case(unittest.TestCase):
    def fails(self, number: int, call: Callable[..., object], *arguments: object) -> None:
        with self.assertRaises(OSError) as caught:
            call(*arguments)
        self.assertEqual(errno.errorcode[caught.exception.errno], errno.errorcode[number])


class Processes(Case):
    def test_a_thread_that_makes_no_call_runs_beside_the_others(self) -> None:
        lock = ctypes.c_int()
        libc.pthread_spin_init(ctypes.byref(lock), 0)
        libc.pthread_spin_lock(ctypes.byref(lock))
        spinner = threading.Thread(target=libc.pthread_spin_lock, args=(ctypes.byref(lock),))
        spinner.start()
        spinner.join(0.02)
        self.assertIn(str(spinner.native_id), os.listdir("/proc/self/task"))
        libc.pthread_spin_unlock(ctypes.byref(lock))
        spinner.join()

    def test_a_script_gets_its_interpreters_argument_and_only_inherited_files(self) -> None:
        script = Path("script")
        script.write_text('#!/bin/sh -u\necho "$0 $1 $-"; ls /proc/$$/fd/40 /proc/$$/fd/41 2>/dev/null\n')
        self.fails(errno.EACCES, os.execv, script, ["script"])
        script.chmod(0o700)
        os.dup2(0, 40, inheritable=True)
        os.dup2(0, 41, inheritable=False)
        output = subprocess.run(["./script", "word"], stdout=subprocess.PIPE, close_fds=False).stdout
        self.assertRegex(output, rb"^./script word u\n/proc/\d+/fd/40\n$")

    def test_exec_from_a_thread_ends_the_others_and_keeps_the_process_id(self) -> None:
        def replace() -> None:
            command = ["sh", "-c", f"exit $(($$ == {os.getpid()} ? 7 : 8))"]
            threading.Thread(target=os.execv, args=("/bin/sh", command)).start()
            time.sleep(1000)

        self.assertEqual(exit_code(in_child(replace)), 7)

    def test_a_group_is_stopped_continued_and_killed(self) -> None:
        child = in_child(lambda: time.sleep(1000))
        os.setpgid(child, child)
        os.killpg(child, signal.SIGSTOP)
        self.assertTrue(os.WIFSTOPPED(os.waitpid(-child, os.WUNTRACED)[1]))
        os.killpg(child, signal.SIGCONT)
        self.assertEqual(os.waitid(os.P_PGID, child, os.WCONTINUED).si_code, os.CLD_CONTINUED)
        os.killpg(child, signal.SIGTERM)
        self.assertEqual(os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT).si_status, signal.SIGTERM)
        self.assertEqual(exit_code(child), -signal.SIGTERM)

    def test_a_thread_that_makes_many_calls_keeps_and_passes_on_its_affinity(self) -> None:
        def keep(cpus: set[int]) -> None:
            os.sched_setaffinity(0, cpus)
            expected = sum(1 << cpu for cpu in cpus)
            for _ in range(20):
                for _ in range(100):
                    os.getppid()
                mask = Path("/proc/self/status").read_text().split("Cpus_allowed:")[1].split()[0]
                self.assertEqual(int(mask.replace(",", ""), 16), expected)
                self.assertEqual(os.sched_getaffinity(0), cpus)
            self.assertEqual(int(subprocess.check_output(["nproc"], env={})), len(cpus))

        every = os.sched_getaffinity(0)
        for cpus in [every, {min(every)}, {max(every)}]:
            self.assertEqual(exit_code(in_child(lambda cpus=cpus: keep(cpus))), 0)

    def test_a_signal_frame_does_not_overrun_the_alternate_stack(self) -> None:
        memory = mmap.mmap(-1, 8 * PAGE)
        below, size = 7 * PAGE, 2048
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + below

        def take_signal() -> None:
            libc.sigaltstack((ctypes.c_ulong * 3)(start, 0, size), None)
            signal.signal(signal.SIGUSR1, lambda *_: None)
            signal.raise_signal(signal.SIGUSR1)

        self.assertIn(exit_code(in_child(take_signal)), [0, -signal.SIGSEGV])
        self.assertFalse(any(memory[:below]))

    def test_a_lower_limit_on_descriptors_holds(self) -> None:
        def run_out() -> None:
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
            self.fails(errno.EMFILE, os.pipe)

        self.assertEqual(exit_code(in_child(run_out)), 0)

    def test_proc_self_describes_the_caller(self) -> None:
        self.assertEqual(os.readlink("/proc/self/exe"), os.path.realpath(sys.executable))
        self.assertIn(f"PPid:\t{os.getppid()}\n", Path("/proc/self/status").read_text())
        fields = Path("/proc/self/stat").read_text().split()
        self.assertEqual(len(fields), 52)
        self.assertAlmostEqual(int(fields[21]) / 100, time.clock_gettime(time.CLOCK_BOOTTIME), delta=900)
        self.assertRegex(Path("/proc/self/maps").read_text(), r"r-xp .* /\S*libc.so.6\n")


class Signals(Case):
    def test_a_timer_interrupts_a_read_and_a_loop_that_makes_no_call(self) -> None:
        def ring(*_: object) -> None:
            raise TimeoutError

        def spin() -> None:
            while True:
                pass

        signal.signal(signal.SIGALRM, ring)
        reader, _writer = os.pipe()
        for wait in spin, lambda: os.read(reader, 1):
            with self.assertRaises(TimeoutError):
                signal.setitimer(signal.ITIMER_REAL, 0.02)
                wait()

    def test_a_blocked_signal_stays_pending_until_it_is_waited_for(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
        self.assertIsNone(signal.sigtimedwait({signal.SIGUSR1}, 0.01))
        os.kill(os.getpid(), signal.SIGUSR1)
        self.assertEqual(signal.sigpending(), {signal.SIGUSR1})
        self.assertEqual(signal.sigwaitinfo({signal.SIGUSR1}).si_pid, os.getpid())

    def test_a_fault_reaches_a_handler_on_its_own_stack(self) -> None:
        crash = [sys.executable, "-IS", "-X", "faulthandler", "-c", "import ctypes; ctypes.string_at(8)"]
        ran = subprocess.run(crash, stderr=subprocess.PIPE)
        self.assertEqual(ran.returncode, -signal.SIGSEGV)
        self.assertIn(b"Segmentation fault", ran.stderr)


class Descriptors(Case):
    def test_epoll_and_select_follow_an_eventfd(self) -> None:
        event, epoll = os.eventfd(0), select.epoll()
        epoll.register(event, select.EPOLLIN | select.EPOLLET)
        self.fails(errno.EEXIST, epoll.register, event)
        self.assertEqual(epoll.poll(0.01), [])
        threading.Timer(0.01, os.eventfd_write, (event, 2)).start()
        self.assertEqual(epoll.poll(), [(event, select.EPOLLIN)])
        self.assertEqual(epoll.poll(0), [])
        self.assertEqual(select.select([event], [event], [event]), ([event], [event], []))
        os.eventfd_write(event, 1)
        os.close(event)
        self.assertEqual(epoll.poll(0), [])

    def test_files_travel_through_a_named_unix_socket(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            server = socket.create_server(f"{folder}/socket", family=socket.AF_UNIX)
            client = socket.socket(socket.AF_UNIX)
            client.connect(server.getsockname())
            peer, _ = server.accept()
        memory, (reader, writer) = os.memfd_create("passed"), os.pipe()
        os.write(memory, b"abc")
        socket.send_fds(client, [b"1"], [memory])
        socket.send_fds(client, [b"2"], [writer])
        os.close(writer)
        _, (received,), _, _ = socket.recv_fds(peer, 1, 4)
        self.assertEqual((os.lseek(received, 0, os.SEEK_CUR), os.pread(received, 3, 0)), (3, b"abc"))
        # The pipe's last writer is still on its way, and goes with the socket.
        self.assertEqual(select.select([reader], [], [], 0)[0], [])
        peer.close()
        self.assertEqual(os.read(reader, 1), b"")

    def test_udp_and_a_receive_timeout(self) -> None:
        with socket.socket(type=socket.SOCK_DGRAM) as udp:
            udp.bind(("127.0.0.1", 0))
            udp.sendto(b"datagram", udp.getsockname())
            self.assertEqual(udp.recvfrom(4), (b"data", udp.getsockname()))
            udp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, array.array("q", [0, 10_000]).tobytes())
            self.fails(errno.EAGAIN, udp.recv, 1)

    def test_interfaces_and_routes_can_be_asked_about(self) -> None:
        self.assertIn((socket.if_nametoindex("lo"), "lo"), socket.if_nameindex())
        addresses = ctypes.c_void_p()
        self.assertEqual(libc.getifaddrs(ctypes.byref(addresses)), 0)
        self.assertTrue(addresses.value)
        self.assertTrue(Path("/proc/net/route").read_text().startswith("Iface"))

    def test_a_read_whose_buffer_ends_at_a_bad_address_loses_nothing(self) -> None:
        pages = libc.mmap(None, 2 * PAGE, mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        libc.mprotect(ctypes.c_void_p(pages + PAGE), PAGE, 0)
        last_two = ctypes.c_void_p(pages + PAGE - 2)
        for reader, writer in os.pipe(), [end.detach() for end in socket.socketpair()]:
            os.write(writer, b"abcd")
            self.assertEqual((libc.read(reader, last_two, 4), ctypes.get_errno()), (-1, errno.EFAULT))
            self.assertEqual(os.read(reader, 4), b"abcd")
        with tempfile.TemporaryFile(buffering=0) as file:
            os.pwrite(file.fileno(), b"abcd", 0)
            self.assertEqual((libc.read(file.fileno(), last_two, 4), file.read()), (2, b"cd"))


class Files(Case):
    """Each test runs in the working folder, in /tmp and in /dev/shm."""

    def in_each_folder(self, test: Callable[[Path], None]) -> None:
        for parent in ".", "/tmp", "/dev/shm":
            with self.subTest(parent), tempfile.TemporaryDirectory(dir=parent) as folder:
                test(Path(folder))

    def test_files_are_made_linked_renamed_and_removed(self) -> None:
        def test(folder: Path) -> None:
            (folder / "a/b").mkdir(parents=True)
            (folder / "a/b/file").write_text("one")
            with (folder / "a/b/file").open("a") as file:
                file.write(" two")
                os.fsync(file.fileno())
            (folder / "a").rename(folder / "c")
            (folder / "link").symlink_to("c/b")
            (folder / "second").hardlink_to(folder / "link/../b/file")
            os.utime(folder / "second", (1, 2))
            status = (folder / "c/b/file").stat()
            self.assertEqual((status.st_nlink, status.st_mtime, status.st_size), (2, 2, 7))
            self.assertEqual(sorted(os.listdir(folder)), ["c", "link", "second"])
            self.fails(errno.ENOTEMPTY, os.rmdir, folder / "c")
            self.fails(errno.EEXIST, os.open, folder / "link", os.O_CREAT | os.O_EXCL)
            self.fails(errno.ENOTDIR, os.stat, folder / "second/x")

        self.in_each_folder(test)

    def test_a_shared_mapping_is_live(self) -> None:
        def test(folder: Path) -> None:
            (folder / "file").write_bytes(b"old")
            file = os.open(folder / "file", os.O_RDWR)
            self.fails(errno.EINVAL, mmap.mmap, file, 0, mmap.MAP_SHARED | MAP_HUGETLB)
            view = mmap.mmap(file, 0)
            self.assertEqual(exit_code(in_child(lambda: os.pwrite(file, b"new", 0))), 0)
            self.assertEqual(view[:], b"new")
            view[:] = b"end"
            view.flush()
            self.assertEqual((folder / "file").read_bytes(), b"end")

            only_to_read = os.open(folder / "file", os.O_RDONLY)
            view.close()
            page = ctypes.c_void_p(libc.mmap(None, PAGE, mmap.PROT_READ, mmap.MAP_SHARED, only_to_read, 0))
            self.assertEqual((libc.mprotect(page, PAGE, mmap.PROT_WRITE), ctypes.get_errno()), (-1, errno.EACCES))

        self.in_each_folder(test)

    def test_a_lock_keeps_another_process_out(self) -> None:
        def test(folder: Path) -> None:
            now = fcntl.LOCK_EX | fcntl.LOCK_NB
            with (folder / "lock").open("w") as file, (folder / "lock").open("w") as again:
                fcntl.flock(file, now)
                self.fails(errno.EAGAIN, fcntl.flock, again, now)
                fcntl.lockf(file, now)
                self.assertEqual(exit_code(in_child(lambda: self.fails(errno.EAGAIN, fcntl.lockf, file, now))), 0)
            with (folder / "lock").open() as reader, (folder / "lock").open("w") as writer:
                fcntl.lockf(reader, fcntl.LOCK_SH)
                fcntl.lockf(writer, now)
                self.fails(errno.EBADF, fcntl.lockf, writer, fcntl.LOCK_SH)

        self.in_each_folder(test)


class SharedMemory(Case):
    def test_a_queue_of_multiprocessing_wakes_its_reader(self) -> None:
        context = multiprocessing.get_context("fork")
        queue, turn = context.SimpleQueue(), context.Semaphore(0)
        child = context.Process(target=lambda: (turn.acquire(), queue.put("woken")))
        child.start()
        time.sleep(0.02)
        turn.release()
        self.assertEqual(queue.get(), "woken")
        child.join()

    def test_a_removed_segment_lasts_while_it_is_attached(self) -> None:
        ipc_private, ipc_rmid = 0, 0
        segment = libc.shmget(ipc_private, PAGE, 0o600)
        first = libc.shmat(segment, None, 0)
        libc.shmctl(segment, ipc_rmid, None)
        second = libc.shmat(segment, None, 0)
        ctypes.memmove(first, b"both", 4)
        self.assertEqual(ctypes.string_at(second), b"both")
        self.assertEqual([libc.shmdt(ctypes.c_void_p(address)) for address in (first, second, first)], [0, 0, -1])
        self.assertEqual(libc.shmctl(segment, ipc_rmid, None), -1)


unittest.main(warnings="ignore")
