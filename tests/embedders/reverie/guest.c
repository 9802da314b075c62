/* What a sandbox's glue gets wrong most easily.
 *
 *   guest threads THREADS EACH PERIOD    asks libibverbs from threads, with a signal every PERIOD us
 *   guest waits                          blocks, polls, times out, is interrupted, and frees a port
 */
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <linux/netlink.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

#define MUST(condition) do { if (!(condition)) perror(#condition), exit(2); } while (0)

static atomic_long heard, ticks;

static void tick(int signal) { ticks++; }

static void start_timer(long period, int flags) {
    MUST(!sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick, .sa_flags = flags}, NULL));
    MUST(!setitimer(ITIMER_REAL, &(struct itimerval){{0, period}, {0, period}}, NULL));
}

static void *ask(void *times) {
    for (long i = 0; i < (long)times; i++) heard += ibv_is_fork_initialized() == IBV_FORK_UNNEEDED;
    return NULL;
}

static void threads(int count, long each, long period) {
    pthread_t ids[count];
    sigset_t alarm;
    for (int i = 0; i < count; i++) MUST(!pthread_create(&ids[i], NULL, ask, (void *)each));
    /* Otherwise this idle thread would take every signal. */
    sigemptyset(&alarm), sigaddset(&alarm, SIGALRM), pthread_sigmask(SIG_BLOCK, &alarm, NULL);
    start_timer(period, SA_RESTART);
    for (int i = 0; i < count; i++) pthread_join(ids[i], NULL);
    fprintf(stderr, "%ld signals\n", ticks);
    printf("heard 1 in %ld of %ld\n", heard, count * each);
}

static void *send_later(void *fd) {
    usleep(50000);
    MUST(write((long)fd, &(struct nlmsghdr){16, 5 << 10 | 6, NLM_F_REQUEST}, 16) == 16);
    return NULL;
}

static void waits(void) {
    const struct sockaddr_nl port = {AF_NETLINK, .nl_pid = 77};
    int first = socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA), other = socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA);
    long fd = dup(first);
    struct pollfd readable = {fd, POLLIN};
    char reply[64];
    pthread_t id;
    MUST(!bind(first, (void *)&port, sizeof port) && !close(first));

    MUST(!pthread_create(&id, NULL, send_later, (void *)fd) && read(fd, reply, sizeof reply) == 48);
    MUST(!pthread_join(id, NULL) && poll(&readable, 1, 0) == 0);
    MUST(!pthread_create(&id, NULL, send_later, (void *)fd) && poll(&readable, 1, -1) == 1);
    MUST(!pthread_join(id, NULL) && read(fd, reply, sizeof reply) == 48);

    start_timer(200000, 0);
    MUST(read(fd, reply, sizeof reply) < 0 && errno == EINTR);
    start_timer(0, 0);
    MUST(!setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 20000}, sizeof(struct timeval)));
    MUST(read(fd, reply, sizeof reply) < 0 && errno == EAGAIN);

    MUST(bind(other, (void *)&port, sizeof port) < 0 && errno == EADDRINUSE);
    MUST(!close(fd) && !bind(other, (void *)&port, sizeof port));
    puts("as on Linux");
}

int main(int argc, char **argv) {
    if (argc == 5) threads(atoi(argv[2]), atol(argv[3]), atol(argv[4]));
    else waits();
}
