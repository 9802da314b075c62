/* A job with one of the troubles that users have reported. It registers memory on the first device
 * and forks. Then it prints its process id and what happened, and waits for the end of its input.
 *
 * usage: sick_job [fork-init] [huge] [part]
 *   fork-init  calls ibv_fork_init, as NCCL does
 *   huge       has its 12 MiB in private hugetlb pages
 *   part       registers only the first MiB
 */
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MIB = 1 << 20, SIZE = 12 * MIB };

static int has(char **words, const char *word) {
    while (*++words)
        if (!strcmp(*words, word)) return 1;
    return 0;
}

static void report(const char *what, const char *outcome) {
    printf("%d %s: %s\n", getpid(), what, outcome);
    fflush(stdout);
}

static void register_and_fork(struct ibv_pd *pd, char *memory, size_t registered) {
    if (!ibv_reg_mr(pd, memory, registered, IBV_ACCESS_LOCAL_WRITE)) return report("ibv_reg_mr", strerror(errno));
    pid_t child = fork();
    if (child < 0) return report("fork", strerror(errno));
    if (child == 0) _exit(*(volatile char *)memory);
    int status;
    waitpid(child, &status, 0);
    report("child", WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "fine");
}

int main(int argc, char **argv) {
    if (has(argv, "fork-init")) ibv_fork_init();
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context = devices && *devices ? ibv_open_device(*devices) : NULL;
    struct ibv_pd *pd = context ? ibv_alloc_pd(context) : NULL;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (has(argv, "huge") ? MAP_HUGETLB : 0);
    char *memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (!pd || memory == MAP_FAILED) return report("setting up", strerror(errno)), 2;
    register_and_fork(pd, memory, has(argv, "part") ? MIB : SIZE);
    while (getchar() != EOF) {}
}
