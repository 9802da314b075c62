/* What the build without std imports. */
#include <pinfork.h>
#include <stdlib.h>
#include <time.h>

void *pinfork_allocate(size_t size, size_t alignment) {
    return aligned_alloc(alignment, (size + alignment - 1) & -alignment);
}

void pinfork_free(void *pointer, size_t size, size_t alignment) { free(pointer); }

uint64_t pinfork_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

void pinfork_abort(void) { abort(); }
