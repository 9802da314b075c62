/* A guest's system calls, its page faults and its descriptors. */
#define _GNU_SOURCE
#include "process.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>

#include "manager.h"
#include "must.h"
#include "tracee.h"

/* The host has a guest's other descriptors, so pinfork's files get numbers far above those. */
enum { FIRST_DESCRIPTOR = 900, MAX_FILES = 124, MAX_MAPPINGS = 1024 };
/* In place of a call's result: the host is to run it. */
#define FOR_THE_HOST LONG_MIN

struct process {
    struct tracee tracee;
    struct pinfork_guest *guest;
    struct pinfork_file *files[MAX_FILES];
    struct process *next;
};

static struct process *processes;
static int frames_file;
/* The queues of devices that processes have mapped. They are held until the last one exits. */
static struct pinfork_mapping *mappings[MAX_MAPPINGS];
static int mapping_count;
static char message[PINFORK_MESSAGE_SIZE];

static int checked(int status) {
    if (status < 0) errx(1, "%s", message);
    return status;
}

static struct memory *memory_of(struct process *process) { return pinfork_guest_space(process->guest); }

int memory_read(struct memory *memory, uint64_t address, void *bytes, size_t len) {
    if (is_managed(address)) return space_read(memory->managed, address, bytes, len);
    return tracee_read(memory->pid, address, bytes, len);
}

int memory_write(struct memory *memory, uint64_t address, const void *bytes, size_t len) {
    if (is_managed(address)) return space_write(memory->managed, address, bytes, len);
    return tracee_write(memory->pid, address, bytes, len);
}

/* The file behind a descriptor, if that is one of pinfork's. */
static struct pinfork_file *file_at(struct process *process, int descriptor) {
    if (descriptor < FIRST_DESCRIPTOR || descriptor >= FIRST_DESCRIPTOR + MAX_FILES) return NULL;
    return process->files[descriptor - FIRST_DESCRIPTOR];
}

static int install_file(void *context, struct pinfork_file *file, int close_on_exec) {
    struct process *process = context;
    for (int i = 0; i < MAX_FILES; i++) {
        if (process->files[i]) continue;
        process->files[i] = file;
        return FIRST_DESCRIPTOR + i;
    }
    return -EMFILE;
}

static struct pinfork_file *find_file(void *process, int descriptor) { return pinfork_file_dup(file_at(process, descriptor)); }

static void close_file(void *context, int descriptor) {
    struct process *process = context;
    pinfork_file_close(file_at(process, descriptor));
    process->files[descriptor - FIRST_DESCRIPTOR] = NULL;
}

static struct pinfork_task task_of(struct process *process) {
    return (struct pinfork_task){.size = sizeof(struct pinfork_task),
                                 .context = process,
                                 .pid = process->tracee.pid,
                                 .install = install_file,
                                 .file = find_file,
                                 .close = close_file};
}

static long sys_open(struct process *process, uint64_t address, int flags) {
    static const char folder[] = "/dev/infiniband/";
    char path[PATH_MAX] = {0};
    for (size_t i = 0; i < sizeof path - 1; i++)
        if (memory_read(memory_of(process), address + i, &path[i], 1) || !path[i]) break;
    if (strncmp(path, folder, strlen(folder))) return FOR_THE_HOST;
    struct pinfork_task task = task_of(process);
    return pinfork_guest_open_device(process->guest, path + strlen(folder), flags, &task, NULL);
}

/* libibverbs checks that it has opened the device that it meant to. */
static long sys_fstat(struct process *process, struct pinfork_file *file, uint64_t address) {
    struct pinfork_node node;
    checked(pinfork_file_stat(file, &node, message));
    struct stat stat = {.st_mode = node.mode, .st_rdev = makedev(node.major, node.minor)};
    return memory_write(memory_of(process), address, &stat, sizeof stat);
}

static long sys_mmap(struct process *process, const uint64_t arguments[6]) {
    uint64_t address = arguments[0], len = arguments[1], offset = arguments[5];
    int protection = arguments[2], flags = arguments[3];
    if (!(flags & MAP_ANONYMOUS)) {
        struct pinfork_file *file = file_at(process, arguments[4]);
        if (!file) return -ENOSYS;
        if (mapping_count == MAX_MAPPINGS) return -ENOMEM;
        int device = pinfork_file_mmap(file, flags, offset, &mappings[mapping_count], NULL);
        if (device < 0) return device;
        mapping_count++;
        return tracee_map_file(&process->tracee, device, len, protection, offset);
    }
    if (!(flags & MAP_FIXED)) address = 0;
    if (len == 0 || protection != (PROT_READ | PROT_WRITE) || address % PAGE) return -EINVAL;
    int error = space_map(memory_of(process)->managed, &address, len, flags & MAP_SHARED);
    return error ? error : (long)address;
}

