/* The two ways in which libibverbs' own fork safety, MADV_DONTFORK, goes wrong. No device is needed:
 * ibv_dontfork_range is what ibv_reg_mr calls.
 *
 * usage: fork_safety scatter    registers every other page, and has a child read the buffer
 *        fork_safety race       forks while another thread registers, and has each child register
 */
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

int ibv_dontfork_range(void *base, size_t size);
int ibv_dofork_range(void *base, size_t size);

static size_t page;

static char *map_pages(size_t pages) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *memory = mmap(NULL, pages * page, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (memory == MAP_FAILED) perror("mmap"), exit(2);
    return memory;
}

static pid_t fork_or_exit(void) {
    pid_t pid = fork();
    if (pid < 0) perror("fork"), exit(2);
    return pid;
}

static int scatter(void) {
    /* 40,000 is enough against the kernel's default. Some distributions raise it. */
    long limit = 0, ranges = 40000, done = 0;
    FILE *file = fopen("/proc/sys/vm/max_map_count", "r");
    if (!file || fscanf(file, "%ld", &limit) != 1) return perror("max_map_count"), 2;
    if (limit / 2 >= ranges) ranges = limit / 2 + 1;

    char *buffer = map_pages(2 * ranges);
    buffer[0] = 42;
    while (done < ranges && ibv_dontfork_range(buffer + 2 * done * page, page) == 0) done++;
    if (done < ranges) printf("%s after %ld ranges\n", strerror(errno), done);
    else puts("all ranges registered");

    /* Gives fork and stdio a few mappings to work with. */
    for (long i = 1; i <= 8; i++) ibv_dofork_range(buffer + 2 * i * page, page);
    pid_t child = fork_or_exit();
    if (child == 0) {
        prctl(PR_SET_DUMPABLE, 0);
        _exit(*(volatile char *)buffer != 42);
    }
    int status;
    waitpid(child, &status, 0);
    puts(status == 0 ? "the child read the buffer" : strsignal(WTERMSIG(status)));
    return 0;
}

static pthread_barrier_t started;

static void *register_forever(void *buffer) {
    pthread_barrier_wait(&started);
    for (;;) {
        ibv_dontfork_range(buffer, page);
        ibv_dofork_range(buffer, page);
    }
    return NULL;
}

/* The child has one thread and waits for nothing but the lock, so once asleep it never wakes. */
static int hangs(pid_t child) {
    char path[64], state = 0;
    snprintf(path, sizeof path, "/proc/%d/stat", child);
    while (waitpid(child, NULL, WNOHANG) == 0) {
        FILE *file = fopen(path, "r");
        if (!file || fscanf(file, "%*d %*s %c", &state) != 1) perror(path), exit(2);
        fclose(file);
        if (state == 'S') {
            kill(child, SIGKILL);
            waitpid(child, NULL, 0);
            return 1;
        }
        usleep(200);
    }
    return 0;
}

static int race(void) {
    enum { CHILDREN = 200 };
    char *buffer = map_pages(4);
    pthread_t thread;
    pthread_barrier_init(&started, NULL, 2);
    if (pthread_create(&thread, NULL, register_forever, buffer)) return 2;
    pthread_barrier_wait(&started);
    int hung = 0;
    for (int i = 0; i < CHILDREN; i++) {
        pid_t child = fork_or_exit();
        if (child == 0) _exit(ibv_dontfork_range(buffer + 2 * page, page));
        hung += hangs(child);
    }
    printf("%d of %d children hung\n", hung, CHILDREN);
    return 0;
}

int main(int argc, char **argv) {
    page = sysconf(_SC_PAGESIZE);
    setvbuf(stdout, NULL, _IONBF, 0);
    if ((errno = ibv_fork_init())) return perror("ibv_fork_init"), 2;
    if (argc == 2 && !strcmp(argv[1], "scatter")) return scatter();
    if (argc == 2 && !strcmp(argv[1], "race")) return race();
    return fputs("usage: fork_safety scatter|race\n", stderr), 2;
}
