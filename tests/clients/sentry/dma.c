/* Pins a buffer, forks and does DMA. Exits with 1 if the device and the parent have come apart. */
#include <err.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "dma.h"
#include "report.h"

enum { SIZE = 64 };

int main(void) {
    volatile int *done = mmap(NULL, sizeof *done, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    char *buffer = malloc(SIZE), seen[SIZE];
    strcpy(buffer, "before fork");
    int device = dma_open(), pin = dma_pin(device, buffer, SIZE), status;
    if (pin < 0) err(2, "cannot pin");

    if (fork() == 0) {
        while (!*done) {}
        return report("child", buffer, "before fork");
    }
    strcpy(buffer, "from the parent");
    if (dma_read(device, pin, 0, seen, SIZE)) err(2, "cannot read");
    int stale = report("device", seen, "from the parent");
    if (dma_write(device, pin, 0, "from the device", 16)) err(2, "cannot write");
    stale |= report("parent", buffer, "from the device");
    *done = 1;
    if (wait(&status) < 0 || dma_unpin(device, pin)) err(2, "cannot finish");
    return stale || status;
}
