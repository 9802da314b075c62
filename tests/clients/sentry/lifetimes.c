/* Leaves RDMA objects behind in several ways. After each it prints a word and waits for a line, so
   that the host can be looked at. Link it with -Wl,--wrap=mmap. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "loopback.h"

enum { SIZE = 64 << 10, RW = PROT_READ | PROT_WRITE, MAX_QUEUES = 8 };

static struct { char *start; size_t length; } queues[MAX_QUEUES];
static int queue_count;

void *__real_mmap(void *, size_t, int, int, int, off_t);

void *__wrap_mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset) {
    void *start = __real_mmap(address, length, protection, flags, fd, offset);
    if (fd >= 0 && queue_count < MAX_QUEUES) queues[queue_count].start = start, queues[queue_count++].length = length;
    return start;
}

static void reap(pid_t child, int expected) {
    int status;
    MUST(waitpid(child, &status, 0) == child && status == expected);
}

/* The exit of a process has the sentry report its memory. */
static void checkpoint(const char *word) {
    pid_t child = fork();
    if (child == 0) _exit(0);
    reap(child, 0);
    MUST(dprintf(1, "%s\n", word) > 0 && read(0, (char[1]){0}, 1) == 1);
}

static struct loopback loop;
static struct ibv_mr *from, *to;

static void set_up(void) {
    loop = open_loopback();
    from = register_memory(&loop, mmap(NULL, SIZE, RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), SIZE);
    to = register_memory(&loop, mmap(NULL, SIZE, RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), SIZE);
}

/* A child that always has a transfer under way. If it `exits`, it does so as soon as it has. */
static pid_t start_stream(int exits) {
    int started[2];
    MUST(!pipe(started));
    pid_t parent = getpid(), child = fork();
    if (child != 0) {
        MUST(!close(started[1]) && !read(started[0], started, 1));
        return child;
    }
    set_up();
    start_copy(&loop, from, to);
    do {
        start_copy(&loop, from, to);
        finish_copy(&loop);
        close(started[1]);
    } while (!exits && getppid() == parent);
    _exit(0);
}

/* The queues must work after all that can happen to a mapping, and in a child. */
static void disturb_queues(void) {
    for (int i = 0; i < queue_count; i++) {
        size_t length = queues[i].length;
        char *home = queues[i].start, *away = mmap(NULL, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        MUST(!mprotect(home, length, PROT_NONE) && !mprotect(home, length, RW));
        MUST(mremap(home, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, away) == away);
        MUST(mremap(away, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, home) == home);
    }
    /* Every other page is a host mapping of its own, and these are more than 200. */
    char *scattered = mmap(NULL, 600 * 4096, RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int page = 0; page < 600; page += 2) MUST(!mprotect(scattered + page * 4096, 4096, PROT_READ));
    for (int page = 1; page < 600; page += 2) scattered[page * 4096] = scattered[(page - 1) * 4096] + 1;

    memset(from->addr, 7, SIZE);
    start_copy(&loop, from, to);
    pid_t child = fork();
    if (child == 0) finish_copy(&loop), _exit(0);
    reap(child, 0);
    MUST(!memcmp(from->addr, to->addr, SIZE));
}

int main(int argc, char **argv) {
    if (argc > 1 && !strcmp(argv[1], "queues")) return set_up(), disturb_queues(), 0;
    pid_t child = start_stream(0);
    checkpoint("running");
    MUST(!kill(child, SIGKILL));
    reap(child, SIGKILL);
    checkpoint("killed");

    reap(start_stream(1), 0);
    checkpoint("exited");

    set_up();
    MUST(!close(loop.context->cmd_fd) && !close(loop.context->async_fd));
    checkpoint("closed");
    for (int i = 0; i < queue_count; i++) MUST(!munmap(queues[i].start, queues[i].length));
    checkpoint("unmapped");
}
