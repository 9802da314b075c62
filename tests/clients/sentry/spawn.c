/* Starts a process in each of the usual ways while memory is pinned, and checks after each that the
 * device and the parent still see the same bytes. The device is pinfork-sentry's /dev/dma. */
#define _GNU_SOURCE
#include <assert.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "dma.h"

static char buffer[64];
static int device, pinned;

static void check(const char *way) {
    char seen[sizeof buffer];
    strcpy(buffer, way);
    assert(!dma_read(device, pinned, 0, seen, sizeof seen));
    puts(seen);
}

static void expect_exit(pid_t child, int code) {
    int status;
    assert(waitpid(child, &status, 0) == child && status == W_EXITCODE(code, 0));
}

int main(void) {
    device = dma_open();
    assert((pinned = dma_pin(device, buffer, sizeof buffer)) > 0);

    assert(system("exit 3") == W_EXITCODE(3, 0));
    check("system");

    FILE *output = popen("echo one two | wc -w", "r");
    assert(output && fgetc(output) == '2' && pclose(output) == 0);
    check("popen");

    pid_t child;
    assert(posix_spawnp(&child, "no such program", NULL, NULL, (char *[]){"", NULL}, environ) != 0);
    assert(!posix_spawnp(&child, "false", NULL, NULL, (char *[]){"false", NULL}, environ));
    expect_exit(child, 1);
    check("posix_spawn");

    static volatile int is_shared;
    if ((child = vfork()) == 0) is_shared = 1, _exit(4);
    assert(is_shared);
    expect_exit(child, 4);
    check("vfork");

    if ((child = fork()) == 0) _exit(setsid() == getpid() && getsid(0) == getpid() && setsid() < 0 ? 5 : 0);
    expect_exit(child, 5);
    check("setsid");
}
