/* Prints how many milliseconds some work takes, for the sentry's benchmark.
 *
 * usage: timed calls        10,000 system calls
 *        timed fork         a fork of 512 MiB; the child reads it all and exits, and the parent rewrites it
 */
#include <assert.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { CALLS = 10000, SIZE = 512 << 20, PAGE = 4096 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

static double time_calls(void) {
    double start = now();
    for (int i = 0; i < CALLS; i++) getppid();
    return now() - start;
}

static double time_fork(void) {
    volatile char *memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert(memory != MAP_FAILED);
    for (int at = 0; at < SIZE; at += PAGE) memory[at] = 1;
    double start = now();
    if (fork() == 0) {
        for (int at = 0; at < SIZE; at += PAGE) assert(memory[at] == 1);
        _exit(0);
    }
    int status;
    assert(wait(&status) > 0 && status == 0);
    for (int at = 0; at < SIZE; at += PAGE) memory[at] = 2;
    return now() - start;
}

int main(int argc, char **argv) {
    assert(argc == 2);
    printf("%f\n", strcmp(argv[1], "fork") ? time_calls() : time_fork());
}
