/* A sandbox in one file: it runs a program under ptrace on x86-64, with pinfork as its NETLINK_RDMA.
 *
 *   cc trace.c $(pkg-config --cflags --libs pinfork) -o trace && ./trace rdma system
 *
 * It follows one thread, knows neither dup nor poll, and delivers no signal while a call waits.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <pinfork.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MAX_DESCRIPTORS = 1024, FAILED = 125, NO_CALL = -1 };

static pid_t guest_pid;
static struct pinfork_guest *guest;
static struct pinfork_file *files[MAX_DESCRIPTORS];
/* The guest's registers at the start of its call, and whether the host is still to run that. */
static struct user_regs_struct registers;
static int is_pending;
static char message[PINFORK_MESSAGE_SIZE];

static int checked(int status) {
    if (status >= 0) return status;
    fprintf(stderr, "trace: %s\n", message);
    exit(FAILED);
}

/* Runs the guest to the start or the end of a system call. If it ends instead, so do we. */
static struct user_regs_struct next_stop(void) {
    long signal = 0;
    for (int status;;) {
        ptrace(PTRACE_SYSCALL, guest_pid, 0, signal);
        if (waitpid(guest_pid, &status, 0) < 0) exit(FAILED);
        if (WIFEXITED(status)) exit(WEXITSTATUS(status));
        if (WIFSIGNALED(status)) exit(128 + WTERMSIG(status));
        if (WSTOPSIG(status) == (SIGTRAP | 0x80)) break;
        signal = status >> 16 ? 0 : WSTOPSIG(status);
    }
    struct user_regs_struct now;
    ptrace(PTRACE_GETREGS, guest_pid, 0, &now);
    return now;
}

/* Has the host run another call in place of the guest's, and returns the result. */
static long substitute(long number, long first, long second) {
    struct user_regs_struct changed = registers;
    changed.orig_rax = number;
    changed.rdi = first;
    changed.rsi = second;
    changed.rdx = 0;
    ptrace(PTRACE_SETREGS, guest_pid, 0, &changed);
    is_pending = 0;
    return next_stop().rax;
}

static void finish(long result) {
    if (is_pending) substitute(NO_CALL, 0, 0);
    registers.rax = result;
    ptrace(PTRACE_SETREGS, guest_pid, 0, &registers);
}

static void close_file(void *context, int descriptor) {
    if ((unsigned)descriptor >= MAX_DESCRIPTORS) return;
    pinfork_file_close(files[descriptor]);
    files[descriptor] = NULL;
}

/* A Unix socket holds the descriptor's number on the host. */
static int install_file(void *context, struct pinfork_file *file, int close_on_exec) {
    int descriptor = substitute(SYS_socket, AF_UNIX, SOCK_DGRAM | (close_on_exec ? SOCK_CLOEXEC : 0));
    if (descriptor < 0) return descriptor;
    if (descriptor >= MAX_DESCRIPTORS) return -EMFILE;
    close_file(context, descriptor);
    files[descriptor] = file;
    return descriptor;
}

static struct pinfork_file *find_file(void *context, int descriptor) {
    return (unsigned)descriptor < MAX_DESCRIPTORS ? pinfork_file_dup(files[descriptor]) : NULL;
}

static void sleep_on(struct pinfork_file *file, int64_t timeout_ns) {
    struct pollfd readiness = {checked(pinfork_file_readiness(file, message)), POLLIN};
    struct timespec timeout = {timeout_ns / 1000000000, timeout_ns % 1000000000};
    ppoll(&readiness, 1, timeout_ns < 0 ? NULL : &timeout, NULL);
}

static void serve_next_call(void) {
    struct user_regs_struct r = registers = next_stop();
    is_pending = 1;
    struct pinfork_call call = {.size = sizeof call,
                                .arch = PINFORK_ARCH_X86_64,
                                .number = r.orig_rax,
                                .arguments = {r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9}};
    struct pinfork_task task = {
        .size = sizeof task, .pid = guest_pid, .install = install_file, .file = find_file, .close = close_file};
    int descriptor = r.rdi, outcome;
    while ((outcome = checked(pinfork_guest_syscall(guest, &call, &task, message))) == PINFORK_WAIT)
        sleep_on(files[descriptor], call.timeout_ns);
    if (outcome == PINFORK_DONE) {
        finish(call.result);
        return;
    }
    if (call.number == SYS_close) close_file(NULL, descriptor);
    next_stop();
}

int main(int argc, char **argv) {
    if (argc < 2) {
        fputs("usage: trace PROGRAM [ARG...]\n", stderr);
        return FAILED;
    }
    /* The host kernel forks this guest. */
    struct pinfork_devices devices = {.size = sizeof devices, .source = PINFORK_DEVICES_HOST};
    struct pinfork_sandbox *sandbox;
    checked(pinfork_sandbox_new_on_host(&devices, &sandbox, message));
    if (!checked(pinfork_sandbox_copy_on_fork(sandbox, message)))
        fprintf(stderr, "trace: the guest will hear COPY_ON_FORK=0, because %s\n", message);

    if ((guest_pid = fork()) == 0) {
        if (ptrace(PTRACE_TRACEME, 0, 0, 0) == 0) execvp(argv[1], argv + 1);
        perror(argv[1]);
        _exit(FAILED);
    }
    int status;
    if (guest_pid < 0 || waitpid(guest_pid, &status, 0) < 0 || !WIFSTOPPED(status)) return FAILED;
    ptrace(PTRACE_SETOPTIONS, guest_pid, 0, PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACEEXEC | PTRACE_O_EXITKILL);
    checked(pinfork_guest_spawn(sandbox, guest_pid, &guest, message));
    for (;;) serve_next_call();
}
