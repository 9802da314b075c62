/* Uses NETLINK_RDMA sockets as any program uses a descriptor, and names each thing that worked.
 *
 * usage: ordinary_socket alone|threaded
 * Build it with _FORTIFY_SOURCE, so that FD_SET checks the number.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <libmnl/libmnl.h>
#include <netlink/msg.h>
#include <netlink/netlink.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_netlink.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(condition) do { if (!(condition)) perror(#condition), exit(2); } while (0)
#define SYS_GET RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_SYS_GET)

enum { PATIENCE_MS = 60000 };

static int open_socket(int flags) {
    int fd = socket(AF_NETLINK, SOCK_RAW | flags, NETLINK_RDMA);
    MUST(fd >= 0 && !bind(fd, (void *)&(struct sockaddr_nl){AF_NETLINK}, sizeof(struct sockaddr_nl)));
    return fd;
}

static ssize_t try_to_ask(int fd, unsigned sequence) {
    struct nlmsghdr request = {sizeof request, SYS_GET, NLM_F_REQUEST, sequence};
    return sendto(fd, &request, sizeof request, 0, (void *)&(struct sockaddr_nl){AF_NETLINK}, sizeof(struct sockaddr_nl));
}

static void ask(int fd, unsigned sequence) { MUST(try_to_ask(fd, sequence) > 0); }

static void hear(int fd, unsigned sequence) {
    struct nlmsghdr reply[16];
    MUST(read(fd, reply, sizeof reply) > 0 && reply->nlmsg_type == SYS_GET && reply->nlmsg_seq == sequence);
}

/* Each returns whether `fd` has become readable in time. */
typedef int waiter(int fd, int milliseconds);

static int with_select(int fd, int milliseconds) {
    fd_set set;
    FD_ZERO(&set);
    FD_SET(fd, &set);
    int count = select(fd + 1, &set, NULL, NULL, &(struct timeval){milliseconds / 1000});
    MUST(count >= 0);
    return count;
}

static int with_poll(int fd, int milliseconds) {
    struct pollfd entry = {fd, POLLIN};
    MUST(poll(&entry, 1, milliseconds) >= 0 && !(entry.revents & ~POLLIN));
    return entry.revents == POLLIN;
}

static int with_epoll(int fd, int milliseconds) {
    struct epoll_event event = {EPOLLIN};
    int epoll = epoll_create1(0);
    MUST(!epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event));
    int count = epoll_wait(epoll, &event, 1, milliseconds);
    MUST(count >= 0 && !close(epoll));
    return count;
}

static void plainly(waiter *wait_for) {
    int fd = open_socket(0);
    MUST(!wait_for(fd, 0));
    ask(fd, 1);
    MUST(wait_for(fd, PATIENCE_MS));
    hear(fd, 1);
    MUST(!wait_for(fd, 0) && !close(fd));
}

static int count_libnl_reply(struct nl_msg *reply, void *count) {
    *(int *)count += nlmsg_hdr(reply)->nlmsg_type == SYS_GET;
    return NL_OK;
}

static void through_libnl(waiter *wait_for) {
    struct nl_sock *link = nl_socket_alloc();
    int replies = 0;
    nl_socket_disable_auto_ack(link);
    MUST(!nl_connect(link, NETLINK_RDMA) && !nl_socket_set_nonblocking(link));
    MUST(!nl_socket_modify_cb(link, NL_CB_VALID, NL_CB_CUSTOM, count_libnl_reply, &replies));
    MUST(nl_send_simple(link, SYS_GET, 0, NULL, 0) > 0 && wait_for(nl_socket_get_fd(link), PATIENCE_MS));
    MUST(!nl_recvmsgs_default(link) && replies == 1);
    nl_socket_free(link);
}

static int count_libmnl_reply(const struct nlmsghdr *reply, void *count) {
    *(int *)count += reply->nlmsg_type == SYS_GET;
    return MNL_CB_OK;
}

