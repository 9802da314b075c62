/* A memory manager with copy-on-write that runs no programs. It is sound unless it is given a flaw. */
#define _GNU_SOURCE
#include <errno.h>
#include <pinfork.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096, MAX_FRAMES = 1 << 17 };

enum flaw {
    SOUND,
    FORK_SHARES_PINNED_PAGES,
    PIN_IS_A_COPY,
    PIN_IS_MISALIGNED,
    REMAP_COPIES_PAGES,
};

struct toy {
    enum flaw flaw;
    /* What pinfork has not given back. */
    int spaces, pins;
    /* The features that it was asked to use. */
    uint32_t requested;
};

/* A space with one of these as its platform has that memory in place of the toy's. */
struct other_memory {
    int (*read)(void *context, uint64_t address, void *bytes, size_t len);
    int (*write)(void *context, uint64_t address, const void *bytes, size_t len);
    void *context;
};

struct frame { int users, pins, is_shared; struct frame *next_free; };
struct page { struct frame *frame; int is_read_only, is_kept_from_children; };
struct space { struct page *pages; size_t count, fork_limit; struct other_memory *other; };
struct pin { char *window; size_t count; struct frame *frames[]; };

/* The frames of all toys. They lie in a file, so that a pin can map them side by side. */
static struct frame frames[MAX_FRAMES], *unused = frames, *freed;
static int memory_file;
static char *memory;

static off_t offset_of(struct frame *frame) { return (frame - frames) * PAGE; }

static char *bytes_of(struct frame *frame) { return memory + offset_of(frame); }

static struct frame *new_frame(const void *contents) {
    struct frame *frame = freed ? freed : unused++;
    if (frame == frames + MAX_FRAMES) abort();
    freed = frame->next_free;
    *frame = (struct frame){.users = 1};
    if (contents) memcpy(bytes_of(frame), contents, PAGE);
    else memset(bytes_of(frame), 0, PAGE);
    return frame;
}

static void free_if_unused(struct frame *frame) {
    if (frame->users || frame->pins) return;
    frame->next_free = freed;
    freed = frame;
}

static void set_frame(struct page *page, struct frame *frame) {
    struct frame *old = page->frame;
    page->frame = frame;
    if (!old) return;
    old->users--;
    free_if_unused(old);
}

static struct frame *own_frame(struct page *page) {
    if (page->frame->users > 1 && !page->frame->is_shared) set_frame(page, new_frame(bytes_of(page->frame)));
    return page->frame;
}

/* Adds empty pages at the end, and returns the first one's number. */
static size_t grow(struct space *space, size_t count) {
    size_t first = space->count;
    space->count += count;
    space->pages = realloc(space->pages, (space->count + 1) * sizeof *space->pages);
    memset(space->pages + first, 0, count * sizeof *space->pages);
    return first;
}

static int allows(struct space *space, uint64_t address, size_t len, int writable) {
    if (address + len < address || address + len > space->count * PAGE) return 0;
    for (size_t page = address / PAGE; page * PAGE < address + len; page++)
        if (!space->pages[page].frame || (writable && space->pages[page].is_read_only)) return 0;
    return 1;
}

/* How many of the bytes from `at` to `end` lie in the page of the first. */
static size_t part(uint64_t at, uint64_t end) { return end - at < PAGE - at % PAGE ? end - at : PAGE - at % PAGE; }

static int toy_new_space(void *context, size_t platform, void **result) {
    struct toy *toy = context;
    struct space *space = *result = malloc(sizeof *space);
    *space = (struct space){.fork_limit = SIZE_MAX, .other = (struct other_memory *)platform};
    toy->spaces++;
    return 0;
}

static void toy_exit(void *context, void *handle) {
    struct toy *toy = context;
    struct space *space = handle;
    for (size_t page = 0; page < space->count; page++) set_frame(&space->pages[page], NULL);
    free(space->pages);
    free(space);
    toy->spaces--;
}

static uint64_t map_file(struct space *space, const char *contents, size_t len, int is_shared) {
    size_t first = grow(space, len / PAGE);
    for (size_t i = 0; i < len / PAGE; i++) {
        space->pages[first + i].frame = new_frame(contents ? contents + i * PAGE : NULL);
        space->pages[first + i].frame->is_shared = is_shared;
    }
    return first * PAGE;
}

