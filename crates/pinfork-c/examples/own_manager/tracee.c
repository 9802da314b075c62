#define _GNU_SOURCE
#include "tracee.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#include "must.h"

enum { SYSCALL_LEN = 2, NO_CALL = -1, SYSCALL_STOP = SIGTRAP | 0x80 };
/* What the C library's `fork` passes to `clone`. We ignore the two flags for thread ids. */
#define FORK_FLAGS (SIGCHLD | CLONE_CHILD_SETTID | CLONE_CHILD_CLEARTID)

static struct user_regs_struct get_registers(struct tracee *tracee) {
    struct user_regs_struct registers;
    MUST(ptrace(PTRACE_GETREGS, tracee->pid, 0, &registers) == 0);
    return registers;
}

static void set_registers(struct tracee *tracee, struct user_regs_struct registers) {
    MUST(ptrace(PTRACE_SETREGS, tracee->pid, 0, &registers) == 0);
}

static int wait_for(struct tracee *tracee) {
    int status;
    MUST(waitpid(tracee->pid, &status, 0) == tracee->pid);
    return status;
}

struct tracee tracee_start(const char *path, int input, int output) {
    struct tracee tracee = {0};
    MUST((tracee.pid = fork()) >= 0);
    if (tracee.pid == 0) {
        /* SIGCHLD would interrupt its calls. */
        sigset_t blocked;
        sigemptyset(&blocked);
        sigaddset(&blocked, SIGCHLD);
        sigprocmask(SIG_BLOCK, &blocked, NULL);
        dup2(input, STDIN_FILENO);
        dup2(output, STDOUT_FILENO);
        if (ptrace(PTRACE_TRACEME, 0, 0, 0) == 0) execl(path, path, NULL);
        warn("%s", path);
        _exit(1);
    }
    if (!WIFSTOPPED(wait_for(&tracee))) errx(1, "the guest did not start");
    MUST(ptrace(PTRACE_SETOPTIONS, tracee.pid, 0, PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACEFORK | PTRACE_O_EXITKILL) == 0);
    return tracee;
}

void tracee_resume(struct tracee *tracee) { MUST(ptrace(PTRACE_SYSCALL, tracee->pid, 0, 0) == 0); }

void tracee_kill(struct tracee *tracee) {
    kill(tracee->pid, SIGKILL);
    waitpid(tracee->pid, NULL, 0);
}

struct stop tracee_stopped(struct tracee *tracee, int status) {
    if (WIFEXITED(status)) return (struct stop){STOP_EXIT, .exit_status = WEXITSTATUS(status)};
    if (WIFSIGNALED(status)) return (struct stop){STOP_EXIT, .exit_status = 128 + WTERMSIG(status)};
    if (WSTOPSIG(status) == SIGSEGV) {
        siginfo_t signal;
        MUST(ptrace(PTRACE_GETSIGINFO, tracee->pid, 0, &signal) == 0);
        return (struct stop){STOP_FAULT, .fault_address = (uint64_t)signal.si_addr};
    }
    if (WSTOPSIG(status) != SYSCALL_STOP) return (struct stop){STOP_SIGNAL};

    tracee->is_in_call = !tracee->is_in_call;
    if (!tracee->is_in_call) return (struct stop){STOP_RETURN};
    struct user_regs_struct r = get_registers(tracee);
    tracee->syscall_address = r.rip - SYSCALL_LEN;
    if (r.orig_rax == SYS_fork || (r.orig_rax == SYS_clone && !(r.rdi & ~FORK_FLAGS))) return (struct stop){STOP_FORK};
    return (struct stop){STOP_CALL, r.orig_rax, {r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9}};
}

/* Runs it to the next start or end of a call. */
static void advance(struct tracee *tracee) {
    do tracee_resume(tracee);
    while (WSTOPSIG(wait_for(tracee)) != SYSCALL_STOP);
}

/* If it has begun a call, puts it back before that, so that it makes the call again. */
static void take_back_call(struct tracee *tracee) {
    if (!tracee->is_in_call) return;
    struct user_regs_struct registers = get_registers(tracee);
    uint64_t number = registers.orig_rax;
    registers.orig_rax = NO_CALL;
    set_registers(tracee, registers);
    advance(tracee);
    tracee->is_in_call = 0;
    registers.rax = number;
    registers.rip -= SYSCALL_LEN;
    set_registers(tracee, registers);
}

void tracee_answer(struct tracee *tracee, long result) {
    take_back_call(tracee);
    struct user_regs_struct registers = get_registers(tracee);
    registers.rip += SYSCALL_LEN;
    registers.rax = result;
    set_registers(tracee, registers);
}

long tracee_call(struct tracee *tracee, long number, const uint64_t arguments[6]) {
    take_back_call(tracee);
    struct user_regs_struct saved = get_registers(tracee), r = saved;
    r.rip = tracee->syscall_address;
    r.rax = number;
    r.rdi = arguments[0];
    r.rsi = arguments[1];
    r.rdx = arguments[2];
    r.r10 = arguments[3];
    r.r8 = arguments[4];
    r.r9 = arguments[5];
    set_registers(tracee, r);
    /* Once to the start of the call, and once to its end. */
    advance(tracee);
    advance(tracee);
    long result = get_registers(tracee).rax;
    set_registers(tracee, saved);
    return result;
}

struct tracee tracee_fork(struct tracee *parent) {
    long pid = tracee_call(parent, SYS_fork, (uint64_t[6]){0});
    if (pid < 0) errx(1, "the host could not fork");
    struct tracee child = {.pid = pid, .syscall_address = parent->syscall_address};
    wait_for(&child);
    set_registers(&child, get_registers(parent));
    tracee_answer(&child, 0);
    tracee_answer(parent, pid);
    return child;
}

long tracee_map_file(struct tracee *tracee, int file, uint64_t len, int protection, uint64_t offset) {
    /* It borrows our descriptor. Without Yama this call fails, and is not needed. */
    prctl(PR_SET_PTRACER, (long)tracee->pid);
    long lender = tracee_call(tracee, SYS_pidfd_open, (uint64_t[6]){getpid()});
    long borrowed = tracee_call(tracee, SYS_pidfd_getfd, (uint64_t[6]){lender, file});
    long mapped = tracee_call(tracee, SYS_mmap, (uint64_t[6]){0, len, protection, MAP_SHARED, borrowed, offset});
    tracee_call(tracee, SYS_close, (uint64_t[6]){borrowed});
    tracee_call(tracee, SYS_close, (uint64_t[6]){lender});
    return mapped;
}

int tracee_read(pid_t pid, uint64_t address, void *bytes, size_t len) {
    struct iovec ours = {bytes, len}, theirs = {(void *)address, len};
    return process_vm_readv(pid, &ours, 1, &theirs, 1, 0) == (ssize_t)len ? 0 : -EFAULT;
}

int tracee_write(pid_t pid, uint64_t address, const void *bytes, size_t len) {
    struct iovec ours = {(void *)bytes, len}, theirs = {(void *)address, len};
    return process_vm_writev(pid, &ours, 1, &theirs, 1, 0) == (ssize_t)len ? 0 : -EFAULT;
}
