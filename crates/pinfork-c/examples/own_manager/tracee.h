/* A host process under ptrace, as a guest's CPU. Nothing here is about RDMA. */
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

struct tracee {
    pid_t pid;
    /* Whether it has begun a call that has not returned. */
    int is_in_call;
    /* Where its code has a `syscall` instruction. */
    uint64_t syscall_address;
};

/* Why a process has stopped. */
struct stop {
    enum { STOP_FORK, STOP_CALL, STOP_RETURN, STOP_FAULT, STOP_EXIT, STOP_SIGNAL } kind;
    uint64_t number, arguments[6], fault_address;
    int exit_status;
};

/* Starts a program with this input and output, stopped before its first instruction. */
struct tracee tracee_start(const char *path, int input, int output);
/* `status` is what `wait` gave for it. */
struct stop tracee_stopped(struct tracee *tracee, int status);
void tracee_resume(struct tracee *tracee);
void tracee_kill(struct tracee *tracee);

/* Ends the call that it has begun, without the host's running it. */
void tracee_answer(struct tracee *tracee, long result);
/* Answers its `fork`, and returns the child, which is stopped too. */
struct tracee tracee_fork(struct tracee *parent);
/* Has it make a system call of ours. */
long tracee_call(struct tracee *tracee, long number, const uint64_t arguments[6]);
/* Maps a file of ours shared, wherever the host likes. */
long tracee_map_file(struct tracee *tracee, int file, uint64_t len, int protection, uint64_t offset);

/* These return 0 or -EFAULT. */
int tracee_read(pid_t pid, uint64_t address, void *bytes, size_t len);
int tracee_write(pid_t pid, uint64_t address, const void *bytes, size_t len);
