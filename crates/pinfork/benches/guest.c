/* usage: guest WORK ROUNDS SETTING. Prints the nanoseconds that one round of WORK takes.
 *
 * SETTING is plain, threaded, or fd-1000, which gives its TCP sockets trapped numbers.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <linux/rtnetlink.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define MUST(condition) do { if (!(condition)) perror(#condition), exit(2); } while (0)

static int client, server, file;
static char buffer[32768];

static void fork_query(void) { MUST(ibv_is_fork_initialized() == IBV_FORK_UNNEEDED); }

/* The system calls of fork_query, asking rtnetlink about the loopback link. */
static void link_query(void) {
    struct sockaddr_nl own = {AF_NETLINK, 0, 1u << 30 | 12345}, kernel = {AF_NETLINK};
    struct { struct nlmsghdr header; struct ifinfomsg link; } request = {
        {sizeof request, RTM_GETLINK, NLM_F_REQUEST}, {.ifi_index = 1}};
    struct iovec out = {&request, sizeof request}, in = {buffer, sizeof buffer};
    socklen_t len = sizeof own;
    int size = 32768, fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);
    MUST(!setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &size, sizeof size));
    MUST(!setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &size, sizeof size));
    MUST(!bind(fd, (void *)&own, len) && !getsockname(fd, (void *)&own, &len));
    MUST(sendmsg(fd, &(struct msghdr){&kernel, sizeof kernel, &out, 1}, 0) > 0);
    MUST(recvmsg(fd, &(struct msghdr){&kernel, sizeof kernel, &in, 1}, 0) > 0);
    MUST(((struct nlmsghdr *)buffer)->nlmsg_type == RTM_NEWLINK);
    close(fd);
}

static void tcp(void) { MUST(send(client, buffer, 64, 0) == 64 && recv(server, buffer, 64, 0) == 64); }

static void files(void) { MUST(pwrite(file, buffer, 4096, 0) == 4096 && pread(file, buffer, 4096, 0) == 4096); }

static void stream(void) { MUST(write(client, buffer, 64) == 64 && read(server, buffer, 64) == 64); }

static void null_call(void) { getppid(); }

static void name(void) {
    struct sockaddr_in address;
    MUST(!getsockname(client, (void *)&address, &(socklen_t){sizeof address}));
}

static void *idle(void *unused) { return (void *)(long)pause(); }

static void set_up(const char *setting) {
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    socklen_t len = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    client = socket(AF_INET, SOCK_STREAM, 0);
    MUST(!bind(listener, (void *)&address, len) && !listen(listener, 1));
    MUST(!getsockname(listener, (void *)&address, &len) && !connect(client, (void *)&address, len));
    MUST((server = accept(listener, NULL, NULL)) >= 0);
    MUST(!setsockopt(client, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
    MUST((file = open("/tmp", O_TMPFILE | O_RDWR, 0600)) >= 0);
    if (!strcmp(setting, "threaded")) MUST(!pthread_create(&(pthread_t){0}, NULL, idle, NULL));
    if (!strcmp(setting, "fd-1000")) MUST((client = dup2(client, 1000)) >= 0 && (server = dup2(server, 1001)) >= 0);
}

int main(int argc, char **argv) {
    static const struct { const char *name; void (*round)(void); } works[] = {
        {"fork-query", fork_query}, {"link-query", link_query}, {"tcp", tcp}, {"stream", stream},
        {"files", files}, {"getppid", null_call}, {"getsockname", name}};
    MUST(argc == 4);
    set_up(argv[3]);
    for (size_t i = 0; i < sizeof works / sizeof *works; i++) {
        if (strcmp(works[i].name, argv[1])) continue;
        long rounds = atol(argv[2]);
        struct timespec start, end;
        for (long n = 0; n < rounds / 10; n++) works[i].round();
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (long n = 0; n < rounds; n++) works[i].round();
        clock_gettime(CLOCK_MONOTONIC, &end);
        printf("%f\n", ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) / rounds);
        return 0;
    }
    return 2;
}
