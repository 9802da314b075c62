/* Every function, field and constant of pinfork.h. With -DNO_STD, it is for that build. */
#include <errno.h>
#include <linux/netlink.h>
#include <pinfork.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>

/* A program that is already built has these numbers in it. */
_Static_assert(PINFORK_ARCH_X86_64 == 1 && PINFORK_ARCH_AARCH64 == 2, "architectures");
_Static_assert(PINFORK_NOT_OURS == 0 && PINFORK_OPENS == 1 && PINFORK_USES == 2, "kinds of call");
_Static_assert(PINFORK_DONE == 0 && PINFORK_WAIT == 1 && PINFORK_MESSAGE_SIZE == 1024, "results");
_Static_assert(PINFORK_LACKS_FORK == 1 && PINFORK_LACKS_PROTECT == 2 && PINFORK_LACKS_REMAP == 4 &&
               PINFORK_LACKS_SHARED_FILES == 8 && PINFORK_LACKS_PRIVATE_FILES == 16 &&
               PINFORK_LACKS_MEMORY_LIMIT == 32, "features");
_Static_assert(PINFORK_PAGES_BASE == 0 && PINFORK_PAGES_TRANSPARENT_HUGE == 1 &&
               PINFORK_PAGES_HUGETLB == 2, "pages");
_Static_assert(PINFORK_DEVICES_HOST == 1 && PINFORK_DEVICES_INVENTORY == 2 &&
               PINFORK_DEVICES_UNLISTED == 3, "sources");
#define AT(type, field, offset) _Static_assert(offsetof(struct pinfork_##type, field) == offset, #field)
AT(call, arch, 8); AT(call, number, 16); AT(call, arguments, 24); AT(call, descriptor, 72);
AT(call, close_on_exec, 76); AT(call, result, 80); AT(call, wake, 88); AT(call, timeout_ns, 96);
AT(call, waited_ns, 104); AT(call, state, 112); AT(call, state_tag, 304);
AT(guest, pid, 8); AT(guest, read, 16); AT(guest, write, 24); AT(guest, context, 32);
AT(devices, source, 8); AT(devices, inventory, 16); AT(devices, inventory_len, 24);
AT(devices, wake, 32); AT(devices, context, 40);
AT(manager, context, 8); AT(manager, page_sizes, 16); AT(manager, lacks, 40); AT(manager, brief, 44);
AT(manager, new_space, 48); AT(manager, exit, 56); AT(manager, map, 64); AT(manager, load, 72);
AT(manager, store, 80); AT(manager, pin, 88); AT(manager, unpin, 96); AT(manager, device_read, 104);
AT(manager, device_write, 112); AT(manager, fork, 120); AT(manager, replace, 128);
AT(manager, protect, 136); AT(manager, remap, 144); AT(manager, map_file, 152);
AT(manager, limit_memory, 160);

#ifdef __x86_64__
#define ARCH PINFORK_ARCH_X86_64
#else
#define ARCH PINFORK_ARCH_AARCH64
#endif

static char message[PINFORK_MESSAGE_SIZE];

