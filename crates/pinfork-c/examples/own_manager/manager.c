/* A memory manager with copy-on-write. It keeps the two rules that make pins safe across fork:
 *
 * 1. A private page that is pinned is never shared. See space_pin and space_fork.
 * 2. No page leaves a pinned frame unless the guest unmaps it. Only a store to a write-protected
 *    page moves one, and a pinned page is never write-protected.
 *
 * If the host's memory runs out, the sandbox ends.
 */
#define _GNU_SOURCE
#include "manager.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#include "must.h"

/* The file of frames is sparse, and so long that no offset is used twice. */
#define FILE_LEN (1ul << 60)

struct frame {
    uint64_t offset;
    /* Its mappings and its pins. */
    int references;
    int pins;
};

/* An entry of a page table. */
struct page {
    /* Null if nothing is mapped. */
    struct frame *frame;
    int is_shared;
    /* 0 while the frame may be another process's too, so that a store faults. */
    int is_writable;
    /* Whether the CPU has yet to be given this entry. */
    int is_changed;
};

struct space {
    /* From MANAGED_START upwards. */
    struct page *pages;
    size_t count;
    /* No page before this one is changed. */
    size_t first_changed;
};

/* Holds frames in place for a device. It may outlive their mapping, and its process. */
struct pin {
    char *view;
    size_t count;
    struct frame *frames[];
};

/* The frames of all guests lie in a file, so that they can be mapped anywhere. */
static int frames_file;
static uint64_t next_offset;
/* What a pin adds to a frame's count of pins. A broken one adds nothing. */
static int pin_weight;

int manager_start(int has_broken_pin) {
    pin_weight = has_broken_pin ? 0 : 1;
    MUST((frames_file = memfd_create("frames", 0)) >= 0);
    MUST(ftruncate(frames_file, FILE_LEN) == 0);
    return frames_file;
}

static struct frame *new_frame(void) {
    struct frame *frame;
    MUST(frame = malloc(sizeof *frame));
    *frame = (struct frame){.offset = next_offset, .references = 1};
    next_offset += PAGE;
    return frame;
}

static struct frame *copy_frame(const struct frame *frame) {
    struct frame *copy = new_frame();
    char bytes[PAGE];
    MUST(pread(frames_file, bytes, PAGE, frame->offset) == PAGE);
    MUST(pwrite(frames_file, bytes, PAGE, copy->offset) == PAGE);
    return copy;
}

static void release_frame(struct frame *frame) {
    if (!frame || --frame->references > 0) return;
    MUST(fallocate(frames_file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, frame->offset, PAGE) == 0);
    free(frame);
}

int is_managed(uint64_t address) { return address >= MANAGED_START && address < MANAGED_END; }

static int range_is_managed(uint64_t address, size_t len) { return is_managed(address) && len <= MANAGED_END - address; }

/* The number of the page at `address`, and of the first one after a range. */
static size_t page_at(uint64_t address) { return (address - MANAGED_START) / PAGE; }
static size_t page_after(uint64_t address, size_t len) { return page_at(address + len + PAGE - 1); }

static int is_mapped(const struct space *space, uint64_t address, size_t len) {
    if (!range_is_managed(address, len)) return 0;
    for (size_t i = page_at(address); i < page_after(address, len); i++)
        if (i >= space->count || !space->pages[i].frame) return 0;
    return 1;
}

static void note_change(struct space *space, size_t i) {
    space->pages[i].is_changed = 1;
    space->first_changed = MIN(space->first_changed, i);
}

static void set_frame(struct space *space, size_t i, struct frame *frame) {
    release_frame(space->pages[i].frame);
    space->pages[i].frame = frame;
    note_change(space, i);
}

static void grow(struct space *space, size_t count) {
    if (count <= space->count) return;
    MUST(space->pages = realloc(space->pages, count * sizeof *space->pages));
    memset(space->pages + space->count, 0, (count - space->count) * sizeof *space->pages);
    space->count = count;
}

