/* Checks one group of the sentry's system calls, named by the first argument. */
#define _GNU_SOURCE
#include <assert.h>
#include <cpuid.h>
#include <errno.h>
#include <linux/futex.h>
#include <linux/netlink.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#include <xmmintrin.h>

#include "dma.h"

#define FAILS(call, error) assert((long)(call) == -1 && errno == (error))
#define DIES(statement, signal) do { \
    int status; \
    if (fork() == 0) { statement; _exit(0); } \
    assert(wait(&status) > 0 && WTERMSIG(status) == (signal)); \
} while (0)

enum { PAGE = 4096, RW = PROT_READ | PROT_WRITE, NLDEV_GET = 5 << 10 | 1 };

static char *map(size_t len, int flags) { return mmap(NULL, len, RW, flags | MAP_ANONYMOUS, -1, 0); }

/* These pass on Linux too. */
static void memory(void) {
    char *grown = NULL;
    for (size_t len = 1024; len <= 32 << 20; len *= 2) {
        grown = realloc(grown, len);
        assert(len == 1024 || grown[len / 2 - 1] == 1);
        memset(grown + len / 2, 1, len / 2);
    }
    volatile char *own = map(4 * PAGE, MAP_PRIVATE), *shared = map(PAGE, MAP_SHARED);
    char *page = (char *)own;
    own[0] = (char)0xc3; /* ret */
    own[PAGE] = own[2 * PAGE] = 1;
    DIES(((void (*)(void))page)(), SIGSEGV);
    assert(!mprotect(page, PAGE, PROT_READ | PROT_EXEC));
    ((void (*)(void))page)();
    DIES(own[0] = 0, SIGSEGV);
    assert(!madvise(page + PAGE, PAGE, MADV_DONTFORK) && !madvise(page + 2 * PAGE, PAGE, MADV_WIPEONFORK));
    DIES((void)own[PAGE], SIGSEGV);
    DIES(assert(own[2 * PAGE] == 0); *shared = 5, 0);
    assert(*shared == 5);
    DIES(madvise((char *)shared, PAGE, MADV_REMOVE), 0);
    assert(*shared == 0);
    shared = mremap((char *)shared, PAGE, 2 * PAGE, MREMAP_MAYMOVE);
    DIES((void)shared[PAGE], SIGBUS);
    DIES(abort(), SIGABRT);
    _MM_SET_ROUNDING_MODE(_MM_ROUND_UP);
    DIES(assert(_MM_GET_ROUNDING_MODE() == _MM_ROUND_UP), 0);
}

/* Each child waits in a way of its own, or spins, while the parent goes on. Passes on Linux too. */
static void waits(void) {
    static char bytes[300000], seen[sizeof bytes];
    volatile int *word = (int *)map(PAGE, MAP_SHARED);
    int ends[2], status;
    pid_t children[6];
    assert(!pipe(ends));
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = i % 251;
    struct iovec parts[] = {{bytes, 70001}, {bytes + 70001, sizeof bytes - 70001}};
    for (int i = 0; i < 6; i++) {
        if ((children[i] = fork())) continue;
        if (i == 0) _exit(read(0, seen, 1) + 100);
        if (i == 1) _exit(sleep(1000) + 100);
        if (i == 2) for (;;) {}
        if (i == 3) for (;;) assert(write(1, bytes, sizeof bytes) == sizeof bytes);
        if (i == 4) _exit(writev(ends[1], parts, 2) != sizeof bytes);
        while (!*word) syscall(SYS_futex, word, FUTEX_WAIT, 0, NULL);
        _exit(0);
    }
    struct pollfd readable = {ends[0], POLLIN, 0};
    assert(!close(ends[1]) && !usleep(50000) && poll(&readable, 1, -1) == 1 && readable.revents == POLLIN);
    for (ssize_t done = 0, len; done < (ssize_t)sizeof seen; done += len)
        assert((len = read(ends[0], seen + done, sizeof seen - done)) > 0);
    assert(!memcmp(bytes, seen, sizeof bytes) && poll(&readable, 1, 20) == 0);
    assert(!fcntl(ends[0], F_SETFL, O_NONBLOCK));
    FAILS(read(ends[0], seen, 1), EAGAIN);
    *word = 1;
    syscall(SYS_futex, word, FUTEX_WAKE, 1);
    for (int i = 0; i < 6; i++) {
        if (i < 4) assert(!kill(children[i], SIGTERM));
        assert(waitpid(children[i], &status, 0) == children[i] && status == (i < 4 ? SIGTERM : 0));
    }
    assert(read(ends[0], seen, 1) == 0);

    assert(!pipe(ends) && !close(ends[0]));
    DIES((void)!write(ends[1], bytes, 1), SIGPIPE);
    signal(SIGPIPE, SIG_IGN);
    FAILS(write(ends[1], bytes, 1), EPIPE);
}