static void through_libmnl(waiter *wait_for) {
    struct mnl_socket *link = mnl_socket_open(NETLINK_RDMA);
    struct nlmsghdr request = {sizeof request, SYS_GET, NLM_F_REQUEST, 7}, reply[256];
    int replies = 0, on = 1;
    MUST(link && !mnl_socket_setsockopt(link, NETLINK_EXT_ACK, &on, sizeof on));
    MUST(!mnl_socket_bind(link, 0, MNL_SOCKET_AUTOPID) && mnl_socket_sendto(link, &request, sizeof request) > 0);
    MUST(wait_for(mnl_socket_get_fd(link), PATIENCE_MS));
    ssize_t len = mnl_socket_recvfrom(link, reply, sizeof reply);
    MUST(len > 0 && mnl_cb_run(reply, len, 7, mnl_socket_get_portid(link), count_libmnl_reply, &replies) > 0);
    MUST(replies == 1 && !mnl_socket_close(link));
}

static void sixty_four_beside_many_files(void) {
    int files[600], sockets[64];
    for (int i = 0; i < 600; i++) MUST((files[i] = dup(1)) >= 0);
    for (int i = 0; i < 64; i++) ask(sockets[i] = open_socket(0), i);
    for (int i = 0; i < 64; i++) MUST(with_select(sockets[i], PATIENCE_MS));
    for (int i = 0; i < 64; i++) hear(sockets[i], i), close(sockets[i]);
    for (int i = 0; i < 600; i++) close(files[i]);
}

static void copied(void) {
    int lowest = dup(1);
    close(lowest);
    int fd = open_socket(0), closing = open_socket(SOCK_CLOEXEC);
    MUST(fcntl(fd, F_GETFD) == 0 && fcntl(closing, F_GETFD) == FD_CLOEXEC && fcntl(lowest, F_GETFD) < 0);
    MUST(dup2(fd, 50) == 50 && !close(fd) && !close(closing));
    ask(50, 1);
    hear(50, 1);
    close(50);
}

static void left_to_a_child(void) {
    int fd = open_socket(0), gate[2], status;
    MUST(!pipe(gate));
    if (!fork()) {
        MUST(!close(gate[1]) && read(gate[0], &status, 1) == 0);
        ask(fd, 1);
        hear(fd, 1);
        _exit(0);
    }
    MUST(!close(fd) && !close(gate[0]) && !close(gate[1]) && wait(&status) > 0 && status == 0);
}

/* As a monitor's loop would, it receives again with nothing to come. */
static void heard_once(void) {
    int fd = open_socket(0);
    MUST(!setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){2, 500000}, sizeof(struct timeval)));
    ask(fd, 1);
    MUST(with_poll(fd, PATIENCE_MS));
    hear(fd, 1);
    MUST(read(fd, &(char){0}, 1) < 0 && errno == EAGAIN && !close(fd));
}

/* Where the host's buffers are small, a send may have to wait for a receive. None is ever lost. */
static void asked_in_a_burst(void) {
    int fd = open_socket(SOCK_NONBLOCK);
    for (unsigned asked = 0, heard = 0; heard < 20000; heard++) {
        while (asked < 20000 && try_to_ask(fd, asked) > 0) asked++;
        MUST((asked == 20000 || errno == EAGAIN) && with_poll(fd, PATIENCE_MS));
        hear(fd, heard);
    }
    close(fd);
}

static void *idle(void *unused) {
    for (;;) pause();
    return NULL;
}

#define TRY(test, ...) (test(__VA_ARGS__), puts(#test " " #__VA_ARGS__))

static void try_all(void) {
    TRY(plainly, with_select);
    TRY(plainly, with_poll);
    TRY(plainly, with_epoll);
    TRY(through_libnl, with_select);
    TRY(through_libnl, with_poll);
    TRY(through_libmnl, with_select);
    TRY(through_libmnl, with_poll);
    TRY(sixty_four_beside_many_files);
    TRY(copied);
    TRY(left_to_a_child);
    TRY(heard_once);
    TRY(asked_in_a_burst);
    fflush(stdout);
}

int main(int argc, char **argv) {
    MUST(argc > 1);
    if (!strcmp(argv[1], "threaded")) MUST(!pthread_create(&(pthread_t){0}, NULL, idle, NULL));
    if (argc == 2) try_all();
    /* Together, these programs open more sockets than may be open at once. */
    int execs = argc == 2 ? 0 : atoi(argv[2]);
    if (execs < 65) {
        char next[16];
        for (int i = 0; i < 64; i++) open_socket(SOCK_CLOEXEC);
        sprintf(next, "%d", execs + 1);
        MUST(!execl(argv[0], argv[0], argv[1], next, NULL));
    }
    MUST(ibv_is_fork_initialized() == IBV_FORK_UNNEEDED);
    puts("closed_by_exec");
}
