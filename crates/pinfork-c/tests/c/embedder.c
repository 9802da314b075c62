/* Uses every function of pinfork.h, rightly and wrongly. With -DNO_STD, it is for that build. */
#include <linux/netlink.h>
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>

#include "toy.c"

#ifdef __x86_64__
#define ARCH PINFORK_ARCH_X86_64
#else
#define ARCH PINFORK_ARCH_AARCH64
#endif

#define MUST(condition) \
    do { if (!(condition)) printf("line %d: %s\nmessage: %s\n", __LINE__, #condition, message), exit(1); } while (0)
#define SAYS(call, status, text) MUST((call) == (status) && strstr(message, text))
#define CALL(name, ...) \
    ((struct pinfork_call){.size = sizeof(struct pinfork_call), .arch = ARCH, .number = SYS_##name, .arguments = {__VA_ARGS__}})

static char message[PINFORK_MESSAGE_SIZE];

#ifdef NO_STD
void *pinfork_allocate(size_t size, size_t alignment) { return aligned_alloc(alignment, (size + alignment - 1) & -alignment); }
void pinfork_free(void *pointer, size_t size, size_t alignment) { free(pointer); }
void pinfork_abort(void) { abort(); }
#endif

/* The guest is this process. */
static int load(void *context, uint64_t address, void *bytes, size_t len) { return !address || !memcpy(bytes, (void *)address, len); }
static int store(void *context, uint64_t address, const void *bytes, size_t len) { return !address || !memcpy((void *)address, bytes, len); }
static const struct pinfork_guest guest = {.size = sizeof guest, .pid = 7, .read = load, .write = store};

static struct pinfork_provider *new_provider(void) {
    static const char json[] = "{\"devices\": [{\"name\": \"mlx5_0\"}]}";
    struct pinfork_devices devices = {sizeof devices, PINFORK_DEVICES_INVENTORY, json, sizeof json - 1};
    struct pinfork_provider *provider;
    MUST(pinfork_provider_new(&devices, &provider, message) == 0 && !*message);
    return provider;
}

static struct pinfork_socket *open_socket(struct pinfork_provider *provider) {
    struct pinfork_call call = CALL(socket, AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_RDMA);
    struct pinfork_socket *socket;
    MUST(pinfork_decode(&call, message) == PINFORK_OPENS && call.close_on_exec == 1);
    MUST(pinfork_socket_open(provider, &call, &socket, message) == PINFORK_DONE && socket);
    return socket;
}

static struct pinfork_call run(struct pinfork_socket *socket, struct pinfork_call call, int status) {
    MUST(pinfork_decode(&call, message) == PINFORK_USES && call.descriptor == 3);
    MUST(pinfork_socket_call(socket, &call, &guest, message) == status);
    return call;
}

static struct pinfork_call ask(struct pinfork_socket *socket) {
    struct nlmsghdr sys_get = {sizeof sys_get, 5 << 10 | 6, NLM_F_REQUEST};
    return run(socket, CALL(write, 3, (uint64_t)&sys_get, sizeof sys_get), PINFORK_DONE);
}

static int heard(struct pinfork_provider *provider) {
    struct pinfork_socket *socket = open_socket(provider);
    char reply[48];
    MUST(ask(socket).result == 16);
    MUST(run(socket, CALL(read, 3, (uint64_t)reply, sizeof reply), PINFORK_DONE).result == sizeof reply);
    pinfork_socket_close(socket);
    MUST(reply[42] == 93 && pinfork_provider_copy_on_fork(provider, message) == reply[44]);
    return reply[44];
}

static void only_a_sound_and_complete_manager_earns_1(void) {
    struct pinfork_provider *provider = new_provider();
    struct toy toy = {.copies_pinned_pages = 1};
    struct pinfork_manager manager = toy_manager(&toy);
    SAYS(heard(provider), 0, "no evidence");
    MUST(pinfork_provider_confirm_manager(provider, &manager, message) == 1 && heard(provider) == 1);

    toy.copies_pinned_pages = 0;
    SAYS(pinfork_provider_confirm_manager(provider, &manager, message), 0, "refuted");
    MUST(heard(provider) == 0);

    toy.copies_pinned_pages = 1, manager.remap = NULL;
    SAYS(pinfork_provider_confirm_manager(provider, &manager, message), 0, "unconfirmed");
    MUST(heard(provider) == 0);
    manager.lacks = PINFORK_LACKS_REMAP;
    MUST(pinfork_provider_confirm_manager(provider, &manager, message) == 1);

    manager.lacks = PINFORK_LACKS_FORK;
    MUST(pinfork_provider_confirm_manager(provider, &manager, message) == 0);
    manager.fork = NULL;
    MUST(pinfork_provider_confirm_manager(provider, &manager, message) == 1);
    manager.page_sizes[PINFORK_PAGES_BASE] = 100;
    SAYS(pinfork_provider_confirm_manager(provider, &manager, message), 0, "unconfirmed");
    pinfork_provider_free(provider);
}

static void a_call_waits_and_is_woken(void) {
    struct pinfork_provider *provider = new_provider();
    struct pinfork_socket *socket = open_socket(provider);
    pinfork_provider_free(provider);
    char reply[48];
    struct pinfork_call read = run(socket, CALL(read, 3, (uint64_t)reply, sizeof reply), PINFORK_WAIT);
    MUST(read.timeout_ns == -1 && read.result == -EINTR && !(pinfork_socket_poll(socket, message) & POLLIN));
    MUST(ask(socket).wake & pinfork_socket_poll(socket, message) & POLLIN);
    MUST(pinfork_socket_call(socket, &read, &guest, message) == PINFORK_DONE && read.result == sizeof reply);

    struct timeval second = {1};
    run(socket, CALL(setsockopt, 3, SOL_SOCKET, SO_RCVTIMEO, (uint64_t)&second, sizeof second), PINFORK_DONE);
    read = run(socket, read, PINFORK_WAIT);
    read.waited_ns = 400000000;
    MUST(pinfork_socket_call(socket, &read, &guest, message) == PINFORK_WAIT && read.timeout_ns == 600000000);
    read.waited_ns = read.timeout_ns;
    MUST(pinfork_socket_call(socket, &read, &guest, message) == PINFORK_DONE && read.result == -EAGAIN);
    MUST(run(socket, CALL(write, 3, 0, 16), PINFORK_DONE).result == -EFAULT);
    pinfork_socket_close(socket);
}

static void a_bad_argument_is_an_error_with_a_message(void) {
    struct pinfork_provider *provider = new_provider(), *none = provider;
    struct pinfork_socket *socket = open_socket(provider), *no_socket = socket;
    struct pinfork_devices devices = {sizeof devices, PINFORK_DEVICES_INVENTORY};
    SAYS(pinfork_provider_new(NULL, &none, message), -EINVAL, "devices is null");
    MUST(!none && pinfork_provider_new(NULL, NULL, NULL) == -EINVAL);
    SAYS(pinfork_provider_new(&devices, NULL, message), -EINVAL, "provider is null");
    SAYS(pinfork_provider_new(&devices, &none, message), -EINVAL, "devices->inventory is null");
    devices.inventory = "{", devices.inventory_len = -1;
    SAYS(pinfork_provider_new(&devices, &none, message), -EINVAL, "devices->inventory_len");
    devices.inventory_len = 1;
    SAYS(pinfork_provider_new(&devices, &none, message), -EINVAL, "in the inventory");
    devices.source = 0;
    SAYS(pinfork_provider_new(&devices, &none, message), -EINVAL, "devices->source is 0");
    devices.size = 0;
    SAYS(pinfork_provider_new(&devices, &none, message), -EINVAL, "devices->size is 0");

    struct pinfork_manager manager = toy_manager(NULL);
    SAYS(pinfork_provider_confirm_host(NULL, message), -EINVAL, "provider is null");
    SAYS(pinfork_provider_confirm_manager(NULL, &manager, message), -EINVAL, "provider is null");
    SAYS(pinfork_provider_confirm_manager(provider, NULL, message), -EINVAL, "manager is null");
    manager.lacks = -1;
    SAYS(pinfork_provider_confirm_manager(provider, &manager, message), -EINVAL, "manager->lacks");
    manager.unpin = NULL;
    SAYS(pinfork_provider_confirm_manager(provider, &manager, message), -EINVAL, "manager->unpin is null");
    SAYS(pinfork_provider_copy_on_fork(NULL, message), -EINVAL, "provider is null");
    SAYS(pinfork_provider_update(NULL, message), -EINVAL, "provider is null");

    struct pinfork_call call = CALL(read, 3), stream = CALL(socket, AF_NETLINK, SOCK_STREAM, NETLINK_RDMA);
    SAYS(pinfork_decode(NULL, message), -EINVAL, "call is null");
    SAYS(pinfork_decode((void *)((char *)&call + 1), message), -EINVAL, "call is misaligned");
    SAYS(pinfork_socket_call(socket, &call, &guest, message), -EINVAL, "did not return PINFORK_USES");
    MUST(pinfork_decode(&call, message) == PINFORK_USES && pinfork_decode(&stream, message) == PINFORK_OPENS);
    SAYS(pinfork_socket_open(provider, &call, &no_socket, message), -EINVAL, "did not return PINFORK_OPENS");
    SAYS(pinfork_socket_open(NULL, &stream, &no_socket, message), -EINVAL, "provider is null");
    SAYS(pinfork_socket_open(provider, &stream, NULL, message), -EINVAL, "socket is null");
    MUST(pinfork_socket_open(provider, &stream, &no_socket, message) == PINFORK_DONE);
    MUST(!no_socket && stream.result == -ESOCKTNOSUPPORT);
    SAYS(pinfork_socket_call(NULL, &call, &guest, message), -EINVAL, "socket is null");
    SAYS(pinfork_socket_call(socket, &call, NULL, message), -EINVAL, "guest is null");
    SAYS(pinfork_socket_call(socket, &call, &(struct pinfork_guest){sizeof guest}, message), -EINVAL, "guest->read is null");
    SAYS(pinfork_socket_poll(NULL, message), -EINVAL, "socket is null");
    call.number = SYS_close;
    MUST(pinfork_decode(&call, message) == PINFORK_NOT_OURS);
    call.arch = 62;
    SAYS(pinfork_decode(&call, message), -EINVAL, "call->arch is 62");
    pinfork_socket_close(NULL), pinfork_socket_close(socket);
    pinfork_provider_free(NULL), pinfork_provider_free(provider);
}

static void a_newer_structure_works_until_it_uses_a_new_field(void) {
    struct { struct pinfork_devices devices; uint64_t later; } newer;
    struct pinfork_provider *provider;
    memset(&newer, 0, sizeof newer);
    newer.devices.size = sizeof newer, newer.devices.source = PINFORK_DEVICES_UNLISTED;
    MUST(pinfork_provider_new(&newer.devices, &provider, message) == 0);
    pinfork_provider_free(provider);
    newer.later = 1;
    SAYS(pinfork_provider_new(&newer.devices, &provider, message), -E2BIG, "newer");
}

static void the_host(int experiment) {
    struct pinfork_provider *described = new_provider(), *provider;
    struct pinfork_devices devices = {sizeof devices, PINFORK_DEVICES_HOST};
#ifdef NO_STD
    SAYS(pinfork_provider_new(&devices, &provider, message), -EOPNOTSUPP, "without std");
    SAYS(pinfork_provider_confirm_host(described, message), -EOPNOTSUPP, "without std");
#else
    MUST(pinfork_provider_new(&devices, &provider, message) == 0);
    int events = pinfork_provider_update(provider, message);
    MUST(events > 2 && pinfork_provider_update(provider, message) == events && heard(provider) == 0);
    SAYS(pinfork_provider_update(described, message), -EINVAL, "not the host's");

    struct pinfork_manager manager = toy_manager(&(struct toy){.copies_pinned_pages = 1});
    if (experiment) {
        MUST(pinfork_provider_confirm_host(provider, message) == 1 && heard(provider) == 1);
        MUST(pinfork_provider_confirm_manager(provider, NULL, message) == -EINVAL && heard(provider) == 0);
        SAYS(pinfork_provider_confirm_manager(provider, &manager, message), 0, "something other");
    }
    MUST(heard(provider) == 0);
#endif
    pinfork_provider_free(provider), pinfork_provider_free(described);
}

/* An argument leaves out the experiment on the host, whose clone valgrind cannot run. */
int main(int argc, char **argv) {
    only_a_sound_and_complete_manager_earns_1();
    a_call_waits_and_is_woken();
    a_bad_argument_is_an_error_with_a_message();
    a_newer_structure_works_until_it_uses_a_new_field();
    the_host(argc == 1);
    puts("all passed");
}
