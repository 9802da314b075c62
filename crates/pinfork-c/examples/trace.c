/* A sandbox in one file: it runs a program under ptrace on x86-64, with pinfork as its NETLINK_RDMA.
 *
 *   cc trace.c $(pkg-config --cflags --libs pinfork) -o trace && ./trace rdma system
 *
 * It follows one thread, and knows neither dup nor poll.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <pinfork.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MAX_DESCRIPTORS = 1024, FAILED = 125, NO_CALL = -1 };

static pid_t guest_pid;
static struct pinfork_provider *provider;
static struct pinfork_socket *sockets[MAX_DESCRIPTORS];
static char message[PINFORK_MESSAGE_SIZE];

static int checked(int status) {
    if (status >= 0) return status;
    fprintf(stderr, "trace: %s\n", message);
    exit(FAILED);
}

static void release(void) {
    for (int fd = 0; fd < MAX_DESCRIPTORS; fd++) pinfork_socket_close(sockets[fd]);
    pinfork_provider_free(provider);
}

static int read_guest(void *pid, uint64_t address, void *bytes, size_t len) {
    struct iovec ours = {bytes, len}, theirs = {(void *)address, len};
    return process_vm_readv(*(pid_t *)pid, &ours, 1, &theirs, 1, 0) != (ssize_t)len;
}

static int write_guest(void *pid, uint64_t address, const void *bytes, size_t len) {
    struct iovec ours = {(void *)bytes, len}, theirs = {(void *)address, len};
    return process_vm_writev(*(pid_t *)pid, &ours, 1, &theirs, 1, 0) != (ssize_t)len;
}

/* Runs the guest to the start or the end of a system call. If it ends instead, so do we. */
static struct user_regs_struct next_stop(void) {
    struct user_regs_struct registers;
    long signal = 0;
    for (int status;;) {
        ptrace(PTRACE_SYSCALL, guest_pid, 0, signal);
        if (waitpid(guest_pid, &status, 0) < 0) exit(FAILED);
        if (WIFEXITED(status)) exit(WEXITSTATUS(status));
        if (WIFSIGNALED(status)) exit(128 + WTERMSIG(status));
        if (WSTOPSIG(status) == (SIGTRAP | 0x80)) break;
        signal = status >> 16 ? 0 : WSTOPSIG(status);
    }
    ptrace(PTRACE_GETREGS, guest_pid, 0, &registers);
    return registers;
}

/* Has the host run another call in place of the guest's, and returns the result. */
static long substitute(struct user_regs_struct registers, long number, long first, long second) {
    registers.orig_rax = number, registers.rdi = first, registers.rsi = second, registers.rdx = 0;
    ptrace(PTRACE_SETREGS, guest_pid, 0, &registers);
    return next_stop().rax;
}

static void finish(struct user_regs_struct registers, long result) {
    registers.rax = result;
    ptrace(PTRACE_SETREGS, guest_pid, 0, &registers);
}

static void open_socket(struct user_regs_struct registers, struct pinfork_call *call) {
    struct pinfork_socket *socket;
    checked(pinfork_socket_open(provider, call, &socket, message));
    /* A Unix socket holds the descriptor's number. */
    long type = SOCK_DGRAM | (call->close_on_exec ? SOCK_CLOEXEC : 0);
    long fd = substitute(registers, socket ? SYS_socket : NO_CALL, AF_UNIX, type);
    if (!socket) return finish(registers, call->result);
    if (fd >= 0 && fd < MAX_DESCRIPTORS) {
        pinfork_socket_close(sockets[fd]);
        sockets[fd] = socket;
    } else {
        pinfork_socket_close(socket);
    }
    finish(registers, fd < MAX_DESCRIPTORS ? fd : -EMFILE);
}

static void use_socket(struct user_regs_struct registers, struct pinfork_call *call) {
    struct pinfork_guest guest = {
        .size = sizeof guest, .pid = guest_pid, .read = read_guest, .write = write_guest, .context = &guest_pid};
    long stand_in = NO_CALL;
    while (checked(pinfork_socket_call(sockets[call->descriptor], call, &guest, message)) == PINFORK_WAIT) {
        /* No other thread can send, so only time or a signal ends the wait. */
        if (call->timeout_ns < 0) {
            stand_in = SYS_pause;
            break;
        }
        nanosleep(&(struct timespec){call->timeout_ns / 1000000000, call->timeout_ns % 1000000000}, NULL);
        call->waited_ns = call->timeout_ns;
    }
    substitute(registers, stand_in, 0, 0);
    finish(registers, call->result);
}

static void serve(struct user_regs_struct r) {
    struct pinfork_call call = {.size = sizeof call,
                                .arch = PINFORK_ARCH_X86_64,
                                .number = r.orig_rax,
                                .arguments = {r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9}};
    int kind = checked(pinfork_decode(&call, message));
    unsigned fd = r.rdi;
    int is_ours = fd < MAX_DESCRIPTORS && sockets[fd];
    if (kind == PINFORK_OPENS) return open_socket(r, &call);
    if (kind == PINFORK_USES && is_ours) return use_socket(r, &call);
    if (call.number == SYS_close && is_ours) {
        pinfork_socket_close(sockets[fd]);
        sockets[fd] = NULL;
    }
    next_stop();
}

int main(int argc, char **argv) {
    if (argc < 2) return fputs("usage: trace PROGRAM [ARG...]\n", stderr), FAILED;
    struct pinfork_devices devices = {.size = sizeof devices, .source = PINFORK_DEVICES_HOST};
    checked(pinfork_provider_new(&devices, &provider, message));
    atexit(release);
    /* The host kernel forks this guest. */
    if (!checked(pinfork_provider_confirm_host(provider, message)))
        fprintf(stderr, "trace: the guest will hear COPY_ON_FORK=0: %s\n", message);

    if ((guest_pid = fork()) == 0) {
        if (ptrace(PTRACE_TRACEME, 0, 0, 0) == 0) execvp(argv[1], argv + 1);
        perror(argv[1]);
        _exit(FAILED);
    }
    int status;
    if (guest_pid < 0 || waitpid(guest_pid, &status, 0) < 0 || !WIFSTOPPED(status)) return FAILED;
    ptrace(PTRACE_SETOPTIONS, guest_pid, 0, PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACEEXEC | PTRACE_O_EXITKILL);
    for (;;) serve(next_stop());
}
