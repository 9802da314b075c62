/* Shows whether a guest's own descriptors are left alone while it asks libibverbs about fork.
 *
 *   own_descriptors calls N   makes N calls on its own sockets, under a 1 kHz timer without SA_RESTART
 *   own_descriptors timer N   asks N times under that timer, and once more when it has stopped
 *   own_descriptors race N    asks N times, while another thread takes descriptors in four ways
 *   own_descriptors accept    asks while a blocked accept has reserved 248, which /proc does not show
 */
#define _GNU_SOURCE
#include <errno.h>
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
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#define MUST(condition) do { if (!(condition)) perror(#condition), exit(2); } while (0)

static atomic_long asked, heard, ticks, faults;
static atomic_int done;

/* The number that a NETLINK_RDMA socket gets if it is free, and the first of 32 that are all trapped. */
enum { FAVOURITE = 248, TRAPPED = 992 };

static void ask(long times) {
    for (long i = 0; i < times; i++, asked++) heard += ibv_is_fork_initialized() == IBV_FORK_UNNEEDED;
}

static void ask_beside(void *(*work)(void *), long times) {
    pthread_t thread;
    MUST(!pthread_create(&thread, NULL, work, NULL));
    ask(times);
    done = 1;
    pthread_join(thread, NULL);
}

static void tick(int signal) { ticks++; }

static void start_timer(void) {
    MUST(!sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick}, NULL));
    MUST(!setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL));
}

static int count_descriptors(void) {
    int count = 0;
    for (int fd = 0; fd < 1024; fd++) count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

/* A signal can make a query fail. That must leave nothing behind, and not touch the next one. */
static void interrupt_queries(long times) {
    int before = count_descriptors();
    start_timer();
    ask(times);
    MUST(!setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL) && ticks > 0 && heard > 0);
    printf("%d left open\n", count_descriptors() - before);
    asked = heard = 0;
    ask(1);
}

static void calls(long count) {
    struct sockaddr_in self = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}}, name;
    struct sockaddr_nl kernel = {AF_NETLINK};
    int udp = socket(AF_INET, SOCK_DGRAM, 0), route = socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE), on = 1;
    MUST(!bind(udp, (void *)&self, sizeof self) && !getsockname(udp, (void *)&self, &(socklen_t){sizeof self}));
    MUST(!connect(udp, (void *)&self, sizeof self));
    for (int i = 0; i < 32; i++) MUST(dup2(udp, TRAPPED + i) >= 0 && dup2(udp, TRAPPED - 64 + i) >= 0);
    ask(1);
    start_timer();
#define CALL(call) do { if ((call) < 0 && errno == EINTR) faults++; count--; } while (0)
    for (int i = 0; count > 0; i++) {
        int fd = TRAPPED + i % 32, off = fd - 64;
        CALL(getsockname(off, (void *)&name, &(socklen_t){sizeof name}));
        CALL(recvfrom(off, &(char){0}, 1, MSG_DONTWAIT, (void *)&name, &(socklen_t){sizeof name}));
        CALL(recvmsg(off, &(struct msghdr){0}, MSG_DONTWAIT));
        /* These are not trapped on any number. */
        CALL(connect(fd, (void *)&self, sizeof self));
        CALL(getsockopt(fd, SOL_SOCKET, SO_ERROR, &(int){0}, &(socklen_t){sizeof(int)}));
        CALL(getpeername(fd, (void *)&name, &(socklen_t){sizeof name}));
        CALL(setsockopt(fd, SOL_SOCKET, SO_BROADCAST, &on, sizeof on));
        CALL(send(fd, &on, sizeof on, MSG_DONTWAIT));
        CALL(recv(fd, &on, sizeof on, MSG_DONTWAIT));
        CALL(fcntl(fd, F_GETFL));
        /* What getifaddrs does on a netlink socket of its own. */
        CALL(connect(route, (void *)&kernel, sizeof kernel));
        CALL(setsockopt(route, SOL_NETLINK, NETLINK_CAP_ACK, &on, sizeof on));
    }
    MUST(ticks > 0);
    printf("%ld interrupted\n", faults);
}

