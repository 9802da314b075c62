/* Runs a program and all its children, one stop at a time. */
#include <pinfork.h>
#include <sys/types.h>

/* All of a guest's memory: the manager's part, and the host process that has the rest. */
struct memory {
    struct space *managed;
    pid_t pid;
};

int memory_read(struct memory *memory, uint64_t address, void *bytes, size_t len);
int memory_write(struct memory *memory, uint64_t address, const void *bytes, size_t len);

/* Starts a first process, which inherits the manager's file of `frames`. */
void processes_start(const struct pinfork_sandbox *sandbox, int frames, const char *path, int input, int output);

/* Waits until some process stops, and serves it. Returns 0, or -1 if that one has failed. */
int processes_step(void);

int processes_are_running(void);
const struct pinfork_guest *processes_find_guest(pid_t pid);
void processes_kill(void);
