/* A memory manager with copy-on-write, whose fork copies pinned pages unless it is told not to. */
#include <errno.h>
#include <pinfork.h>
#include <stdlib.h>
#include <string.h>

enum { PAGE = 64 };

struct toy { int copies_pinned_pages; };
struct frame { int users, pins, shared; char bytes[PAGE]; };
struct space { struct frame **pages; size_t count, limit; };
struct pin { size_t start, count; struct frame *frames[]; };

static struct frame *new_frame(const void *bytes) {
    struct frame *frame = calloc(1, sizeof *frame);
    if (bytes) memcpy(frame->bytes, bytes, PAGE);
    frame->users = 1;
    return frame;
}

static void free_if_unused(struct frame *frame) {
    if (!frame->users && !frame->pins) free(frame);
}

static void set_page(struct space *space, size_t page, struct frame *frame) {
    struct frame *old = space->pages[page];
    space->pages[page] = frame;
    if (old) old->users--, free_if_unused(old);
}

static struct frame *own_frame(struct space *space, size_t page) {
    struct frame *frame = space->pages[page];
    if (frame->users > 1 && !frame->shared) set_page(space, page, new_frame(frame->bytes));
    return space->pages[page];
}

static size_t grow(struct space *space, size_t count) {
    space->pages = realloc(space->pages, (space->count + count + 1) * sizeof *space->pages);
    memset(space->pages + space->count, 0, count * sizeof *space->pages);
    return (space->count += count) - count;
}

/* How many of the bytes from `at` to `end` lie in the page of the first. */
static size_t part(size_t at, size_t end) { return end - at < PAGE - at % PAGE ? end - at : PAGE - at % PAGE; }

static int toy_new_space(void *toy, void **space) {
    *space = calloc(1, sizeof(struct space));
    ((struct space *)*space)->limit = SIZE_MAX;
    return 0;
}

static int toy_exit(void *toy, void *handle) {
    struct space *space = handle;
    for (size_t page = 0; page < space->count; page++) set_page(space, page, NULL);
    free(space->pages), free(space);
    return 0;
}

static int toy_map_file(void *toy, void *handle, const void *contents, size_t len, int shared, uint64_t *address) {
    struct space *space = handle;
    size_t first = grow(space, len / PAGE);
    for (size_t i = 0; i < len / PAGE; i++)
        (space->pages[first + i] = new_frame(contents ? (const char *)contents + i * PAGE : NULL))->shared = shared;
    *address = first * PAGE;
    return 0;
}

static int toy_map(void *toy, void *space, size_t len, uint32_t pages, uint64_t *address) {
    return toy_map_file(toy, space, NULL, len, 0, address);
}

static int toy_load(void *toy, void *space, uint64_t address, void *bytes, size_t len) {
    for (size_t at = address, end = at + len; at < end; at += part(at, end))
        memcpy((char *)bytes + (at - address), ((struct space *)space)->pages[at / PAGE]->bytes + at % PAGE, part(at, end));
    return 0;
}

static int toy_store(void *toy, void *space, uint64_t address, const void *bytes, size_t len) {
    for (size_t at = address, end = at + len; at < end; at += part(at, end))
        memcpy(own_frame(space, at / PAGE)->bytes + at % PAGE, (const char *)bytes + (at - address), part(at, end));
    return 0;
}

static int toy_pin(void *toy, void *space, uint64_t address, size_t len, int writable, void **handle) {
    size_t count = (address % PAGE + len + PAGE - 1) / PAGE;
    struct pin *pin = *handle = malloc(sizeof *pin + count * sizeof *pin->frames);
    pin->start = address % PAGE, pin->count = count;
    for (size_t i = 0; i < count; i++) (pin->frames[i] = own_frame(space, address / PAGE + i))->pins++;
    return 0;
}

static int toy_unpin(void *toy, void *handle) {
    struct pin *pin = handle;
    for (size_t i = 0; i < pin->count; i++) pin->frames[i]->pins--, free_if_unused(pin->frames[i]);
    free(pin);
    return 0;
}

static int toy_device_read(void *toy, void *handle, size_t offset, void *bytes, size_t len) {
    struct pin *pin = handle;
    return toy_load(toy, &(struct space){pin->frames}, pin->start + offset, bytes, len);
}

static int toy_device_write(void *toy, void *handle, size_t offset, const void *bytes, size_t len) {
    struct pin *pin = handle;
    for (size_t start = pin->start + offset, at = start, end = at + len; at < end; at += part(at, end))
        memcpy(pin->frames[at / PAGE]->bytes + at % PAGE, (const char *)bytes + (at - start), part(at, end));
    return 0;
}

static int toy_fork(void *toy, void *handle, void **result) {
    struct space *parent = handle, *child;
    size_t copies = 0;
    toy_new_space(toy, (void **)&child);
    grow(child, parent->count);
    for (size_t page = 0; page < parent->count; page++) {
        struct frame *frame = parent->pages[page];
        if (!frame) continue;
        if (frame->pins && !frame->shared && ((struct toy *)toy)->copies_pinned_pages) {
            if (++copies > parent->limit) return toy_exit(toy, child), -ENOMEM;
            child->pages[page] = new_frame(frame->bytes);
        } else {
            (child->pages[page] = frame)->users++;
        }
    }
    *result = child;
    return 0;
}

static int toy_replace(void *toy, void *space, uint64_t address, size_t len) {
    for (size_t at = address; at < address + len; at += PAGE) set_page(space, at / PAGE, new_frame(NULL));
    return 0;
}

/* Every store looks at the frame's users, so there is no protection to keep. */
static int toy_protect(void *toy, void *space, uint64_t address, size_t len, int writable) { return 0; }

static int toy_remap(void *toy, void *handle, uint64_t address, size_t len, uint64_t *moved_to) {
    struct space *space = handle;
    size_t first = grow(space, len / PAGE), bytes = len / PAGE * sizeof *space->pages;
    memcpy(space->pages + first, space->pages + address / PAGE, bytes);
    memset(space->pages + address / PAGE, 0, bytes);
    *moved_to = first * PAGE;
    return 0;
}

static int toy_limit_memory(void *toy, void *space, size_t pages) {
    ((struct space *)space)->limit = pages;
    return 0;
}

struct pinfork_manager toy_manager(struct toy *toy) {
    return (struct pinfork_manager){
        .size = sizeof(struct pinfork_manager), .context = toy, .page_sizes = {PAGE}, .brief = 1,
        .new_space = toy_new_space, .exit = toy_exit, .map = toy_map, .load = toy_load, .store = toy_store,
        .pin = toy_pin, .unpin = toy_unpin, .device_read = toy_device_read, .device_write = toy_device_write,
        .fork = toy_fork, .replace = toy_replace, .protect = toy_protect, .remap = toy_remap,
        .map_file = toy_map_file, .limit_memory = toy_limit_memory};
}