static int listen_on(struct sockaddr_un *address, socklen_t *len) {
    int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    *address = (struct sockaddr_un){AF_UNIX};
    *len = sizeof *address;
    MUST(!bind(fd, (void *)address, sizeof(sa_family_t)) && !listen(fd, 1) && !getsockname(fd, (void *)address, len));
    return fd;
}

static int pass(int pair[2], int fd) {
    struct { struct cmsghdr header; int fd; } control = {{CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS}, fd};
    struct msghdr message = {.msg_control = &control, .msg_controllen = sizeof control};
    MUST(!sendmsg(pair[0], &message, 0) && !recvmsg(pair[1], &message, 0));
    return control.fd;
}

/* It is lost if, a moment later, it is neither /dev/null nor a stream. */
static void hold(int fd) {
    MUST(fd >= 0);
    for (int i = 0; i < 10; i++) {
        struct stat status;
        int type = 0;
        if (!fstat(fd, &status) && S_ISCHR(status.st_mode)) continue;
        if (!getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type}) && type == SOCK_STREAM) continue;
        printf("descriptor %d was lost\n", fd);
        exit(1);
    }
    close(fd);
}

static void *take_descriptors(void *unused) {
    struct sockaddr_un address;
    socklen_t len;
    int null = open("/dev/null", O_RDONLY), listener = listen_on(&address, &len), pair[2];
    MUST(!socketpair(AF_UNIX, SOCK_DGRAM, 0, pair));
    while (!done) {
        for (int i = 0; i < 200; i++) hold(fcntl(null, F_DUPFD, FAVOURITE));
        /* Fill the table quickly, so that the others come to that number as well. */
        int client = socket(AF_UNIX, SOCK_STREAM, 0), filled[FAVOURITE], count = 0;
        do filled[count] = dup(null); while (filled[count++] < FAVOURITE - 1);
        MUST(!connect(client, (void *)&address, len));
        hold(accept(listener, NULL, NULL));
        hold(open("/dev/null", O_RDONLY));
        hold(pass(pair, null));
        close(client);
        while (count > 0) close(filled[--count]);
    }
    return NULL;
}

static void race(long times) {
    ask_beside(take_descriptors, times);
    puts("0 lost");
}

static atomic_int acceptor, may_accept;

static void *wait_in_accept(void *listener) {
    acceptor = gettid();
    while (!may_accept) usleep(1000);
    return (void *)(long)accept((long)listener, NULL, NULL);
}

static void reserve(void) {
    struct sockaddr_un address;
    socklen_t len;
    pthread_t thread;
    int listener = listen_on(&address, &len), first = dup(listener);
    MUST(!pthread_create(&thread, NULL, wait_in_accept, (void *)(long)listener));
    while (!acceptor) usleep(1000);
    char path[64], call[32] = "";
    snprintf(path, sizeof path, "/proc/self/task/%d/syscall", acceptor);
    int state = open(path, O_RDONLY);
    while (dup(listener) < FAVOURITE - 1) {}
    may_accept = 1;
    while (atoi(call) != SYS_accept) MUST(!usleep(1000) && pread(state, call, sizeof call - 1, 0) > 0);
    MUST(dup2(listener, FAVOURITE) < 0 && errno == EBUSY);
    for (int fd = first; fd < FAVOURITE; fd++) close(fd);
    ask(100);
}

int main(int argc, char **argv) {
    MUST(argc > 1);
    if (!strcmp(argv[1], "calls")) calls(atol(argv[2]));
    else if (!strcmp(argv[1], "timer")) interrupt_queries(atol(argv[2]));
    else if (!strcmp(argv[1], "race")) race(atol(argv[2]));
    else reserve();
    printf("heard 1 in %ld of %ld\n", heard, asked);
}
