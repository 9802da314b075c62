/* usage: with_dma_buf COMMAND...      Runs it with a dma-buf of two pages as its standard input. */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/udmabuf.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#define MUST(condition) ((condition) ? (void)0 : err(2, "%s", #condition))

enum { PAGE = 4096 };
static const char TEXT[] = "the second page of a dma-buf";

int main(int argc, char **argv) {
    int memory = memfd_create("pages", MFD_ALLOW_SEALING | MFD_CLOEXEC);
    MUST(!ftruncate(memory, 2 * PAGE) && pwrite(memory, TEXT, sizeof TEXT, PAGE) == sizeof TEXT);
    MUST(!fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK));
    struct udmabuf_create request = {.memfd = memory, .flags = UDMABUF_FLAGS_CLOEXEC, .size = 2 * PAGE};
    int dma_buf = ioctl(open("/dev/udmabuf", O_RDWR | O_CLOEXEC), UDMABUF_CREATE, &request);
    MUST(dma_buf >= 0 && dup2(dma_buf, STDIN_FILENO) == STDIN_FILENO);
    MUST(execvp(argv[1], argv + 1) != -1);
}
