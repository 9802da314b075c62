/* Runs a command under a seccomp filter that imitates a host with something missing.
 *
 * usage: deny WHAT... -- COMMAND [ARG...]
 *   io_uring      every io_uring call fails with EPERM, as under Docker's default profile
 *   buffers2      IORING_REGISTER_BUFFERS2 fails with EINVAL, as before Linux 5.13
 *   netlink-rdma  NETLINK_RDMA sockets fail with EPROTONOSUPPORT, as without ib_core.
 *                 The errno wins over pinfork's notification, so this is only for a "before".
 *   listener      a seccomp listener fails with EINVAL, as under gVisor
 *   killable      SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV fails with EINVAL, as before Linux 5.19
 *   addfd         SECCOMP_IOCTL_NOTIF_ADDFD fails with EACCES, as when SELinux denies the guest our descriptors
 *   guest-memory  process_vm_readv and process_vm_writev fail with EPERM, as under Yama 3
 *   ptrace        ptrace fails with EPERM, as a security module can make it
 *   inspection    kcmp and pidfd_getfd fail with EPERM, as under Docker's default profile
 */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The call fails when (argument & mask) == value for both conditions. A mask of 0 always holds. */
static const struct rule {
    const char *name;
    unsigned number, error;
    struct { unsigned argument, mask, value; } when[2];
} rules[] = {
    {"io_uring", SYS_io_uring_setup, EPERM},
    {"io_uring", SYS_io_uring_enter, EPERM},
    {"io_uring", SYS_io_uring_register, EPERM},
    {"buffers2", SYS_io_uring_register, EINVAL, {{1, ~0u, 15}}},
    {"netlink-rdma", SYS_socket, EPROTONOSUPPORT, {{0, ~0u, 16}, {2, ~0u, 20}}},
    {"listener", SYS_seccomp, EINVAL, {{0, ~0u, SECCOMP_SET_MODE_FILTER}, {1, 8, 8}}},
    {"killable", SYS_seccomp, EINVAL, {{0, ~0u, SECCOMP_SET_MODE_FILTER}, {1, 32, 32}}},
    {"addfd", SYS_ioctl, EACCES, {{1, ~0u, SECCOMP_IOCTL_NOTIF_ADDFD}}},
    {"guest-memory", SYS_process_vm_readv, EPERM},
    {"guest-memory", SYS_process_vm_writev, EPERM},
    {"ptrace", SYS_ptrace, EPERM},
    {"inspection", SYS_kcmp, EPERM},
    {"inspection", SYS_pidfd_getfd, EPERM},
};

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define MASK(mask) BPF_STMT(BPF_ALU | BPF_AND | BPF_K, mask)
#define UNLESS(value, skip) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, skip)

static int install(const struct rule *rule) {
    struct sock_filter code[] = {
        LOAD(nr), UNLESS(rule->number, 7),
        LOAD(args[rule->when[0].argument]), MASK(rule->when[0].mask), UNLESS(rule->when[0].value, 4),
        LOAD(args[rule->when[1].argument]), MASK(rule->when[1].mask), UNLESS(rule->when[1].value, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | rule->error),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof code / sizeof *code, code};
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program);
}

int main(int argc, char **argv) {
    for (argv++; *argv && strcmp(*argv, "--"); argv++) {
        int known = 0;
        for (size_t i = 0; i < sizeof rules / sizeof *rules; i++) {
            if (strcmp(rules[i].name, *argv)) continue;
            if (install(&rules[i])) return perror("deny: seccomp"), 125;
            known = 1;
        }
        if (!known) return fprintf(stderr, "deny: unknown name %s\n", *argv), 125;
    }
    if (!*argv || !*++argv) return fputs("usage: deny WHAT... -- COMMAND [ARG...]\n", stderr), 125;
    execvp(*argv, argv);
    return perror(*argv), 127;
}
