/* pinfork-sentry's /dev/dma, as a guest uses it. Each call returns -1 and sets errno if it fails. */
#include <fcntl.h>
#include <stdint.h>
#include <sys/ioctl.h>

enum { DMA_PIN = 0xd001, DMA_UNPIN, DMA_READ, DMA_WRITE };
struct dma_request { uint64_t handle, offset, address, length; };

static inline int dma_open(void) { return open("/dev/dma", O_RDWR); }

/* Pins a range, and returns its handle. */
static inline int dma_pin(int device, void *start, uint64_t length) {
    return ioctl(device, DMA_PIN, &(struct dma_request){0, 0, (uintptr_t)start, length});
}

static inline int dma_unpin(int device, int handle) {
    return ioctl(device, DMA_UNPIN, &(struct dma_request){.handle = handle});
}

/* The device reads pinned memory, and reports what it saw in `seen`. */
static inline int dma_read(int device, int handle, uint64_t offset, void *seen, uint64_t length) {
    return ioctl(device, DMA_READ, &(struct dma_request){handle, offset, (uintptr_t)seen, length});
}

/* The device writes `data` to pinned memory. */
static inline int dma_write(int device, int handle, uint64_t offset, const void *data, uint64_t length) {
    return ioctl(device, DMA_WRITE, &(struct dma_request){handle, offset, (uintptr_t)data, length});
}
