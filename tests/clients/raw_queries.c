/* Asks SYS_GET without a library, and counts the replies that say 1 and come from the kernel's address.
 *
 *   raw_queries crowd N            from N processes, which all hold their sockets at once
 *   raw_queries go THREADS FILES   as Go's netlink packages do: with the soft limit raised, and through epoll
 *   raw_queries restarts N PERIOD  N times under an SA_RESTART timer of PERIOD µs, and counts descriptors left over
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(condition) do { if (!(condition)) perror(#condition), exit(2); } while (0)

static struct { atomic_long asked, heard; pthread_barrier_t all; } *shared;

static int open_socket(int flags) { return socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC | flags, NETLINK_RDMA); }

/* Waits through `epoll` unless that is -1. */
static void ask(int fd, int epoll) {
    struct nlmsghdr request = {sizeof request, 5 << 10 | 6, NLM_F_REQUEST, 7};
    union { struct sockaddr_nl netlink; char any[112]; } sender = {{AF_NETLINK}};
    struct epoll_event event = {EPOLLIN | EPOLLET, {.u64 = 1ul << 40}};
    socklen_t len = sizeof sender;
    char reply[512];
    shared->asked++;
    if (bind(fd, (void *)&sender, sizeof sender.netlink)) return;
    if (epoll >= 0) MUST(!epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event));
    MUST(sendto(fd, &request, sizeof request, 0, (void *)&sender, sizeof sender.netlink) == sizeof request);
    if (epoll >= 0) MUST(epoll_wait(epoll, &event, 1, 60000) == 1 && event.data.u64 == 1ul << 40);
    ssize_t size = recvfrom(fd, reply, sizeof reply, 0, (void *)&sender, &len);
    shared->heard += size > 16 && reply[size - 4] == 1 && len == sizeof sender.netlink &&
                     sender.netlink.nl_family == AF_NETLINK && sender.netlink.nl_pid == 0;
}

static void *ask_with_the_others(void *with_epoll) {
    int fd = open_socket(with_epoll ? SOCK_NONBLOCK : 0), epoll = with_epoll ? epoll_create1(0) : -1;
    pthread_barrier_wait(&shared->all);
    ask(fd, epoll);
    close(fd);
    return NULL;
}

static int count_descriptors(void) {
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

/* On a slow machine a call might be restarted for ever, so the timer rests after a few ticks in one query. */
enum { MAX_TICKS = 4 };
static atomic_int ticks;

static void tick(int signal) {
    if (++ticks == MAX_TICKS) setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}

int main(int argc, char **argv) {
    MUST(argc > 2);
    int count = atoi(argv[2]);
    pthread_barrierattr_t between_processes;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_init(&between_processes);
    pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
    MUST(shared != MAP_FAILED && !pthread_barrier_init(&shared->all, &between_processes, count));
    if (!strcmp(argv[1], "crowd")) {
        for (int i = 0; i < count; i++) {
            pid_t child = fork();
            MUST(child >= 0);
            if (child == 0) alarm(120), ask_with_the_others(NULL), _exit(0);
        }
        while (wait(NULL) > 0) {}
    } else if (!strcmp(argv[1], "go")) {
        struct rlimit limit;
        pthread_t threads[count];
        MUST(!getrlimit(RLIMIT_NOFILE, &limit));
        MUST(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}));
        for (int i = atoi(argv[3]); i > 0; i--) MUST(dup(0) >= 0);
        for (int i = 0; i < count; i++) MUST(!pthread_create(&threads[i], NULL, ask_with_the_others, "epoll"));
        for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
    } else {
        int before = count_descriptors();
        MUST(!sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick, .sa_flags = SA_RESTART}, NULL));
        struct itimerval period = {{0, atoi(argv[3])}, {0, atoi(argv[3])}};
        ticks = MAX_TICKS;
        for (int i = 0; i < count; i++) {
            if (atomic_exchange(&ticks, 0) >= MAX_TICKS) MUST(!setitimer(ITIMER_REAL, &period, NULL));
            int fd = open_socket(0);
            ask(fd, -1);
            close(fd);
        }
        printf("%d left over\n", count_descriptors() - before);
    }
    printf("heard 1 in %ld of %ld\n", shared->heard, shared->asked);
}
