/* Uses a NETLINK_RDMA socket while interrupt_answers.c restarts each call, and stops at a wrong result.
 *
 * usage: restarted_calls alone|threaded
 * With threads, another one uses the socket between each call and its restart.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/netlink.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define MUST(condition) do { if (!(condition)) perror(#condition), exit(2); } while (0)
#define SYS_GET (5 << 10 | 6)

static atomic_int link_fd = -1, restarts;
static int is_threaded;
static sem_t your_turn, my_turn;

static void *meddle(void *unused) {
    struct sockaddr_nl own;
    for (;;) {
        if (sem_wait(&your_turn)) continue;
        MUST(!getsockname(link_fd, (void *)&own, &(socklen_t){sizeof own}));
        sem_post(&my_turn);
    }
}

static void between_attempts(int signal) {
    if (gettid() != getpid()) return;
    restarts++;
    if (is_threaded && link_fd >= 0) sem_post(&your_turn), sem_wait(&my_turn);
}

int main(int argc, char **argv) {
    MUST(argc == 2);
    MUST(!sigaction(SIGUSR1, &(struct sigaction){.sa_handler = between_attempts, .sa_flags = SA_RESTART}, NULL));
    MUST(!sem_init(&your_turn, 0, 0) && !sem_init(&my_turn, 0, 0));
    is_threaded = !strcmp(argv[1], "threaded");
    if (is_threaded) MUST(!pthread_create(&(pthread_t){0}, NULL, meddle, NULL));
    /* A socket that leaked would move the next one's number. */
    int first = socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA);
    for (int round = 0; round < 40; round++) MUST(!close(first) && socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA) == first);
    link_fd = first;
    MUST(!bind(link_fd, (void *)&(struct sockaddr_nl){AF_NETLINK}, sizeof(struct sockaddr_nl)));

    struct nlmsghdr request = {sizeof request, SYS_GET, NLM_F_REQUEST}, reply;
    for (request.nlmsg_seq = 1; request.nlmsg_seq <= 3; request.nlmsg_seq++)
        MUST(send(link_fd, &request, sizeof request, 0) == sizeof request);
    printf("replies");
    for (;;) {
        struct sockaddr_nl sender = {0};
        socklen_t len = sizeof sender;
        if (recvfrom(link_fd, &reply, sizeof reply, MSG_DONTWAIT, (void *)&sender, &len) < 0) break;
        MUST(len == sizeof sender && sender.nl_family == AF_NETLINK);
        printf(" %u", reply.nlmsg_seq);
    }
    MUST(errno == EAGAIN && restarts > 20);
    puts("");
}
