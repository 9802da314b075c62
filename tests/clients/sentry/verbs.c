/* Allocates, forks and waits. Both processes print what libibverbs believes about fork. */
#include <assert.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static void report(const char *who, const char *heap) {
    static const char *const names[] = {[IBV_FORK_DISABLED] = "IBV_FORK_DISABLED",
                                        [IBV_FORK_ENABLED] = "IBV_FORK_ENABLED",
                                        [IBV_FORK_UNNEEDED] = "IBV_FORK_UNNEEDED"};
    printf("%s has %c: %s\n", who, *heap, names[ibv_is_fork_initialized()]);
}

int main(void) {
    int status;
    char *heap = memset(malloc(1 << 20), 'p', 1 << 20);
    pid_t child = fork();
    if (child == 0) {
        report("child", memset(heap, 'c', 1 << 20));
        return 7;
    }
    assert(waitpid(child, &status, 0) == child && WEXITSTATUS(status) == 7);
    report("parent", heap);
}
