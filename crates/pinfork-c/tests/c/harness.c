/* What the tests in C share: the toy kernel, and one task whose memory is this process's. */
#include "toy.c"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#ifdef __x86_64__
#define ARCH PINFORK_ARCH_X86_64
#else
#define ARCH PINFORK_ARCH_AARCH64
#endif

#define MUST(condition) \
    do { if (!(condition)) printf("line %d: %s\nmessage: %s\n", __LINE__, #condition, message), exit(1); } while (0)
#define SAYS(call, status, text) MUST((call) == (status) && strstr(message, text))
#define CALL(name, ...) \
    ((struct pinfork_call){.size = sizeof(struct pinfork_call), .arch = ARCH, .number = SYS_##name, .arguments = {__VA_ARGS__}})

static char message[PINFORK_MESSAGE_SIZE];

/* A guest's memory is this process's. */
static int read_own(void *context, uint64_t address, void *bytes, size_t len) { return !address || !memcpy(bytes, (void *)address, len); }
static int write_own(void *context, uint64_t address, const void *bytes, size_t len) { return !address || !memcpy((void *)address, bytes, len); }
static const struct other_memory own_memory = {read_own, write_own};
#define OWN_MEMORY ((uintptr_t)&own_memory)

/* The task has room for two files. */
enum { FIRST_DESCRIPTOR = 3, DESCRIPTORS = 5 };
static struct pinfork_file *files[DESCRIPTORS];
static int closes_on_exec;

static int install(void *context, struct pinfork_file *file, int close_on_exec) {
    for (int descriptor = FIRST_DESCRIPTOR; descriptor < DESCRIPTORS; descriptor++) {
        if (files[descriptor]) continue;
        files[descriptor] = file;
        closes_on_exec = close_on_exec;
        return descriptor;
    }
    return -EMFILE;
}

static struct pinfork_file *find_file(void *context, int descriptor) {
    return (unsigned)descriptor < DESCRIPTORS ? pinfork_file_dup(files[descriptor]) : NULL;
}

static void close_file(void *context, int descriptor) {
    pinfork_file_close(files[descriptor]);
    files[descriptor] = NULL;
}

static struct pinfork_task task = {.size = sizeof task, .pid = 7, .install = install, .file = find_file, .close = close_file};

static struct pinfork_guest *spawn(struct pinfork_sandbox *sandbox, size_t platform) {
    struct pinfork_guest *guest;
    MUST(pinfork_guest_spawn(sandbox, platform, &guest, message) == 0);
    return guest;
}

static struct pinfork_call run(struct pinfork_guest *guest, struct pinfork_call call, int status) {
    MUST(pinfork_guest_syscall(guest, &call, &task, message) == status);
    return call;
}
