/* A stand-in for libgdrapi, over the device memory of cuda.c. With -DOLD it lacks what came in 2.5.
 *
 * GDR_OPEN, GDR_PIN_V2, GDR_PIN and GDR_MAP give the errno with which that call fails.
 * GDR_FORCE_PCIE=1 has the driver support that flag; otherwise the library drops it in silence.
 * GDR_DMA_BUF=1 is the backend of 2.6 that has no gdrdrv. It always claims that flag, its pins need the
 * memory's context to be current, and they fail with CUDA's codes too.
 * GDR_INHERITED=1 lets a child keep the mapping. Each pin is reported on standard error.
 */
#include <dlfcn.h>
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef struct connection *gdr_t;
typedef struct { unsigned long address; } gdr_mh_t;
typedef enum { GDR_ATTR_SUPPORT_PIN_FLAG_FORCE_PCIE = 2, GDR_ATTR_USING_DMA_BUF_MMAP } gdr_attr_t;
enum { GDR_PIN_FLAG_DEFAULT, GDR_PIN_FLAG_FORCE_PCIE };
enum { CUDA_ERROR_INVALID_CONTEXT = 201, CUDA_ERROR_NOT_SUPPORTED = 801 };

static void (*stand_in_check_owner)(void), (*stand_in_hold)(int change);
static int (*stand_in_file)(unsigned long long address, off_t *offset), (*stand_in_has_context)(void);

__attribute__((constructor)) static void find_cuda(void) {
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    stand_in_check_owner = dlsym(cuda, "stand_in_check_owner");
    stand_in_hold = dlsym(cuda, "stand_in_hold");
    stand_in_file = dlsym(cuda, "stand_in_file");
    stand_in_has_context = dlsym(cuda, "stand_in_has_context");
}

static int setting(const char *name) { return stand_in_check_owner(), atoi(getenv(name) ?: "0"); }
static int let_go(void) { return stand_in_check_owner(), stand_in_hold(-1), 0; }

static int pin(const char *call, unsigned long address, size_t size, unsigned flags, gdr_mh_t *handle) {
    fprintf(stderr, "%s flags=%u\n", call, flags);
    if (!size || (address | size) % 65536) return EINVAL;
    if (setting("GDR_DMA_BUF") && !stand_in_has_context()) return CUDA_ERROR_INVALID_CONTEXT;
    if (setting(call)) return setting(call);
    return handle->address = address, stand_in_hold(1), 0;
}

gdr_t gdr_open(void) { return setting("GDR_OPEN") ? NULL : (stand_in_hold(1), (gdr_t)8); }
int gdr_close(gdr_t gdr) { return let_go(); }
int gdr_unpin_buffer(gdr_t gdr, gdr_mh_t handle) { return let_go(); }

int gdr_pin_buffer(gdr_t gdr, unsigned long address, size_t size, uint64_t token, uint32_t space, gdr_mh_t *handle) {
    return pin("GDR_PIN", address, size, 0, handle);
}

#ifndef OLD
int gdr_pin_buffer_v2(gdr_t gdr, unsigned long address, size_t size, uint32_t flags, gdr_mh_t *handle) {
    if (setting("GDR_DMA_BUF") && flags && !setting("GDR_FORCE_PCIE")) return CUDA_ERROR_NOT_SUPPORTED;
    return pin("GDR_PIN_V2", address, size, setting("GDR_FORCE_PCIE") ? flags : 0, handle);
}

int gdr_get_attribute(gdr_t gdr, gdr_attr_t attribute, int *value) {
    *value = setting("GDR_DMA_BUF") || (attribute == GDR_ATTR_SUPPORT_PIN_FLAG_FORCE_PCIE && setting("GDR_FORCE_PCIE"));
    return 0;
}
#endif

int gdr_map(gdr_t gdr, gdr_mh_t handle, void **mapped, size_t size) {
    if (setting("GDR_MAP")) return setting("GDR_MAP");
    off_t offset;
    int file = stand_in_file(handle.address, &offset);
    *mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, offset);
    if (*mapped == MAP_FAILED) return errno;
    if (!setting("GDR_INHERITED")) madvise(*mapped, size, MADV_DONTFORK);
    return stand_in_hold(1), 0;
}

int gdr_unmap(gdr_t gdr, gdr_mh_t handle, void *mapped, size_t size) { return munmap(mapped, size) ?: let_go(); }

int gdr_copy_to_mapping(gdr_mh_t handle, void *mapped, const void *from, size_t size) {
    return stand_in_check_owner(), memcpy(mapped, from, size), 0;
}

int gdr_copy_from_mapping(gdr_mh_t handle, void *to, const void *mapped, size_t size) {
    return stand_in_check_owner(), memcpy(to, mapped, size), 0;
}
