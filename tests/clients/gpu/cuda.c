/* A stand-in for libcuda whose GPU is a real host pin: it reaches memory only through io_uring's
 * registered buffers, never by the CPU's address. It is built against the real cuda.h.
 *
 * GPU_REGISTERED and GPU_ALLOCATED say what the driver does with that kind of host memory:
 *   (unset)  leaves it private      shared  maps it shared     absent  leaves it out of a child
 *   wiped    gives a child zeros    stale   has a fork move the parent off the pinned pages
 *   blind    pins other pages       fails   refuses it
 * It exits with 99 if a forked child calls it, or if a call has no current context.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <liburing.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define SLOTS 16
/* The GPU's addresses are no CPU's, and are aligned only as well as CUDA promises. */
#define BASE(slot) ((1ull << 60) + ((CUdeviceptr)(slot) << 40) + 256)
#define SLOT(address) ((address) >> 40 & 0xff)

static struct block {
    char *host;
    size_t size;
    int file, is_stale;
    struct io_uring ring;
} blocks[SLOTS];
static pid_t owner;
static __thread int depth;
static int held;

static void must(int condition, const char *what) {
    if (!condition) fprintf(stderr, "stand-in: %s\n", what), _exit(99);
}

void stand_in_check_owner(void) { must(getpid() == owner, "called from a forked child"); }
int stand_in_has_context(void) { return depth > 0; }
static void enter(void) { stand_in_check_owner(), must(depth > 0, "no current context"); }

/* Counts contexts, memory, pins and mappings, and says at exit if any is left. */
void stand_in_hold(int change) { __atomic_add_fetch(&held, change, __ATOMIC_RELAXED); }
__attribute__((destructor)) static void check_leaks(void) { must(getpid() != owner || !held, "leak"); }

static int is(const char *variable, const char *value) {
    return getenv(variable) && !strcmp(getenv(variable), value);
}

static void *map(void *at, size_t size, int flags, int file) {
    void *pages = mmap(at, size, PROT_READ | PROT_WRITE, flags | (file < 0 ? MAP_ANONYMOUS : 0), file, 0);
    must(pages != MAP_FAILED, "mmap");
    return pages;
}

static void replace_pages(struct block *block) {
    char *copy = memcpy(map(NULL, block->size, MAP_PRIVATE, -1), block->host, block->size);
    mremap(copy, block->size, block->size, MREMAP_MAYMOVE | MREMAP_FIXED, block->host);
}

static void after_fork(void) {
    for (int slot = 0; slot < SLOTS; slot++)
        if (blocks[slot].host && blocks[slot].is_stale) replace_pages(&blocks[slot]);
}

static int pin(char *host, size_t size, int file) {
    int slot = 0;
    while (blocks[slot].host) must(++slot < SLOTS, "too many blocks");
    struct block *block = &blocks[slot];
    *block = (struct block){host, size, file};
    must(!io_uring_queue_init(1, &block->ring, 0), "io_uring_setup");
    must(!io_uring_register_buffers(&block->ring, &(struct iovec){host, size}, 1), "pinning");
    stand_in_hold(1);
    return slot;
}

static struct block *find(void *host) {
    for (int slot = 0; slot < SLOTS; slot++)
        if (blocks[slot].host == host) return &blocks[slot];
    return must(0, "unknown memory"), NULL;
}

static CUresult release(struct block *block, int unmap) {
    enter();
    io_uring_unregister_buffers(&block->ring);
    io_uring_queue_exit(&block->ring);
    if (unmap) munmap(block->host, block->size);
    if (block->file >= 0) close(block->file);
    block->host = NULL;
    stand_in_hold(-1);
    return CUDA_SUCCESS;
}

static CUresult lock_pages(const char *variable, char *host, size_t size) {
    enter();
    if (is(variable, "fails")) return CUDA_ERROR_OUT_OF_MEMORY;
    if (is(variable, "shared")) map(host, size, MAP_SHARED | MAP_FIXED, -1);
    if (is(variable, "absent")) madvise(host, size, MADV_DONTFORK);
    if (is(variable, "wiped")) madvise(host, size, MADV_WIPEONFORK);
    struct block *block = &blocks[pin(host, size, -1)];
    if (is(variable, "blind")) replace_pages(block);
    block->is_stale = is(variable, "stale");
    return CUDA_SUCCESS;
}

