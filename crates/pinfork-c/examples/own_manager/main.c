/* A sandbox kernel with a memory manager of its own, whose guests use the host's RDMA cards.
 *
 *   cc *.c $(pkg-config --cflags --libs pinfork) -o own_manager
 *   ./own_manager [--broken-pin] PROGRAM...
 *
 * It runs each program in turn. With --broken-pin its fork overlooks pins, so they hear 0.
 *
 *   manager.c  frames, page tables, copy-on-write, and a pin that fork respects
 *   main.c     that manager as a pinfork_kernel, with its experiment
 *   process.c  a guest's system calls, of which pinfork takes some
 *   tracee.c   ptrace, which stands for whatever runs your guests
 *
 * It is a lesson, and confines nothing. It runs static programs on x86-64, with one thread and no
 * signals. The manager has all that they mmap or malloc. Their stack and static data are the
 * host's, and cannot be registered.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pinfork.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "manager.h"
#include "must.h"
#include "process.h"

static int frames_file;
/* Our ends of the probe guest's pipes. */
static int probe_input, probe_output;

static struct memory *new_memory(struct space *managed, pid_t pid) {
    struct memory *memory;
    MUST(memory = malloc(sizeof *memory));
    *memory = (struct memory){managed, pid};
    return memory;
}

static int on_new_space(void *context, size_t pid, void **space) {
    *space = new_memory(space_new(), pid);
    return 0;
}

static int on_fork(void *context, void *space, size_t pid, void **child) {
    struct memory *parent = space;
    *child = new_memory(space_fork(parent->managed), pid);
    return 0;
}

static void on_exit_of(void *context, void *space) {
    struct memory *memory = space;
    space_free(memory->managed);
    free(memory);
}

static int on_read(void *context, void *space, uint64_t address, void *bytes, size_t len) {
    return memory_read(space, address, bytes, len);
}

static int on_write(void *context, void *space, uint64_t address, const void *bytes, size_t len) {
    return memory_write(space, address, bytes, len);
}

/* Both the experiment and a guest's ibv_reg_mr come here. Every page of ours may be written. */
static int on_pin(void *context, void *space, uint64_t address, size_t len, int writable, void **bytes, void **handle) {
    struct memory *memory = space;
    struct pin *pin = NULL;
    int error = space_pin(memory->managed, address, len, bytes, &pin);
    *handle = pin;
    return error;
}

static void on_unpin(void *context, void *pin) { pin_release(pin); }

/* The experiment's program runs like any other. */
static int on_launch(void *context, const struct pinfork_sandbox *sandbox, const void *program, size_t len) {
    int file, input[2], output[2];
    MUST((file = memfd_create("probe", MFD_CLOEXEC)) >= 0);
    MUST(write(file, program, len) == (ssize_t)len);
    MUST(pipe2(input, O_CLOEXEC) == 0 && pipe2(output, O_CLOEXEC) == 0);
    probe_input = input[1];
    probe_output = output[0];
    MUST(fcntl(probe_output, F_SETFL, O_NONBLOCK) == 0);

    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    processes_start(sandbox, frames_file, path, input[0], output[1]);
    close(file);
    close(input[0]);
    close(output[1]);
    return 0;
}

/* This kernel has one thread, so it serves the guest until the reply has come. */
static int on_exchange(void *context, const void *request, size_t request_len, void *reply, size_t reply_len) {
    if (write(probe_input, request, request_len) != (ssize_t)request_len) return -EPIPE;
    for (size_t done = 0; done < reply_len;) {
        ssize_t len = read(probe_output, (char *)reply + done, reply_len - done);
        if (len > 0) done += len;
        else if (len == 0 || processes_step() < 0) return -EPIPE;
    }
    return 0;
}

static const struct pinfork_guest *on_guest(void *context, uint32_t pid) { return processes_find_guest(pid); }

static void on_kill(void *context) {
    processes_kill();
    close(probe_input);
    close(probe_output);
}

static const struct pinfork_kernel kernel = {
    .size = sizeof kernel,
    .page_sizes = {[PINFORK_PAGES_BASE] = PAGE},
    /* The host maps a device's queues, so the manager's fork never meets such a mapping. */
    .lacks = ~(PINFORK_FEATURE_FORK | PINFORK_FEATURE_UNMAP | PINFORK_FEATURE_KERNEL_STORES),
    .new_space = on_new_space,
    .fork = on_fork,
    .exit = on_exit_of,
    .read = on_read,
    .write = on_write,
    .pin = on_pin,
    .unpin = on_unpin,
    .launch = on_launch,
    .exchange = on_exchange,
    .guest = on_guest,
    .kill = on_kill,
};

int main(int argc, char **argv) {
    int has_broken_pin = argc > 1 && strcmp(argv[1], "--broken-pin") == 0;
    frames_file = manager_start(has_broken_pin);

    char message[PINFORK_MESSAGE_SIZE];
    struct pinfork_devices devices = {.size = sizeof devices, .source = PINFORK_DEVICES_HOST};
    struct pinfork_sandbox *sandbox;
    if (pinfork_sandbox_new(&kernel, &devices, &sandbox, message) < 0) errx(1, "%s", message);
    if (pinfork_sandbox_copy_on_fork(sandbox, message) == 1) warnx("COPY_ON_FORK=1");
    else warnx("COPY_ON_FORK=0, because %s", message);

    for (int i = 1 + has_broken_pin; i < argc; i++) {
        processes_start(sandbox, frames_file, argv[i], STDIN_FILENO, STDOUT_FILENO);
        while (processes_are_running())
            if (processes_step() < 0) errx(1, "%s failed", argv[i]);
    }
    pinfork_sandbox_free(sandbox);
}