static int toy_map(void *toy, void *space, size_t len, uint32_t pages, uint64_t *address) {
    *address = map_file(space, NULL, len, 0);
    return 0;
}

static int toy_load(void *toy, void *handle, uint64_t address, void *bytes, size_t len) {
    struct space *space = handle;
    if (space->other) return space->other->read(space->other->context, address, bytes, len);
    if (!allows(space, address, len, 0)) return -EFAULT;
    for (uint64_t at = address, end = at + len; at < end; at += part(at, end))
        memcpy((char *)bytes + (at - address), bytes_of(space->pages[at / PAGE].frame) + at % PAGE, part(at, end));
    return 0;
}

static int toy_store(void *toy, void *handle, uint64_t address, const void *bytes, size_t len) {
    struct space *space = handle;
    if (space->other) return space->other->write(space->other->context, address, bytes, len);
    if (!allows(space, address, len, 1)) return -EFAULT;
    for (uint64_t at = address, end = at + len; at < end; at += part(at, end))
        memcpy(bytes_of(own_frame(&space->pages[at / PAGE])) + at % PAGE, (const char *)bytes + (at - address), part(at, end));
    return 0;
}

static int toy_pin(void *context, void *handle, uint64_t address, size_t len, int writable, void **bytes, void **result) {
    struct toy *toy = context;
    struct space *space = handle;
    if (!allows(space, address, len, writable)) return -EFAULT;
    size_t count = (address % PAGE + len + PAGE - 1) / PAGE;
    struct pin *pin = *result = malloc(sizeof *pin + count * sizeof *pin->frames);
    pin->count = count;
    pin->window = mmap(NULL, count * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (size_t i = 0; i < count; i++) {
        struct frame *frame = pin->frames[i] = own_frame(&space->pages[address / PAGE + i]);
        char *page = pin->window + i * PAGE;
        frame->pins++;
        if (toy->flaw == PIN_IS_A_COPY) memcpy(page, bytes_of(frame), PAGE);
        else mmap(page, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memory_file, offset_of(frame));
    }
    *bytes = pin->window + address % PAGE + (toy->flaw == PIN_IS_MISALIGNED);
    toy->pins++;
    return 0;
}

static void toy_unpin(void *context, void *handle) {
    struct toy *toy = context;
    struct pin *pin = handle;
    munmap(pin->window, pin->count * PAGE);
    for (size_t i = 0; i < pin->count; i++) {
        pin->frames[i]->pins--;
        free_if_unused(pin->frames[i]);
    }
    free(pin);
    toy->pins--;
}

static int toy_fork(void *context, void *handle, size_t platform, void **result) {
    struct toy *toy = context;
    toy_new_space(toy, platform, result);
    struct space *parent = handle, *child = *result;
    size_t copies = 0;
    grow(child, parent->count);
    for (size_t i = 0; i < parent->count; i++) {
        struct page page = parent->pages[i];
        if (!page.frame || page.is_kept_from_children) continue;
        if (!page.frame->pins || page.frame->is_shared || toy->flaw == FORK_SHARES_PINNED_PAGES) {
            page.frame->users++;
        } else if (copies++ < parent->fork_limit) {
            page.frame = new_frame(bytes_of(page.frame));
        } else {
            toy_exit(toy, child);
            return -ENOMEM;
        }
        child->pages[i] = page;
    }
    return 0;
}

static int toy_replace(void *toy, void *handle, uint64_t address, size_t len) {
    struct space *space = handle;
    for (size_t page = address / PAGE; page < (address + len) / PAGE; page++) {
        set_frame(&space->pages[page], new_frame(NULL));
        space->pages[page] = (struct page){space->pages[page].frame};
    }
    return 0;
}

static uint64_t remap(struct toy *toy, struct space *space, size_t from, size_t count) {
    size_t to = grow(space, count);
    for (size_t i = 0; i < count; i++) {
        struct page *page = &space->pages[to + i];
        *page = space->pages[from + i];
        space->pages[from + i].frame = NULL;
        if (toy->flaw == REMAP_COPIES_PAGES) set_frame(page, new_frame(bytes_of(page->frame)));
    }
    return to * PAGE;
}

static int toy_request(void *context, void *handle, struct pinfork_request *request) {
    struct toy *toy = context;
    struct space *space = handle;
    size_t first = request->address / PAGE, count = request->len / PAGE;
    toy->requested |= request->feature;
    switch (request->feature) {
    case PINFORK_FEATURE_PROTECT:
        for (size_t i = 0; i < count; i++) space->pages[first + i].is_read_only = !request->on;
        return 0;
    case PINFORK_FEATURE_REMAP:
        request->address = remap(toy, space, first, count);
        return 0;
    case PINFORK_FEATURE_GROW:
        request->address = remap(toy, space, first, count);
        map_file(space, NULL, request->new_len - request->len, 0);
        return 0;
    case PINFORK_FEATURE_PROTECT_NONE:
        for (size_t i = 0; i < count; i++) space->pages[first + i].is_read_only = 1;
        return 0;
    case PINFORK_FEATURE_UNMAP:
        for (size_t i = 0; i < count; i++) set_frame(&space->pages[first + i], NULL);
        return 0;
    case PINFORK_FEATURE_DONT_FORK:
        for (size_t i = 0; i < count; i++) space->pages[first + i].is_kept_from_children = request->on;
        return 0;
    case PINFORK_FEATURE_FREE_LAZILY:
        return 0;
    case PINFORK_FEATURE_HEAP:
    case PINFORK_FEATURE_DEVICE_MAPPINGS:
        request->address = map_file(space, NULL, request->len, request->feature == PINFORK_FEATURE_DEVICE_MAPPINGS);
        return 0;
    case PINFORK_FEATURE_KERNEL_STORES:
    case PINFORK_FEATURE_VFORK:
        return toy_store(toy, space, request->address, request->contents, request->len);
    case PINFORK_FEATURE_THREADS:
        if (!request->on) return toy_store(toy, space, request->address, request->contents, request->len);
        /* Its other thread is so slow that the fork begins only when it is waited for. */
        return 0;
    case PINFORK_FEATURE_SHARED_FILES:
    case PINFORK_FEATURE_PRIVATE_FILES:
        request->address = map_file(space, request->contents, request->len, request->feature == PINFORK_FEATURE_SHARED_FILES);
        return 0;
    case PINFORK_FEATURE_MEMORY_LIMIT:
        space->fork_limit = request->on ? request->len : SIZE_MAX;
        return 0;
    default:
        return -ENOSYS;
    }
}

/* The features up to the last, but for fork, which is no request, and for discarding. */
#define TOY_REQUESTS ((2 * PINFORK_FEATURE_VFORK - 1) & ~(PINFORK_FEATURE_FORK | PINFORK_FEATURE_DISCARD))

struct pinfork_kernel toy_kernel(struct toy *toy) {
    if (!memory) {
        size_t size = (size_t)MAX_FRAMES * PAGE;
        memory_file = memfd_create("toy", MFD_CLOEXEC);
        if (ftruncate(memory_file, size) < 0) abort();
        memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, memory_file, 0);
    }
    return (struct pinfork_kernel){
        .size = sizeof(struct pinfork_kernel), .context = toy, .page_sizes = {PAGE},
        .lacks = ~(PINFORK_FEATURE_FORK | TOY_REQUESTS),
        .new_space = toy_new_space, .fork = toy_fork, .exit = toy_exit, .read = toy_load, .write = toy_store,
        .pin = toy_pin, .unpin = toy_unpin,
        .map = toy_map, .load = toy_load, .store = toy_store, .replace = toy_replace, .request = toy_request};
}

/* The same without a fork, which the experiment confirms at once. */
struct pinfork_kernel toy_kernel_without_fork(struct toy *toy) {
    struct pinfork_kernel kernel = toy_kernel(toy);
    kernel.lacks |= PINFORK_FEATURE_FORK;
    kernel.fork = NULL;
    return kernel;
}
