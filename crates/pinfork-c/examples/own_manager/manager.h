/* A memory manager with copy-on-write. Its functions return 0 or a negative errno. */
#include <stddef.h>
#include <stdint.h>

#define PAGE 4096ul
/* The guest addresses that it has. */
#define MANAGED_START 0x100000000000ul
#define MANAGED_END (MANAGED_START + (4ul << 30))

struct space;
struct pin;

/* What the CPU is to show at some pages. */
struct change {
    uint64_t address, len;
    int is_mapped, is_writable;
    /* Where their frames start in the file. */
    uint64_t offset;
};

/* Returns the file of frames, which guests inherit. */
int manager_start(int has_broken_pin);

int is_managed(uint64_t address);

struct space *space_new(void);
struct space *space_fork(struct space *parent);
void space_free(struct space *space);

/* Maps zeros at `*address`, in place of what was there. If that is 0, it chooses one. */
int space_map(struct space *space, uint64_t *address, size_t len, int is_shared);
int space_unmap(struct space *space, uint64_t address, size_t len);

/* What a store does first, be it the guest's or ours: it breaks copy-on-write. */
int space_make_writable(struct space *space, uint64_t address, size_t len);
int space_read(struct space *space, uint64_t address, void *bytes, size_t len);
int space_write(struct space *space, uint64_t address, const void *bytes, size_t len);

/* Pins a range, and shows its frames side by side at `*bytes`, as a driver needs them. */
int space_pin(struct space *space, uint64_t address, size_t len, void **bytes, struct pin **pin);
void pin_release(struct pin *pin);

/* Gives the next thing that the CPU must be told before the guest runs, or returns 0. */
int space_take_change(struct space *space, struct change *change);
