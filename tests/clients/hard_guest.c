/* Asks real libibverbs about fork, in circumstances that are hard on a seccomp supervisor.
 *
 *   hard_guest descriptors N        with N descriptors open
 *   hard_guest top-numbers          with its own sockets on the last 32 numbers that it may use
 *   hard_guest daemon GO ANSWER     from a daemonised grandchild, once the FIFO GO has been opened
 *   hard_guest undumpable           after PR_SET_DUMPABLE 0
 *   hard_guest dirty                with 1s on its stack, which an answer that never came would show
 *   hard_guest orphan               after killing its supervisor
 *   hard_guest storm THREADS EACH   under a 1 kHz SA_RESTART timer; with 0 threads, from the main one
 *
 * It prints how often it heard 1.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <linux/netlink.h>
#include <netinet/in.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

#define MUST(condition) do { if (!(condition)) perror(#condition), exit(2); } while (0)

static atomic_long asked, heard, ticks;

static void *ask(void *times) {
    for (long i = 0; i < (long)times; i++, asked++) heard += ibv_is_fork_initialized() == IBV_FORK_UNNEEDED;
    return NULL;
}

static __attribute__((noinline)) void dirty_stack(void) {
    volatile char bytes[16384];
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = 1;
}

static void tick(int signal) { ticks++; }

/* A reply's credentials name the supervisor, which by then has seen every earlier close. */
static pid_t show_supervisor(void) {
    struct nlmsghdr request = {sizeof request, 5 << 10 | 6, NLM_F_REQUEST};
    struct { struct cmsghdr header; struct ucred peer; } control = {0};
    int fd = socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA);
    if (fd < 0) return 0;
    MUST(!setsockopt(fd, SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int)) && send(fd, &request, sizeof request, 0) > 0);
    MUST(recvmsg(fd, &(struct msghdr){.msg_control = &control, .msg_controllen = sizeof control}, 0) >= 0);
    struct ucred peer = control.peer;
    char text[256];
    long descriptors = 0, kib = 0;
    sprintf(text, "/proc/%d/fd", peer.pid);
    DIR *folder = opendir(text);
    MUST(folder);
    while (readdir(folder)) descriptors++;
    closedir(folder);
    sprintf(text, "/proc/%d/status", peer.pid);
    FILE *status = fopen(text, "r");
    MUST(status);
    while (fgets(text, sizeof text, status)) sscanf(text, "RssAnon: %ld", &kib);
    fclose(status);
    close(fd);
    printf("supervisor %ld %ld\n", descriptors, kib);
    return peer.pid;
}

static void orphan(void) {
    struct sockaddr_in name = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    int own = socket(AF_INET, SOCK_DGRAM, 0), failed = 0;
    MUST(!bind(own, (void *)&name, sizeof name) && !getsockname(own, (void *)&name, &(socklen_t){sizeof name}));
    MUST(!connect(own, (void *)&name, sizeof name));
    pid_t supervisor = show_supervisor();
    MUST(supervisor > 0 && !kill(supervisor, SIGKILL));
    while (socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA) >= 0) usleep(1000);
    for (int fd = own; fd < 1024; fd++) {
        char byte;
        int is_trapped_number = fd % 256 >= 248 || fd >= 960;
        failed += dup2(own, fd) < 0 || send(fd, "x", 1, 0) != 1 || recv(fd, &byte, 1, 0) != 1;
        failed += !is_trapped_number && getsockname(fd, (void *)&name, &(socklen_t){sizeof name});
    }
    for (int fd = own; fd < 1024; fd++) close(fd);
    printf("%d of its own sockets failed\n", failed);
    dirty_stack();
    ask((void *)1);
}

static void storm(int threads, long each) {
    enum { ROUNDS = 10 };
    pthread_t ids[threads + 1];
    MUST(!sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick, .sa_flags = SA_RESTART}, NULL));
    MUST(!setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL));
    sigset_t alarm;
    sigemptyset(&alarm);
    sigaddset(&alarm, SIGALRM);
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < threads; i++) MUST(!pthread_create(&ids[i], NULL, ask, (void *)(each / ROUNDS)));
        if (!threads) ask((void *)(each / ROUNDS));
        /* Otherwise this idle thread would take every signal. */
        pthread_sigmask(SIG_BLOCK, &alarm, NULL);
        for (int i = 0; i < threads; i++) pthread_join(ids[i], NULL);
        show_supervisor();
        pthread_sigmask(SIG_UNBLOCK, &alarm, NULL);
    }
    MUST(ticks > 0);
}

static void top_numbers(void) {
    int pair[2], end = sysconf(_SC_OPEN_MAX);
    MUST(!socketpair(AF_UNIX, SOCK_DGRAM, 0, pair));
    for (int fd = end - 32; fd < end; fd++) {
        MUST(dup2(pair[0], fd) == fd);
        ask((void *)1);
    }
    for (int fd = end - 32; fd < end; fd++) {
        int back = 0;
        MUST(send(fd, &fd, sizeof fd, 0) > 0 && recv(pair[1], &back, sizeof back, 0) > 0 && back == fd);
    }
}

int main(int argc, char **argv) {
    MUST(argc > 1);
    if (!strcmp(argv[1], "descriptors")) {
        struct rlimit limit;
        MUST(!getrlimit(RLIMIT_NOFILE, &limit));
        limit.rlim_cur = limit.rlim_max;
        MUST(!setrlimit(RLIMIT_NOFILE, &limit));
        for (int i = atoi(argv[2]); i > 0; i--) MUST(dup(0) >= 0);
        ask((void *)100);
    } else if (!strcmp(argv[1], "top-numbers")) {
        top_numbers();
    } else if (!strcmp(argv[1], "daemon")) {
        MUST(!daemon(0, 0));
        if (fork()) _exit(0);
        alarm(120);
        MUST(open(argv[2], O_RDONLY) >= 0 && freopen(argv[3], "w", stdout));
        ask((void *)100);
    } else if (!strcmp(argv[1], "undumpable")) {
        MUST(!prctl(PR_SET_DUMPABLE, 0));
        ask((void *)100);
    } else if (!strcmp(argv[1], "orphan")) {
        orphan();
    } else if (!strcmp(argv[1], "dirty")) {
        dirty_stack();
        ask((void *)1);
    } else {
        storm(atoi(argv[2]), atol(argv[3]));
    }
    printf("heard 1 in %ld of %ld\n", heard, asked);
}