int space_pin(struct space *space, uint64_t address, size_t len, void **bytes, struct pin **result) {
    /* Even a device that only reads needs a frame that no later store moves away from. */
    int error = space_make_writable(space, address, len);
    if (error) return error;

    size_t first = page_at(address), count = page_after(address, len) - first;
    struct pin *pin;
    MUST(pin = malloc(sizeof *pin + count * sizeof *pin->frames));
    pin->count = count;
    MUST((pin->view = mmap(NULL, count * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) != MAP_FAILED);
    for (size_t i = 0; i < count; i++) {
        struct frame *frame = pin->frames[i] = space->pages[first + i].frame;
        frame->references++;
        frame->pins += pin_weight;
        char *page = pin->view + i * PAGE;
        MUST(mmap(page, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, frames_file, frame->offset) == page);
    }
    /* A card needs this to lie as far into its page as the guest's address does. */
    *bytes = pin->view + address % PAGE;
    *result = pin;
    return 0;
}

void pin_release(struct pin *pin) {
    munmap(pin->view, pin->count * PAGE);
    for (size_t i = 0; i < pin->count; i++) {
        pin->frames[i]->pins -= pin_weight;
        release_frame(pin->frames[i]);
    }
    free(pin);
}

struct space *space_fork(struct space *parent) {
    struct space *child = space_new();
    grow(child, parent->count);
    for (size_t i = 0; i < parent->count; i++) {
        struct page *page = &parent->pages[i];
        if (page->frame && !page->is_shared && page->frame->pins > 0) {
            /* The cure: the child gets its copy now, and the parent stays with the device. */
            child->pages[i].is_writable = 1;
            set_frame(child, i, copy_frame(page->frame));
            continue;
        }
        if (page->frame) page->frame->references++;
        if (page->is_writable && !page->is_shared) {
            page->is_writable = 0;
            note_change(parent, i);
        }
        /* The child's CPU starts with what the parent's had, so it needs the same changes. */
        child->pages[i] = *page;
    }
    return child;
}

int space_make_writable(struct space *space, uint64_t address, size_t len) {
    if (!is_mapped(space, address, len)) return -EFAULT;
    for (size_t i = page_at(address); i < page_after(address, len); i++) {
        struct page *page = &space->pages[i];
        if (page->is_writable) continue;
        if (page->frame->references > 1) set_frame(space, i, copy_frame(page->frame));
        page->is_writable = 1;
        note_change(space, i);
    }
    return 0;
}

struct space *space_new(void) {
    struct space *space;
    MUST(space = calloc(1, sizeof *space));
    return space;
}

void space_free(struct space *space) {
    for (size_t i = 0; i < space->count; i++) release_frame(space->pages[i].frame);
    free(space->pages);
    free(space);
}

int space_map(struct space *space, uint64_t *address, size_t len, int is_shared) {
    if (!*address) *address = MANAGED_START + space->count * PAGE;
    if (!range_is_managed(*address, len)) return -ENOMEM;
    grow(space, page_after(*address, len));
    for (size_t i = page_at(*address); i < page_after(*address, len); i++) {
        set_frame(space, i, new_frame());
        space->pages[i].is_shared = is_shared;
        space->pages[i].is_writable = 1;
    }
    return 0;
}

int space_unmap(struct space *space, uint64_t address, size_t len) {
    if (!range_is_managed(address, len)) return -EINVAL;
    for (size_t i = page_at(address); i < MIN(page_after(address, len), space->count); i++) {
        set_frame(space, i, NULL);
        space->pages[i].is_writable = 0;
    }
    return 0;
}

/* Where a mapped address lies in the file, and how much of a range lies in its first page. */
static uint64_t offset_of(const struct space *space, uint64_t address) {
    return space->pages[page_at(address)].frame->offset + address % PAGE;
}
static size_t first_part(uint64_t address, size_t len) { return MIN(len, PAGE - address % PAGE); }

int space_read(struct space *space, uint64_t address, void *bytes, size_t len) {
    if (!is_mapped(space, address, len)) return -EFAULT;
    for (size_t done = 0, part; done < len; done += part) {
        part = first_part(address + done, len - done);
        MUST(pread(frames_file, (char *)bytes + done, part, offset_of(space, address + done)) == (ssize_t)part);
    }
    return 0;
}

int space_write(struct space *space, uint64_t address, const void *bytes, size_t len) {
    int error = space_make_writable(space, address, len);
    if (error) return error;
    for (size_t done = 0, part; done < len; done += part) {
        part = first_part(address + done, len - done);
        MUST(pwrite(frames_file, (const char *)bytes + done, part, offset_of(space, address + done)) == (ssize_t)part);
    }
    return 0;
}

/* Whether the page that follows a change can be part of it. */
static int continues(const struct page *page, const struct change *change) {
    if (!page->is_changed || page->is_writable != change->is_writable) return 0;
    if (!page->frame) return !change->is_mapped;
    return change->is_mapped && page->frame->offset == change->offset + change->len;
}

int space_take_change(struct space *space, struct change *change) {
    size_t i = space->first_changed;
    while (i < space->count && !space->pages[i].is_changed) i++;
    space->first_changed = i;
    if (i == space->count) return 0;

    struct frame *frame = space->pages[i].frame;
    *change = (struct change){.address = MANAGED_START + i * PAGE,
                              .is_mapped = frame != NULL,
                              .is_writable = space->pages[i].is_writable,
                              .offset = frame ? frame->offset : 0};
    for (; i < space->count && continues(&space->pages[i], change); i++) {
        space->pages[i].is_changed = 0;
        change->len += PAGE;
    }
    return 1;
}