static void refusals(const char *path) {
    FAILS(mkdir(path, 0700), ENOENT);
    FAILS(open(path, O_CREAT | O_WRONLY, 0600), ENOENT);
    FAILS(execl("/bin/true", "true", NULL), ENOENT);
    FAILS(socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE), EPROTONOSUPPORT);
    FAILS(socket(AF_INET, SOCK_STREAM, 0), EAFNOSUPPORT);
    FAILS(open("/etc/passwd", O_RDONLY), ENOENT);
    FAILS(stat("/usr", &(struct stat){0}), ENOENT);
    FAILS(open("/proc/cpuinfo", O_RDONLY), ENOENT);
    FAILS(open("/proc/self/root/etc/passwd", O_RDONLY), ENOENT);
    FAILS(open("/proc/self/exe", O_WRONLY), EROFS);
    FAILS(open("/dev/infiniband/uverbs0", O_RDWR), ENOENT);
    FAILS(syscall(SYS_io_uring_setup, 1, NULL), ENOSYS);
    assert(!environ[0]);
    FAILS(syscall(SYS_write, 1, -1L, 10), EFAULT);
    FAILS(syscall(SYS_munmap, 0, -1L), EINVAL);
    FAILS(mmap((void *)0x7e0000000000, PAGE, RW, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0), ENOMEM);
    FAILS(dma_pin(dma_open(), NULL, PAGE), EFAULT);
    FAILS(dma_unpin(dma_open(), 1), EINVAL);
    while (dma_open() >= 0) {}
    assert(errno == EMFILE);
    pid_t child;
    FAILS(setrlimit(RLIMIT_NPROC, &(struct rlimit){8192, 8192}), EPERM);
    assert(!setrlimit(RLIMIT_NPROC, &(struct rlimit){50, 50}));
    while ((child = fork()) > 0) {}
    if (child == 0) _exit(0);
    assert(errno == EAGAIN);
}

/* Each call gets hard arguments, in children that may well kill themselves with them. */
static void wild(void) {
    static const long calls[] = {
        SYS_brk, SYS_mmap, SYS_munmap, SYS_mprotect, SYS_mremap, SYS_madvise, SYS_wait4, SYS_arch_prctl,
        SYS_read, SYS_write, SYS_writev, SYS_open, SYS_ioctl, SYS_socket, SYS_bind, SYS_connect,
        SYS_getsockname, SYS_setsockopt, SYS_getsockopt, SYS_sendto, SYS_sendmsg, SYS_recvfrom, SYS_recvmsg,
        SYS_readv, SYS_msync, SYS_memfd_create, SYS_ftruncate, SYS_rt_sigaction, SYS_newfstatat, SYS_pipe2,
        SYS_dup3, SYS_fcntl, SYS_faccessat, SYS_readlinkat, SYS_getcwd, SYS_getdents64, SYS_lseek, SYS_pread64,
        SYS_clock_gettime, SYS_prlimit64, SYS_sched_getaffinity, SYS_uname, SYS_execve, SYS_rt_sigreturn,
        SYS_sigaltstack, SYS_rt_sigprocmask, SYS_epoll_ctl, SYS_socketpair, SYS_shmget, SYS_shmat, SYS_mincore,
        SYS_mbind, SYS_get_mempolicy, SYS_mlock, SYS_fallocate, SYS_pwritev, SYS_setitimer, SYS_timer_create,
        SYS_process_vm_readv, SYS_renameat2, SYS_utimensat, SYS_prctl, SYS_sched_setaffinity, SYS_close_range,
    };
    enum { WORDS = PAGE / sizeof(long), ROUNDS = 4 };
    long *words = (long *)map(PAGE, MAP_PRIVATE), at = (long)words;
    long netlink = socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK, NETLINK_RDMA), dma = dma_open();
    long folder = open("/", O_RDONLY), file = open("/etc/passwd", O_RDONLY);
    long values[] = {
        0, 1, 2, 12, 0x22, 0x32, PAGE, SOL_NETLINK, 0xd001, 0xd003, netlink, netlink, dma, at, at, at + 64,
        at + PAGE - 1, 0x7fffffff, 1L << 31, 1L << 44, 1L << 47, (long)(1UL << 63), -PAGE, -8, -1,
        folder, file,
    };
#define ANY values[random() % (sizeof values / sizeof *values)]
    struct nlmsghdr request = {sizeof request, NLDEV_GET, NLM_F_REQUEST | NLM_F_DUMP, 1, 0};
    for (unsigned seed = 0; seed < ROUNDS * sizeof calls / sizeof *calls; seed++) {
        if (fork() == 0) {
            long call = calls[seed / ROUNDS];
            srandom(seed + 1);
            close(0), close(1), close(2);
            for (int i = 0; i < WORDS; i++) words[i] = ANY;
            for (int i = 0; i < 100; i++) {
                if (call == SYS_recvfrom || call == SYS_recvmsg) send(netlink, &request, sizeof request, 0);
                syscall(call, i % 2 ? ANY : call == SYS_ioctl ? dma : netlink, ANY, ANY, ANY, ANY, ANY);
            }
            _exit(0);
        }
        assert(wait(NULL) > 0);
    }
}

