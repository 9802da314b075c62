/* The guest of the container tests. It obeys its arguments or, with none, each line of its input,
 * and answers each command with one line. */
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <linux/netlink.h>
#include <netinet/in.h>
#include <rdma/rdma_netlink.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static const struct nlmsghdr sys_get = {
    sizeof sys_get, RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_SYS_GET), NLM_F_REQUEST};

static int rdma_socket(void) { return socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA); }
static const char *outcome(long result) { return result < 0 ? strerrorname_np(errno) : "ok"; }

static const char *fork_status(void) {
    return ibv_is_fork_initialized() == IBV_FORK_UNNEEDED ? "UNNEEDED" : "DISABLED";
}

/* Binds a port and keeps it. */
static const char *hold_port(void) {
    struct sockaddr_nl address = {AF_NETLINK, 0, 4242};
    return outcome(bind(rdma_socket(), (void *)&address, sizeof address));
}

/* Uses trapped calls on a socket that is not pinfork's. */
static const char *loopback(void) {
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    char byte;
    if (bind(fd, (void *)&address, length) || getsockname(fd, (void *)&address, &length) ||
        connect(fd, (void *)&address, length) || send(fd, "x", 1, 0) != 1)
        return outcome(-1);
    return outcome(recv(fd, &byte, 1, 0));
}

/* Sends for as long as that is taken, and only then reads. */
static const char *read_late(void) {
    char reply[4096];
    int fd = rdma_socket(), unanswered = 0;
    while (send(fd, &sys_get, sizeof sys_get, MSG_DONTWAIT) > 0) unanswered++;
    while (unanswered && recv(fd, reply, sizeof reply, 0) > 0) unanswered--;
    close(fd);
    return unanswered ? outcome(-1) : "all answered";
}

/* The first outcome that is not EFAULT, or EFAULT. */
static const char *bad_pointers(void) {
    void *volatile bad = (void *)8;
    socklen_t length = sizeof(struct sockaddr_nl);
    int fd = rdma_socket();
    send(fd, &sys_get, sizeof sys_get, 0);
#define FAULTS(call) if ((call) != -1 || errno != EFAULT) return #call
    FAULTS(bind(fd, bad, length));
    FAULTS(connect(fd, bad, length));
    FAULTS(getsockname(fd, bad, &length));
    FAULTS(getsockname(fd, bad, bad));
    FAULTS(setsockopt(fd, SOL_NETLINK, NETLINK_EXT_ACK, bad, sizeof(int)));
    FAULTS(sendmsg(fd, bad, 0));
    FAULTS(recvmsg(fd, bad, 0));
    return "EFAULT";
}

/* Opens sockets until that fails, then closes them. */
static const char *hoard(void) {
    static char text[64];
    static int sockets[1 << 16];
    int count = 0;
    while (count < 1 << 16 && (sockets[count] = rdma_socket()) >= 0) count++;
    snprintf(text, sizeof text, "%s after %d", outcome(-1), count);
    while (count) close(sockets[--count]);
    return text;
}

/* Starts a process that queries without pause, for at most two minutes. */
static pid_t start_querying(void) {
    pid_t child = fork();
    if (child) return child;
    alarm(120);
    for (;;) fork_status();
}

/* Leaves one process querying and one sending without ever reading. */
static const char *flood(void) {
    start_querying();
    if (fork()) return "flooding";
    alarm(120);
    for (int fd = rdma_socket();;) send(fd, &sys_get, sizeof sys_get, 0);
}

/* A querying process spends most of its time inside trapped calls. */
static const char *die_mid_call(void) {
    for (int i = 0; i < 50; i++) {
        pid_t child = start_querying();
        usleep(500 + 40 * i);
        kill(child, SIGKILL);
        waitpid(child, NULL, 0);
    }
    return "killed";
}

/* Joins the group of monitor events, and names each device that it hears of until one is removed. */
static const char *monitor(void) {
    enum { GROUP_NOTIFY = 4, ATTR_EVENT_TYPE = 102, UNREGISTER_EVENT = 1 };
    static char text[256] = "heard of";
    struct sockaddr_nl address = {AF_NETLINK, 0, 0, 1 << (GROUP_NOTIFY - 1)};
    int fd = rdma_socket();
    if (bind(fd, (void *)&address, sizeof address)) return outcome(-1);
    puts("listening");
    for (int is_removed = 0; !is_removed;) {
        _Alignas(struct nlmsghdr) char event[1024];
        ssize_t length = recv(fd, event, sizeof event, 0);
        if (length < 0) return outcome(-1);
        for (char *at = event + NLMSG_HDRLEN; at < event + length;) {
            struct nlattr *attribute = (void *)at;
            char *value = at + NLA_HDRLEN;
            if (attribute->nla_type == ATTR_EVENT_TYPE) is_removed = *value == UNREGISTER_EVENT;
            if (attribute->nla_type == RDMA_NLDEV_ATTR_DEV_NAME && !strstr(text, value))
                strcat(strcat(text, " "), value);
            at += NLA_ALIGN(attribute->nla_len);
        }
    }
    return text;
}

static const char *obey(const char *command) {
    if (!strcmp(command, "fork-status")) return fork_status();
    if (!strcmp(command, "hold-port")) return hold_port();
    if (!strcmp(command, "loopback")) return loopback();
    if (!strcmp(command, "monitor")) return monitor();
    if (!strcmp(command, "audit")) return outcome(socket(AF_NETLINK, SOCK_RAW, NETLINK_AUDIT));
    if (!strcmp(command, "read-late")) return read_late();
    if (!strcmp(command, "bad-pointers")) return bad_pointers();
    if (!strcmp(command, "hoard")) return hoard();
    if (!strcmp(command, "flood")) return flood();
    if (!strcmp(command, "die-mid-call")) return die_mid_call();
    return "unknown command";
}

int main(int argc, char **argv) {
    char line[64];
    setlinebuf(stdout);
    for (int i = 1; i < argc; i++) puts(obey(argv[i]));
    while (argc == 1 && scanf("%63s", line) == 1) puts(obey(line));
}
