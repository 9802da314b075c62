/* Eight threads register, store and transfer, while the first thread forks. Exits with 1 at a wrong byte.
 *
 * usage: racing_threads FORKS
 * The device is pinfork-sentry's /dev/dma, or with -DVERBS the first RDMA device.
 */
#include <err.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 8, SIZE = 3 * 4096 };

static char *map(int sharing) { return mmap(NULL, SIZE, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0); }

/* A device copies between a pinned buffer and `remote`, which no kind of fork can move. */
#ifdef VERBS
#include "loopback.h"

struct device { char *remote; struct loopback loop; struct ibv_mr *remote_mr, *pinned; };

static void open_device(struct device *device) {
    device->loop = open_loopback();
    device->remote_mr = register_memory(&device->loop, device->remote, SIZE);
}
static void pin(struct device *device, char *buffer) { device->pinned = register_memory(&device->loop, buffer, SIZE); }
static void unpin(struct device *device) { MUST_BE_0(ibv_dereg_mr(device->pinned)); }
static void device_reads(struct device *device) {
    start_copy(&device->loop, device->pinned, device->remote_mr);
    finish_copy(&device->loop);
}
static void device_writes(struct device *device) {
    start_copy(&device->loop, device->remote_mr, device->pinned);
    finish_copy(&device->loop);
}
#else
#include "dma.h"

#define MUST(condition) ((condition) ? (void)0 : err(2, "%s", #condition))

struct device { char *remote; int file, pinned; };

static void open_device(struct device *device) { MUST((device->file = dma_open()) >= 0); }
static void pin(struct device *device, char *buffer) { MUST((device->pinned = dma_pin(device->file, buffer, SIZE)) > 0); }
static void unpin(struct device *device) { MUST(!dma_unpin(device->file, device->pinned)); }
static void device_reads(struct device *device) { MUST(!dma_read(device->file, device->pinned, 0, device->remote, SIZE)); }
static void device_writes(struct device *device) { MUST(!dma_write(device->file, device->pinned, 0, device->remote, SIZE)); }
#endif

static char *buffers[THREADS];
static atomic_int is_over, working;
static atomic_long rounds;

static void expect(const char *who, const volatile char *bytes, char value) {
    for (int i = 0; i < SIZE; i++) {
        if (bytes[i] == value) continue;
        dprintf(1, "%s sees %d for %d at byte %d: STALE\n", who, bytes[i], value, i);
        _exit(1);
    }
}

static void *work(void *buffer) {
    struct device device = {.remote = map(MAP_SHARED)};
    open_device(&device);
    for (int round = 0; !is_over; round++) {
        char before = round % 40 * 3, stored = before + 1, sent = before + 2;
        memset(buffer, before, SIZE);
        pin(&device, buffer);
        device_reads(&device);
        expect("the device", device.remote, before);
        memset(buffer, stored, SIZE);
        device_reads(&device);
        expect("the device", device.remote, stored);
        memset(device.remote, sent, SIZE);
        device_writes(&device);
        expect("the parent", buffer, sent);
        unpin(&device);
        working += round == 0;
        rounds++;
    }
    return NULL;
}

/* Nothing that the parent or the device does after the fork may reach the child, nor the other way. */
static void be_a_child(void) {
    static char first_seen[THREADS][SIZE];
    for (int i = 0; i < THREADS; i++) memcpy(first_seen[i], buffers[i], SIZE);
    sched_yield();
    for (int i = 0; i < THREADS; i++) {
        if (memcmp(first_seen[i], buffers[i], SIZE)) dprintf(1, "a child's memory has changed: STALE\n"), _exit(1);
        memset(buffers[i], -1, SIZE);
    }
    _exit(0);
}

int main(int argc, char **argv) {
    if (argc != 2) errx(2, "usage: racing_threads FORKS");
    pthread_t threads[THREADS];
    int forks = atoi(argv[1]), status;
    for (int i = 0; i < THREADS; i++) MUST(!pthread_create(&threads[i], NULL, work, buffers[i] = map(MAP_PRIVATE)));
    while (working < THREADS) usleep(1000);
    long rounds_before = rounds;
    for (int i = 0; i < forks; i++) {
        pid_t child = fork();
        if (child == 0) be_a_child();
        MUST(child > 0 && waitpid(child, &status, 0) == child);
        if (status) return 1;
    }
    is_over = 1;
    for (int i = 0; i < THREADS; i++) MUST(!pthread_join(threads[i], NULL));
    if (rounds < rounds_before + 2 * THREADS) errx(2, "the threads did not run while the forks did");
    printf("no wrong byte in %d forks\n", forks);
}