/* A child takes a thread pointer that ptrace refuses to restore. Its parent must outlive that. */
static void unrestorable(void) {
    unsigned a, b, c, d;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_FSGSBASE)) return;
    if (fork() == 0) {
        __asm__ volatile("wrfsbase %0; syscall; ud2" : : "r"(-1L), "a"(SYS_getpid) : "rcx", "r11");
    }
    int status;
    assert(wait(&status) > 0 && WIFSIGNALED(status));
}

/* A child asks for the devices, and the parent hears the answer on the socket that they share. */
static void devices(void) {
    static char reply[32768];
    int fd = socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA);
    struct nlmsghdr request = {sizeof request, NLDEV_GET, NLM_F_REQUEST | NLM_F_DUMP, 1, 0};
    FAILS(recv(fd, reply, sizeof reply, MSG_DONTWAIT), EAGAIN);
    FAILS(sendmsg(fd, &(struct msghdr){.msg_iov = (void *)reply, .msg_iovlen = 1025}, 0), EMSGSIZE);
    assert(!setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 20000}, sizeof(struct timeval)));
    FAILS(recv(fd, reply, sizeof reply, 0), EAGAIN);
    assert(!setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0}, sizeof(struct timeval)));
    if (fork() == 0) _exit(send(fd, &request, sizeof request, 0) < 0);
    ssize_t len = recv(fd, reply, sizeof reply, 0);
    puts(memmem(reply, len, "mlx5_7", 7) ? "mlx5_7" : "none");
}

/* These pass on Linux too, given a device that can be written. */
static void everyday(const char *device) {
    /* A process that keeps forking lets the others run. */
    volatile char *flag = map(PAGE, MAP_SHARED);
    if (fork() == 0) _exit(*flag = 1);
    for (int round = 0, child; !*flag; round++) {
        assert(round < 10000);
        if ((child = fork()) == 0) pause();
        assert(!kill(child, SIGKILL) && waitpid(child, NULL, 0) == child);
    }
    struct rusage usage = {.ru_nswap = 1};
    assert(wait4(-1, NULL, 0, &usage) > 0 && usage.ru_nswap == 0);

    signal(SIGCHLD, SIG_IGN);
    if (fork() == 0) _exit(0);
    FAILS(wait(NULL), ECHILD);

    char bytes[4] = "";
    int ends[2], file = memfd_create("file", 0);
    assert(!pipe(ends) && write(ends[1], "abc", 3) == 3);
    FAILS(syscall(SYS_read, ends[0], 8, 3), EFAULT);
    assert(!close(ends[1]) && read(ends[0], bytes, 3) == 3);
    assert(write(file, "def", 3) == 3 && lseek(file, -2, SEEK_END) == 1 && read(file, bytes, 3) == 2 && *bytes == 'e');
    FAILS(lseek(file, -4, SEEK_CUR), EINVAL);

    assert(!access(device, R_OK | W_OK));
    FAILS(access(device, X_OK), EACCES);
    struct rlimit limit = {0};
    assert(!syscall(SYS_getrlimit, RLIMIT_NOFILE, &limit) && limit.rlim_cur > 0);
}

/* Waits for one monitor event in poll, and then in recv for one about rxe9. */
static void monitor(void) {
    char event[4096];
    int fd = socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA), len;
    assert(!bind(fd, (void *)&(struct sockaddr_nl){AF_NETLINK, .nl_groups = 1 << 3}, sizeof(struct sockaddr_nl)));
    assert(write(1, "rxe8\n", 5) == 5 && poll(&(struct pollfd){fd, POLLIN}, 1, -1) == 1);
    assert(write(1, "rxe9\n", 5) == 5);
    do assert((len = recv(fd, event, sizeof event, 0)) > 0);
    while (!memmem(event, len, "rxe9", 4));
}

int main(int argc, char **argv) {
    assert(argc > 1);
    if (!strcmp(argv[1], "memory")) memory();
    else if (!strcmp(argv[1], "waits")) waits();
    else if (!strcmp(argv[1], "refusals")) refusals(argv[2]);
    else if (!strcmp(argv[1], "everyday")) everyday(argv[2]);
    else if (!strcmp(argv[1], "monitor")) monitor();
    else if (!strcmp(argv[1], "pause")) pause();
    else if (!strcmp(argv[1], "wild")) wild();
    else if (!strcmp(argv[1], "unrestorable")) unrestorable();
    else if (!strcmp(argv[1], "devices")) devices();
    else if (!strcmp(argv[1], "deadlock")) recv(socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA), argv[1], 1, 0);
    else if (!strcmp(argv[1], "crash")) *(volatile char *)argv[argc] = 0;
    else return atoi(argv[1]);
}
