"""Starts a guest under `ARGV...` as a job on a new terminal, types at it, and prints what it did."""

import fcntl
import os
import signal
import sys
import termios

signal.alarm(60)
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(60)
keyboard, terminal = os.openpty()
os.setsid()
fcntl.ioctl(terminal, termios.TIOCSCTTY)

GUEST = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGUSR1])
print("ready", os.isatty(0), flush=True)
print("read", input(), flush=True)
signal.sigwait([signal.SIGINT])
print("interrupted", flush=True)
# A second SIGINT, had it been relayed as well, would come before this one.
sys.exit(signal.sigwait([signal.SIGINT, signal.SIGUSR1]))
"""
job = os.fork()
if job == 0:
    os.setpgid(0, 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    os.tcsetpgrp(terminal, os.getpid())
    for stream in range(3):
        os.dup2(terminal, stream)
    os.execvp(sys.argv[1], [*sys.argv[1:], sys.executable, "-c", GUEST])


def expect(text):
    seen = b""
    while text not in seen:
        seen += os.read(keyboard, 4096)
    print(text.decode())


expect(b"ready True")
os.write(keyboard, b"\x1a")
print("stopped by", signal.Signals(os.WSTOPSIG(os.waitpid(job, os.WUNTRACED)[1])).name)
os.killpg(job, signal.SIGCONT)
os.write(keyboard, b"typed\n")
expect(b"read typed")
os.write(keyboard, b"\x03")
expect(b"interrupted")
os.kill(job, signal.SIGUSR1)
print("ended by", signal.Signals(os.WEXITSTATUS(os.waitpid(job, 0)[1])).name, flush=True)
os._exit(0)