#define MUST(condition) \
    do { if (!(condition)) printf("line %d: %s\n%s\n", __LINE__, #condition, message), exit(1); } while (0)
#define CALL(name, ...) \
    {.size = sizeof(struct pinfork_call), .arch = ARCH, .number = SYS_##name, .arguments = {__VA_ARGS__}}

#ifdef NO_STD
void *pinfork_allocate(size_t size, size_t alignment) { return aligned_alloc(alignment, (size + alignment - 1) & -alignment); }
void pinfork_free(void *pointer, size_t size, size_t alignment) { free(pointer); }
void pinfork_abort(void) { abort(); }
#endif

/* The guest is this process. */
static int copy_out(void *context, uint64_t address, void *bytes, size_t len) { return memcpy(bytes, (void *)address, len), 0; }
static int copy_in(void *context, uint64_t address, const void *bytes, size_t len) { return memcpy((void *)address, bytes, len), 0; }

/* Asks SYS_GET as a guest does, and returns COPY_ON_FORK. */
static int heard(const struct pinfork_provider *provider) {
    struct pinfork_guest guest = {.size = sizeof guest, .pid = 7, .read = copy_out, .write = copy_in};
    struct nlmsghdr request = {sizeof request, 5 << 10 | 6, NLM_F_REQUEST};
    unsigned char reply[256];
    struct pinfork_call other = CALL(getpid, 0),
                        opens = CALL(socket, AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_RDMA),
                        asks = CALL(write, 3, (uint64_t)&request, sizeof request),
                        reads = CALL(read, 3, (uint64_t)reply, sizeof reply);
    struct pinfork_socket *socket;
    MUST(pinfork_decode(&other, message) == PINFORK_NOT_OURS);
    MUST(pinfork_decode(&opens, message) == PINFORK_OPENS && opens.close_on_exec == 1);
    MUST(pinfork_socket_open(provider, &opens, &socket, message) == PINFORK_DONE && socket);
    MUST(pinfork_decode(&reads, message) == PINFORK_USES && reads.descriptor == 3);
    MUST(pinfork_socket_call(socket, &reads, &guest, message) == PINFORK_WAIT && reads.timeout_ns == -1);
    MUST(pinfork_decode(&asks, message) == PINFORK_USES);
    MUST(pinfork_socket_call(socket, &asks, &guest, message) == PINFORK_DONE && asks.result == sizeof request);
    MUST(asks.wake & pinfork_socket_poll(socket, message) & POLLIN);
    reads.waited_ns = 1000;
    MUST(pinfork_socket_call(socket, &reads, &guest, message) == PINFORK_DONE);
    pinfork_socket_close(socket);
    for (int at = NLMSG_HDRLEN; at + NLA_HDRLEN < reads.result; at += NLA_ALIGN(reply[at]))
        if (reply[at + 2] == 93) return reply[at + NLA_HDRLEN];
    return -1;
}

/* A memory manager whose fork copies everything. A page of a space is an entry of its table. */
enum { PAGE = 64, MOST_PAGES = 1 << 16 };
struct space { size_t count; char *pages[MOST_PAGES]; };
struct pin { size_t start; char *pages[]; };

static int move(char **pages, size_t at, char *bytes, size_t len, int stores) {
    for (; len--; at++, bytes++) {
        char *byte = pages[at / PAGE] + at % PAGE;
        if (stores) *byte = *bytes; else *bytes = *byte;
    }
    return 0;
}

static int new_space(void *context, void **space) { return (*space = calloc(1, sizeof(struct space))) ? 0 : -ENOMEM; }
static int end_space(void *context, void *space) { return free(space), 0; }
static int load(void *context, void *space, uint64_t address, void *bytes, size_t len) { return move(((struct space *)space)->pages, address, bytes, len, 0); }
static int store(void *context, void *space, uint64_t address, const void *bytes, size_t len) { return move(((struct space *)space)->pages, address, (char *)bytes, len, 1); }
static int unpin(void *context, void *pin) { return free(pin), 0; }

/* Frames are never freed, so a pin can outlive its mapping. */
static int replace(void *context, void *space, uint64_t address, size_t len) {
    for (size_t at = address; at < address + len; at += PAGE) ((struct space *)space)->pages[at / PAGE] = calloc(1, PAGE);
    return 0;
}

static int map(void *context, void *handle, size_t len, uint32_t pages, uint64_t *address) {
    struct space *space = handle;
    if (len / PAGE > MOST_PAGES - space->count) return -ENOMEM;
    *address = space->count * PAGE, space->count += len / PAGE;
    return replace(context, space, *address, len);
}

static int pin(void *context, void *space, uint64_t address, size_t len, int writable, void **handle) {
    size_t table = (address % PAGE + len + PAGE - 1) / PAGE * sizeof(char *);
    struct pin *pin = *handle = malloc(sizeof *pin + table);
    pin->start = address % PAGE;
    return memcpy(pin->pages, ((struct space *)space)->pages + address / PAGE, table), 0;
}

static int device_read(void *context, void *handle, size_t offset, void *bytes, size_t len) {
    struct pin *pin = handle;
    return move(pin->pages, pin->start + offset, bytes, len, 0);
}

static int device_write(void *context, void *handle, size_t offset, const void *bytes, size_t len) {
    struct pin *pin = handle;
    return move(pin->pages, pin->start + offset, (char *)bytes, len, 1);
}

static int fork_space(void *copies, void *handle, void **result) {
    struct space *parent = handle, *child;
    if (new_space(copies, result)) return -ENOMEM;
    for (child = *result; child->count < parent->count; child->count++) {
        char *page = parent->pages[child->count];
        child->pages[child->count] = *(int *)copies ? memcpy(malloc(PAGE), page, PAGE) : page;
    }
    return 0;
}

static void a_manager_earns_1_only_if_its_fork_is_sound(void) {
    static const char json[] = "{\"devices\": [{\"name\": \"mlx5_0\"}]}";
    struct pinfork_devices devices = {.size = sizeof devices, .source = PINFORK_DEVICES_INVENTORY,
                                      .inventory = json, .inventory_len = sizeof json - 1};
    int copies = 1;
    struct pinfork_manager manager = {
        .size = sizeof manager, .context = &copies, .page_sizes = {[PINFORK_PAGES_BASE] = PAGE}, .brief = 1,
        .lacks = PINFORK_LACKS_PROTECT | PINFORK_LACKS_REMAP | PINFORK_LACKS_SHARED_FILES |
                 PINFORK_LACKS_PRIVATE_FILES | PINFORK_LACKS_MEMORY_LIMIT,
        .new_space = new_space, .exit = end_space, .map = map, .load = load, .store = store, .pin = pin,
        .unpin = unpin, .device_read = device_read, .device_write = device_write, .fork = fork_space,
        .replace = replace,
        /* These pin the types of the callbacks that it lacks. */
        .protect = (int (*)(void *, void *, uint64_t, size_t, int))0,
        .remap = (int (*)(void *, void *, uint64_t, size_t, uint64_t *))0,
        .map_file = (int (*)(void *, void *, const void *, size_t, int, uint64_t *))0,
        .limit_memory = (int (*)(void *, void *, size_t))0};
    struct pinfork_provider *provider;
    MUST(pinfork_provider_new(NULL, &provider, message) == -EINVAL && *message);
    MUST(pinfork_provider_new(&devices, &provider, message) == 0 && heard(provider) == 0);
    MUST(pinfork_provider_confirm_manager(provider, &manager, message) == 1);
    MUST(pinfork_provider_copy_on_fork(provider, message) == 1 && heard(provider) == 1);
    copies = 0;
    MUST(pinfork_provider_confirm_manager(provider, &manager, message) == 0 && *message);
    MUST(pinfork_provider_copy_on_fork(provider, NULL) == 0 && heard(provider) == 0);
    pinfork_provider_free(provider);
}

#ifndef NO_STD
static void wake(void *context) {}

static void guests_hear_the_verdict_on_the_host(void) {
    struct pinfork_devices devices = {.size = sizeof devices, .source = PINFORK_DEVICES_HOST, .wake = wake};
    struct pinfork_provider *provider;
    MUST(pinfork_provider_new(&devices, &provider, message) == 0);
    int verdict = pinfork_provider_confirm_host(provider, message);
    MUST((verdict == 0 || verdict == 1) && heard(provider) == verdict);
    int events = pinfork_provider_update(provider, message);
    MUST(events >= 0 && pinfork_provider_update(provider, message) == events);
    pinfork_provider_free(provider);
}
#endif

int main(void) {
    a_manager_earns_1_only_if_its_fork_is_sound();
#ifndef NO_STD
    guests_hear_the_verdict_on_the_host();
#endif
    puts("all passed");
}
