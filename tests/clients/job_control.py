"""Starts guests under `ARGV...` as jobs, signals them as shells and schedulers do, and reports."""

import os
import signal
import subprocess
import sys

signal.alarm(60)
WRAPPER = sys.argv[1:]


def start():
    """A job that echoes a line, and the process id that its command says it has."""
    command = [*WRAPPER, "sh", "-c", "echo $$; read -r line; echo $line"]
    pipe = subprocess.PIPE
    job = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, process_group=0)
    return job, int(job.stdout.readline())


def wait_until_stopped(pid):
    while True:
        with open(f"/proc/{pid}/stat") as stat:
            if stat.read().rpartition(") ")[2].startswith("T"):
                return


for stop in signal.SIGSTOP, signal.SIGTSTP:
    for whom in "group", "command":
        job, command = start()
        target = -job.pid if whom == "group" else command
        os.kill(target, stop)
        status = os.waitpid(job.pid, os.WUNTRACED)[1]
        wait_until_stopped(command)
        os.kill(target, signal.SIGCONT)
        # Too quick for anything in between to follow.
        for _ in range(20):
            os.kill(command, stop)
            os.kill(command, signal.SIGCONT)
        said = job.communicate("resumed\n")[0].strip()
        print(whom, signal.Signals(os.WSTOPSIG(status)).name, said, job.returncode)

# As `timeout` does, the guest makes sure that it leads a process group.
GUEST = """
import os, signal
os.setpgid(0, 0)
signal.signal(signal.SIGINT, signal.SIG_DFL)
print("ready", flush=True)
signal.alarm(20)
signal.pause()
"""
job, keyboard = os.forkpty()
if job == 0:
    os.execvp("sh", ["sh", "-mc", 'trap : INT; "$@"; exit', "sh", *WRAPPER, sys.executable, "-c", GUEST])
seen = b""
while b"ready" not in seen:
    seen += os.read(keyboard, 4096)
os.write(keyboard, b"\x03")
print("Ctrl-C", os.waitstatus_to_exitcode(os.waitpid(job, 0)[1]))
