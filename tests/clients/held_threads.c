/* Disturbs threads that open NETLINK_RDMA sockets without pause, and so are mostly held with ptrace.
 *
 *   held_threads signals N   sends one N real-time signals, and prints how many it took
 *   held_threads children N  N times, stops and continues a child, then kills it or has it call exec
 *   held_threads exit        exits with status 7 from another thread
 *   held_threads exec        the same, by calling exec from another thread
 */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/netlink.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(condition) do { if (!(condition)) perror(#condition), exit(2); } while (0)

enum { FIRST_TRAPPED_NUMBER = 248 };

static atomic_long opened, taken, sum;
static atomic_int done;
static pthread_t main_thread;

/* A socket that leaked would move the next one's number, and a mask that leaked would show. */
static void open_until_done(void) {
    int lowest = dup(1);
    close(lowest);
    for (sigset_t blocked; !done; opened++) {
        int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_RDMA);
        MUST(fd == FIRST_TRAPPED_NUMBER && !close(fd) && close(lowest) < 0);
        MUST(!pthread_sigmask(SIG_BLOCK, NULL, &blocked) && !sigismember(&blocked, SIGRTMIN));
    }
}

static void take(int signal, siginfo_t *info, void *context) {
    sum += info->si_value.sival_int;
    taken++;
}

static void *send_signals(void *count) {
    for (long i = 0; i < (long)count; i++) {
        MUST(!pthread_sigqueue(main_thread, SIGRTMIN, (union sigval){3}));
        usleep(i % 300);
    }
    while (taken < (long)count) usleep(1000);
    done = 1;
    return NULL;
}

static void *end_soon(void *by_exec) {
    while (opened < 3) usleep(100);
    usleep(getpid() % 500);
    if (by_exec) execl("/bin/sh", "sh", "-c", "exit 7", NULL);
    _exit(7);
}

static void *idle(void *unused) {
    for (;;) pause();
    return NULL;
}

static void open_beside(void *(*work)(void *), void *argument) {
    main_thread = pthread_self();
    MUST(!pthread_create(&(pthread_t){0}, NULL, work, argument));
    open_until_done();
}

static void disturb_a_child(int round) {
    int status;
    pid_t child = fork();
    if (!child) open_beside(round % 2 ? end_soon : idle, "exec");
    if (round % 2) {
        MUST(waitpid(child, &status, 0) == child && WEXITSTATUS(status) == 7);
        return;
    }
    usleep(2000 + 10 * round);
    MUST(!kill(child, SIGSTOP) && waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    MUST(!kill(child, SIGCONT));
    usleep(1000 + 7 * round);
    MUST(!kill(child, SIGKILL) && waitpid(child, &status, 0) == child && WTERMSIG(status) == SIGKILL);
}

int main(int argc, char **argv) {
    MUST(argc > 1);
    alarm(240);
    if (!strcmp(argv[1], "signals")) {
        MUST(!sigaction(SIGRTMIN, &(struct sigaction){.sa_sigaction = take, .sa_flags = SA_SIGINFO | SA_RESTART}, NULL));
        open_beside(send_signals, (void *)atol(argv[2]));
        printf("took %ld signals, worth %ld\n", taken, sum);
    } else if (!strcmp(argv[1], "children")) {
        for (int round = 0; round < atoi(argv[2]); round++) disturb_a_child(round);
        puts("all were reaped");
    } else {
        open_beside(end_soon, strcmp(argv[1], "exec") ? NULL : "exec");
    }
}