/* Moves bytes between the pinned pages and a buffer, by way of a file. */
static CUresult dma(CUdeviceptr address, void *bytes, size_t size, int is_store) {
    enter();
    struct block *block = &blocks[SLOT(address) % SLOTS];
    size_t offset = address - BASE(SLOT(address));
    if (!block->host || offset + size > block->size) return CUDA_ERROR_INVALID_VALUE;
    int file = memfd_create("dma", 0);
    struct io_uring_sqe *request = io_uring_get_sqe(&block->ring);
    struct io_uring_cqe *result;
    if (is_store) must(pwrite(file, bytes, size, 0) == size, "pwrite");
    (is_store ? io_uring_prep_read_fixed(request, file, block->host + offset, size, 0, 0)
              : io_uring_prep_write_fixed(request, file, block->host + offset, size, 0, 0));
    io_uring_submit(&block->ring);
    while (io_uring_wait_cqe(&block->ring, &result)) {}
    must(result->res == size, "DMA");
    io_uring_cqe_seen(&block->ring, result);
    if (!is_store) must(pread(file, bytes, size, 0) == size, "pread");
    close(file);
    return CUDA_SUCCESS;
}

/* The file behind device memory, in which the GPU's pages line up with the file's. */
int stand_in_file(CUdeviceptr address, off_t *offset) {
    *offset = address - BASE(SLOT(address)) + 256;
    return blocks[SLOT(address) % SLOTS].file;
}

CUresult cuInit(unsigned flags) {
    if (!owner) owner = getpid(), pthread_atfork(NULL, after_fork, NULL);
    return is("CUDA_VISIBLE_DEVICES", "") ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : NULL;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) { return (*device = ordinal) ? CUDA_ERROR_INVALID_DEVICE : 0; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { return snprintf(name, size, "Stand-in"), 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return stand_in_hold(1), 0; }
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return stand_in_check_owner(), stand_in_hold(-1), 0; }
CUresult cuCtxPushCurrent(CUcontext context) { return stand_in_check_owner(), depth++, 0; }
CUresult cuCtxPopCurrent(CUcontext *context) { return enter(), depth--, 0; }
CUresult cuCtxSynchronize(void) { return enter(), 0; }
CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute name, CUdeviceptr address) { return enter(), 0; }

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    enter();
    if (size > 1 << 26) return CUDA_ERROR_OUT_OF_MEMORY;
    int file = memfd_create("gpu", 0);
    must(!ftruncate(file, size + 256), "ftruncate");
    char *host = memset(map(NULL, size + 256, MAP_SHARED, file), 0xdd, size + 256);
    *address = BASE(pin(host + 256, size, file));
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    struct block *block = &blocks[SLOT(address)];
    munmap(block->host - 256, block->size + 256);
    return release(block, 0);
}

CUresult cuMemHostAlloc(void **host, size_t size, unsigned flags) {
    if (size > 1 << 26) return CUDA_ERROR_OUT_OF_MEMORY;
    *host = memset(map(NULL, size, MAP_PRIVATE, -1), 0xdd, size);
    return lock_pages("GPU_ALLOCATED", *host, size);
}

CUresult cuMemFreeHost(void *host) { return release(find(host), 1); }
CUresult cuMemHostRegister(void *host, size_t size, unsigned flags) { return lock_pages("GPU_REGISTERED", host, size); }

CUresult cuMemHostUnregister(void *host) {
    replace_pages(find(host));
    return release(find(host), 0);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *host, unsigned flags) {
    return enter(), *address = BASE(find(host) - blocks), 0;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) { return dma(to, (void *)from, size, 1); }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) { return dma(from, to, size, 0); }

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) {
    void *bytes = malloc(size);
    CUresult result = dma(from, bytes, size, 0) ?: dma(to, bytes, size, 1);
    return free(bytes), result;
}
