/* Registers a buffer, connects two queue pairs, forks and transfers. Exits with 1 if the device and
   the parent have come apart. */
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "loopback.h"
#include "report.h"

enum { SIZE = 64 };

int main(void) {
    /* The other end of each transfer is shared memory, which no kind of fork can move. */
    char *remote = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    /* Not on the heap: a child that stored to this page first would take the copy, and hide the bug. */
    char *buffer = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    strcpy(buffer, "before fork");
    struct loopback loop = open_loopback();
    struct ibv_mr *buffer_mr = register_memory(&loop, buffer, SIZE), *remote_mr = register_memory(&loop, remote, SIZE);
    int done[2], status;
    MUST(!pipe(done));

    if (fork() == 0) {
        MUST(!close(done[1]) && !read(done[0], &status, 1));
        return report("child", buffer, "before fork");
    }
    strcpy(buffer, "from the parent");
    start_copy(&loop, buffer_mr, remote_mr);
    finish_copy(&loop);
    int stale = report("device", remote, "from the parent");

    strcpy(remote, "from the device");
    start_copy(&loop, remote_mr, buffer_mr);
    finish_copy(&loop);
    stale |= report("parent", buffer, "from the device");
    MUST(!close(done[1]) && wait(&status) > 0);
    return stale || status;
}