static long own_syscall(struct process *process, uint64_t number, const uint64_t arguments[6]) {
    struct pinfork_file *file = file_at(process, arguments[0]);
    struct space *space = memory_of(process)->managed;
    switch (number) {
    /* What pinfork's files need of a kernel. */
    case SYS_openat:
        return sys_open(process, arguments[1], arguments[2]);
    case SYS_close:
        if (!file) return FOR_THE_HOST;
        close_file(process, arguments[0]);
        return 0;
    case SYS_fstat:
        return file ? sys_fstat(process, file, arguments[1]) : FOR_THE_HOST;
    case SYS_newfstatat:
        return file ? sys_fstat(process, file, arguments[2]) : FOR_THE_HOST;
    case SYS_mmap:
        return sys_mmap(process, arguments);

    /* The rest of the manager's calls. */
    case SYS_munmap:
        return is_managed(arguments[0]) ? space_unmap(space, arguments[0], arguments[1]) : FOR_THE_HOST;
    case SYS_read:
        if (is_managed(arguments[1]) && space_make_writable(space, arguments[1], arguments[2])) return -EFAULT;
        return FOR_THE_HOST;

    /* The host must never change the manager's pages behind its back. */
    case SYS_mprotect:
        return is_managed(arguments[0]) ? -ENOSYS : FOR_THE_HOST;
    case SYS_mremap: case SYS_madvise: case SYS_brk: case SYS_rseq:
    case SYS_clone: case SYS_clone3: case SYS_vfork: case SYS_execve: case SYS_execveat:
        return -ENOSYS;
    default:
        return FOR_THE_HOST;
    }
}

/* A real kernel would run its other guests meanwhile. */
static void sleep_on(struct pinfork_file *file, int64_t timeout_ns) {
    struct pollfd readiness = {checked(pinfork_file_readiness(file, message)), POLLIN};
    struct timespec timeout = {timeout_ns / 1000000000, timeout_ns % 1000000000};
    ppoll(&readiness, 1, timeout_ns < 0 ? NULL : &timeout, NULL);
}

static void serve_call(struct process *process, uint64_t number, const uint64_t arguments[6]) {
    struct pinfork_task task = task_of(process);
    struct pinfork_call call = {.size = sizeof call, .arch = PINFORK_ARCH_X86_64, .number = number};
    memcpy(call.arguments, arguments, sizeof call.arguments);
    int outcome;
    while ((outcome = checked(pinfork_guest_syscall(process->guest, &call, &task, message))) == PINFORK_WAIT)
        sleep_on(file_at(process, arguments[0]), call.timeout_ns);
    long result = outcome == PINFORK_DONE ? call.result : own_syscall(process, number, arguments);
    if (result != FOR_THE_HOST) tracee_answer(&process->tracee, result);
}

/* Brings the host's page tables up to date with the manager's, and lets the guest go on. */
static void resume(struct process *process) {
    struct change change;
    while (space_take_change(memory_of(process)->managed, &change)) {
        int protection = change.is_writable ? PROT_READ | PROT_WRITE : PROT_READ;
        uint64_t arguments[6] = {change.address, change.len, protection, MAP_SHARED | MAP_FIXED, frames_file, change.offset};
        if (tracee_call(&process->tracee, change.is_mapped ? SYS_mmap : SYS_munmap, arguments) < 0)
            errx(1, "the host could not change a guest's mappings");
    }
    tracee_resume(&process->tracee);
}

static struct process *add_process(struct tracee tracee) {
    struct process *process;
    MUST(process = malloc(sizeof *process));
    *process = (struct process){.tracee = tracee, .next = processes};
    return processes = process;
}

static void serve_fork(struct process *parent) {
    struct process *child = add_process(tracee_fork(&parent->tracee));
    checked(pinfork_guest_fork(parent->guest, child->tracee.pid, &child->guest, message));
    for (int i = 0; i < MAX_FILES; i++) child->files[i] = pinfork_file_dup(parent->files[i]);
    resume(child);
}

/* Where the list points at process `pid`, or else its end. */
static struct process **link_to(pid_t pid) {
    struct process **link = &processes;
    while (*link && (*link)->tracee.pid != pid) link = &(*link)->next;
    return link;
}

static void remove_process(struct process *process) {
    *link_to(process->tracee.pid) = process->next;
    for (int i = 0; i < MAX_FILES; i++) pinfork_file_close(process->files[i]);
    pinfork_guest_free(process->guest);
    free(process);
    while (!processes && mapping_count > 0) pinfork_mapping_free(mappings[--mapping_count]);
}

void processes_start(const struct pinfork_sandbox *sandbox, int frames, const char *path, int input, int output) {
    frames_file = frames;
    struct process *process = add_process(tracee_start(path, input, output));
    checked(pinfork_guest_spawn(sandbox, process->tracee.pid, &process->guest, message));
    resume(process);
}

int processes_step(void) {
    int status;
    struct process *process = *link_to(wait(&status));
    if (!process) return -1;
    struct stop stop = tracee_stopped(&process->tracee, status);
    switch (stop.kind) {
    case STOP_FORK:
        serve_fork(process);
        break;
    case STOP_CALL:
        serve_call(process, stop.number, stop.arguments);
        break;
    case STOP_RETURN:
        break;
    case STOP_FAULT:
        /* Pages are always readable, so a fault that can be mended is a store's. */
        if (space_make_writable(memory_of(process)->managed, stop.fault_address, 1)) return -1;
        break;
    case STOP_SIGNAL:
        return -1;
    case STOP_EXIT:
        remove_process(process);
        return stop.exit_status == 0 ? 0 : -1;
    }
    resume(process);
    return 0;
}

int processes_are_running(void) { return processes != NULL; }

const struct pinfork_guest *processes_find_guest(pid_t pid) {
    struct process *process = *link_to(pid);
    return process ? process->guest : NULL;
}

void processes_kill(void) {
    while (processes) {
        tracee_kill(&processes->tracee);
        remove_process(processes);
    }
}
