/* Uses the functions of pinfork.h, rightly and wrongly. With -DNO_STD, it is for that build. */
#include "harness.c"

#include <linux/netlink.h>
#include <poll.h>
#include <rdma/rdma_netlink.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <time.h>

/* A guest's first descriptor, and the length of the reply to SYS_GET. */
enum { SOCKET = FIRST_DESCRIPTOR, REPLY_LEN = 48 };

static const char json[] = "{\"devices\": [{\"name\": \"mlx5_0\"}]}";
static const struct pinfork_devices described = {sizeof described, PINFORK_DEVICES_INVENTORY, json, sizeof json - 1};

static struct pinfork_sandbox *new_sandbox(struct pinfork_kernel kernel) {
    struct pinfork_sandbox *sandbox;
    MUST(pinfork_sandbox_new(&kernel, &described, &sandbox, message) == 0 && !*message);
    return sandbox;
}

static int64_t open_socket(struct pinfork_guest *guest, int type) {
    return run(guest, CALL(socket, AF_NETLINK, type, NETLINK_RDMA), PINFORK_DONE).result;
}

static struct pinfork_call ask(struct pinfork_guest *guest) {
    struct nlmsghdr sys_get = {sizeof sys_get, RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_SYS_GET), NLM_F_REQUEST};
    return run(guest, CALL(write, SOCKET, (uint64_t)&sys_get, sizeof sys_get), PINFORK_DONE);
}

/* What the guest hears on the socket that is open. */
static int hears(struct pinfork_guest *guest) {
    struct { char others[40]; struct nlattr header; char value[4]; } reply;
    MUST(ask(guest).result == sizeof(struct nlmsghdr));
    MUST(run(guest, CALL(read, SOCKET, (uint64_t)&reply, sizeof reply), PINFORK_DONE).result == REPLY_LEN);
    MUST(reply.header.nla_type == RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK);
    return reply.value[0];
}

/* What a new guest hears. It leaves the sandbox's reason in `message`. */
static int new_guest_hears(struct pinfork_sandbox *sandbox, size_t platform) {
    struct pinfork_guest *guest = spawn(sandbox, platform);
    MUST(open_socket(guest, SOCK_RAW) == SOCKET);
    int heard = hears(guest);
    close_file(NULL, SOCKET);
    pinfork_guest_free(guest);
    MUST(pinfork_sandbox_copy_on_fork(sandbox, message) == heard);
    return heard;
}

/* What a guest of this kernel hears. The experiment must give back all that it took. */
static int earns(struct pinfork_kernel kernel) {
    struct toy *toy = kernel.context;
    struct pinfork_sandbox *sandbox = new_sandbox(kernel);
    int heard = new_guest_hears(sandbox, OWN_MEMORY);
    pinfork_sandbox_free(sandbox);
    MUST(toy->spaces == 0 && toy->pins == 0);
    return heard;
}

static void a_sound_kernel_earns_1_and_is_asked_for_each_feature(void) {
    struct toy toy = {SOUND};
    MUST(earns(toy_kernel(&toy)) == 1 && toy.requested == TOY_REQUESTS);
}

static void a_flawed_kernel_earns_0(void) {
    SAYS(earns(toy_kernel(&(struct toy){FORK_SHARES_PINNED_PAGES})), 0, "refuted");
    SAYS(earns(toy_kernel(&(struct toy){PIN_IS_A_COPY})), 0, "refuted");
    SAYS(earns(toy_kernel(&(struct toy){REMAP_COPIES_PAGES})), 0, "refuted");
    SAYS(earns(toy_kernel(&(struct toy){PIN_IS_MISALIGNED})), 0, "EADDRNOTAVAIL");
}

static void a_feature_works_or_is_declared_lacking(void) {
    struct pinfork_kernel kernel = toy_kernel(&(struct toy){SOUND});
    kernel.request = NULL;
    SAYS(earns(kernel), 0, "unconfirmed");
    kernel.lacks = ~PINFORK_FEATURE_FORK;
    MUST(earns(kernel) == 1);
    kernel.lacks |= PINFORK_FEATURE_FORK;
    SAYS(earns(kernel), 0, "though it lacks fork");
    kernel.fork = NULL;
    MUST(earns(kernel) == 1);
    kernel.page_sizes[PINFORK_PAGES_BASE] = 100;
    SAYS(earns(kernel), 0, "unconfirmed");
}

static void the_whole_experiment_confirms_and_a_later_refutation_is_for_good(void) {
    struct toy toy = {SOUND};
    struct pinfork_sandbox *sandbox = new_sandbox(toy_kernel(&toy));
    MUST(pinfork_sandbox_confirm(sandbox, message) == 1 && new_guest_hears(sandbox, OWN_MEMORY) == 1);
    toy.flaw = PIN_IS_A_COPY;
    SAYS(pinfork_sandbox_confirm(sandbox, message), 0, "refuted");
    SAYS(new_guest_hears(sandbox, OWN_MEMORY), 0, "refuted");
    pinfork_sandbox_free(sandbox);
}

static void a_withdrawn_1_never_comes_back(void) {
    struct pinfork_sandbox *sandbox = new_sandbox(toy_kernel_without_fork(&(struct toy){SOUND}));
    MUST(pinfork_sandbox_withdraw(sandbox, "a page has moved", message) == 0);
    SAYS(new_guest_hears(sandbox, OWN_MEMORY), 0, "a page has moved");
    MUST(pinfork_sandbox_confirm(sandbox, message) == 0);
    SAYS(new_guest_hears(sandbox, OWN_MEMORY), 0, "a page has moved");
    pinfork_sandbox_free(sandbox);
}

static void a_guest_hears_0_on_the_socket_of_another_sandbox(void) {
    struct toy toy = {SOUND};
    struct pinfork_sandbox *first = new_sandbox(toy_kernel_without_fork(&toy));
    struct pinfork_sandbox *second = new_sandbox(toy_kernel_without_fork(&toy));
    struct pinfork_guest *owner = spawn(first, OWN_MEMORY), *stranger = spawn(second, OWN_MEMORY);
    pinfork_sandbox_free(first);
    pinfork_sandbox_free(second);
    MUST(open_socket(owner, SOCK_RAW) == SOCKET && hears(stranger) == 0 && hears(owner) == 1);
    close_file(NULL, SOCKET);
    pinfork_guest_free(owner);
    pinfork_guest_free(stranger);
}

static void a_child_gets_its_space_from_the_kernel_and_shares_the_files(void) {
    struct toy toy = {SOUND};
    struct pinfork_kernel kernel = toy_kernel(&toy);
    kernel.lacks = ~PINFORK_FEATURE_FORK;
    struct pinfork_sandbox *sandbox = new_sandbox(kernel);
    struct pinfork_guest *parent = spawn(sandbox, OWN_MEMORY), *child;
    MUST(open_socket(parent, SOCK_RAW | SOCK_CLOEXEC) == SOCKET && closes_on_exec == 1);
    MUST(pinfork_guest_fork(parent, OWN_MEMORY, &child, message) == 0 && toy.spaces == 2);
    struct space *space = pinfork_guest_space(child);
    MUST(space != pinfork_guest_space(parent) && space->other == &own_memory);
    MUST(pinfork_file_dup(files[SOCKET]) == files[SOCKET]);
    pinfork_file_close(files[SOCKET]);
    pinfork_guest_free(parent);
    MUST(toy.spaces == 1 && hears(child) == 1);
    close_file(NULL, SOCKET);
    pinfork_guest_free(child);
    pinfork_sandbox_free(sandbox);
}

#ifndef NO_STD
static int is_readable(int descriptor) { return poll(&(struct pollfd){descriptor, POLLIN}, 1, 0); }
#endif

static void a_call_waits_and_is_woken(struct pinfork_guest *guest) {
    char reply[REPLY_LEN];
    struct pinfork_call read = run(guest, CALL(read, SOCKET, (uint64_t)reply, sizeof reply), PINFORK_WAIT);
    MUST(read.timeout_ns == -1 && read.result == -EINTR && !(pinfork_file_poll(files[SOCKET], message) & POLLIN));
#ifdef NO_STD
    SAYS(pinfork_file_readiness(files[SOCKET], message), -EOPNOTSUPP, "call->wake");
    MUST(ask(guest).wake & POLLIN);
#else
    int readiness = pinfork_file_readiness(files[SOCKET], message);
    MUST(readiness >= 0 && !is_readable(readiness));
    ask(guest);
    MUST(is_readable(readiness) && pinfork_file_readiness(files[SOCKET], message) == readiness);
#endif
    MUST(pinfork_file_poll(files[SOCKET], message) & POLLIN);
    MUST(run(guest, read, PINFORK_DONE).result == sizeof reply);
#ifndef NO_STD
    MUST(!is_readable(readiness));
#endif
    read.number = SYS_write;
    SAYS(pinfork_guest_syscall(guest, &read, &task, message), -EINVAL, "changed while it waited");
}

static void a_wait_ends_with_its_timeout(struct pinfork_guest *guest) {
    char reply[REPLY_LEN];
    struct timeval timeout = {.tv_usec = 20000};
    run(guest, CALL(setsockopt, SOCKET, SOL_SOCKET, SO_RCVTIMEO, (uint64_t)&timeout, sizeof timeout), PINFORK_DONE);
    struct pinfork_call read = run(guest, CALL(read, SOCKET, (uint64_t)reply, sizeof reply), PINFORK_WAIT);
    MUST(read.timeout_ns == timeout.tv_usec * 1000);
    nanosleep(&(struct timespec){.tv_nsec = read.timeout_ns}, NULL);
    MUST(run(guest, read, PINFORK_DONE).result == -EAGAIN);
}

static void what_a_guest_does_wrong_is_its_result(struct pinfork_guest *guest) {
    MUST(run(guest, CALL(write, SOCKET, 0, 16), PINFORK_DONE).result == -EFAULT);
    MUST(open_socket(guest, SOCK_STREAM) == -ESOCKTNOSUPPORT);
    MUST(open_socket(guest, SOCK_RAW) == SOCKET + 1 && open_socket(guest, SOCK_RAW) == -EMFILE);
    close_file(NULL, SOCKET + 1);
    run(guest, CALL(write, SOCKET + 1, 0, 16), PINFORK_NOT_OURS);
    run(guest, CALL(close, SOCKET), PINFORK_NOT_OURS);
    MUST(pinfork_guest_open_device(guest, "uverbs0", O_RDWR, &task, message) == -ENOENT);
    struct pinfork_mapping *mapping;
    MUST(pinfork_file_mmap(files[SOCKET], MAP_SHARED, 0, &mapping, message) == -ENODEV && !mapping);
    struct pinfork_node node;
    MUST(pinfork_file_stat(files[SOCKET], &node, message) == 0 && S_ISSOCK(node.mode) && !*node.name);
}

static void a_bad_argument_to_a_call_is_an_error_with_a_message(struct pinfork_guest *guest) {
    struct pinfork_call call = CALL(read, SOCKET);
    struct pinfork_guest *child;
    struct pinfork_mapping *mapping;
    SAYS(pinfork_guest_syscall(NULL, &call, &task, message), -EINVAL, "guest is null");
    SAYS(pinfork_guest_syscall(guest, NULL, &task, message), -EINVAL, "call is null");
    SAYS(pinfork_guest_syscall(guest, (void *)((char *)&call + 1), &task, message), -EINVAL, "call is misaligned");
    SAYS(pinfork_guest_syscall(guest, &call, NULL, message), -EINVAL, "task is null");
    SAYS(pinfork_guest_syscall(guest, &call, &(struct pinfork_task){sizeof task}, message), -EINVAL, "task->install is null");
    call.arch = 62;
    SAYS(pinfork_guest_syscall(guest, &call, &task, message), -EINVAL, "call->arch is 62");
    SAYS(pinfork_guest_open_device(guest, NULL, O_RDWR, &task, message), -EINVAL, "name is null");
    SAYS(pinfork_guest_spawn(NULL, 0, &child, message), -EINVAL, "sandbox is null");
    SAYS(pinfork_guest_fork(NULL, 0, &child, message), -EINVAL, "parent is null");
    SAYS(pinfork_guest_fork(guest, 0, NULL, message), -EINVAL, "child is null");
    SAYS(pinfork_guest_fork(guest, 0, &child, message), -ENOSYS, "ENOSYS");
    SAYS(pinfork_file_poll(NULL, message), -EINVAL, "file is null");
    SAYS(pinfork_file_readiness(NULL, message), -EINVAL, "file is null");
    SAYS(pinfork_file_stat(files[SOCKET], NULL, message), -EINVAL, "node is null");
    SAYS(pinfork_file_mmap(NULL, MAP_SHARED, 0, &mapping, message), -EINVAL, "file is null");
    MUST(!pinfork_guest_space(NULL) && !pinfork_file_dup(NULL));
    pinfork_file_close(NULL);
    pinfork_mapping_free(NULL);
    pinfork_guest_free(NULL);
    pinfork_sandbox_free(NULL);
}

/* Runs `test` on a guest that has a socket, and whose sandbox has been freed. */
static void with_a_socket(void (*test)(struct pinfork_guest *)) {
    struct toy toy = {SOUND};
    struct pinfork_sandbox *sandbox = new_sandbox(toy_kernel_without_fork(&toy));
    struct pinfork_guest *guest = spawn(sandbox, OWN_MEMORY);
    pinfork_sandbox_free(sandbox);
    MUST(open_socket(guest, SOCK_RAW) == SOCKET && closes_on_exec == 0);
    test(guest);
    close_file(NULL, SOCKET);
    pinfork_guest_free(guest);
}

static int cannot_launch(void *toy, const struct pinfork_sandbox *sandbox, const void *program, size_t len) { return -ENOEXEC; }

static void an_incomplete_kernel_is_an_error_with_a_message(void) {
    const struct pinfork_kernel whole = toy_kernel(&(struct toy){SOUND});
    struct pinfork_sandbox *none;
#define REFUSED(change, text) \
    do { \
        struct pinfork_kernel kernel = whole; \
        change; \
        SAYS(pinfork_sandbox_new(&kernel, &described, &none, message), -EINVAL, text); \
    } while (0)
    REFUSED(kernel.size = 0, "kernel->size is 0");
    REFUSED(kernel.pin = NULL, "kernel->pin is null");
    REFUSED(kernel.fork = NULL, "kernel->fork is null");
    REFUSED(kernel.replace = NULL, "kernel->replace is null");
    REFUSED(kernel.launch = cannot_launch, "both launch and map");
    REFUSED(kernel.launch = cannot_launch; kernel.map = NULL, "kernel->exchange is null");
    SAYS(pinfork_sandbox_new(NULL, &described, &none, message), -EINVAL, "kernel is null");
    MUST(!none && pinfork_sandbox_new(NULL, NULL, NULL, NULL) == -EINVAL);
}

static void bad_devices_are_an_error_with_a_message(void) {
    struct pinfork_kernel kernel = toy_kernel_without_fork(&(struct toy){SOUND});
    struct pinfork_sandbox *none;
    struct pinfork_devices devices = {sizeof devices, PINFORK_DEVICES_INVENTORY};
    SAYS(pinfork_sandbox_new(&kernel, NULL, &none, message), -EINVAL, "devices is null");
    SAYS(pinfork_sandbox_new(&kernel, &devices, NULL, message), -EINVAL, "sandbox is null");
    SAYS(pinfork_sandbox_new(&kernel, &devices, &none, message), -EINVAL, "devices->inventory is null");
    devices.inventory = "{";
    devices.inventory_len = -1;
    SAYS(pinfork_sandbox_new(&kernel, &devices, &none, message), -EINVAL, "devices->inventory_len");
    devices.inventory_len = 1;
    SAYS(pinfork_sandbox_new(&kernel, &devices, &none, message), -EINVAL, "in the inventory");
    devices.source = PINFORK_DEVICES_UNLISTED;
    devices.only = (const char *[]){"mlx5_0", NULL};
    SAYS(pinfork_sandbox_new(&kernel, &devices, &none, message), -EINVAL, "devices->only");
    devices.peers = (struct pinfork_network[]){{"::/0", 2, 1}, {NULL}};
    SAYS(pinfork_sandbox_new(&kernel, &devices, &none, message), -EINVAL, "last_port");
    devices.peers = NULL;
    devices.source = 0;
    SAYS(pinfork_sandbox_new(&kernel, &devices, &none, message), -EINVAL, "devices->source is 0");
    SAYS(pinfork_sandbox_copy_on_fork(NULL, message), -EINVAL, "sandbox is null");
    SAYS(pinfork_sandbox_confirm(NULL, message), -EINVAL, "sandbox is null");
    SAYS(pinfork_sandbox_withdraw(NULL, "", message), -EINVAL, "sandbox is null");
    SAYS(pinfork_sandbox_nodes(NULL, NULL, 0, message), -EINVAL, "sandbox is null");
    SAYS(pinfork_sysfs_stat(NULL, "class", 1, NULL, message), -EINVAL, "sandbox is null");
    SAYS(pinfork_sysfs_list(NULL, "class", NULL, 0, message), -EINVAL, "sandbox is null");
}

static void a_newer_structure_works_until_it_uses_a_new_field(void) {
    struct pinfork_kernel kernel = toy_kernel_without_fork(&(struct toy){SOUND});
    struct { struct pinfork_devices devices; uint64_t later; } newer = {{sizeof newer, PINFORK_DEVICES_UNLISTED}};
    struct pinfork_sandbox *sandbox;
    MUST(pinfork_sandbox_new(&kernel, &newer.devices, &sandbox, message) == 0);
    MUST(pinfork_sandbox_nodes(sandbox, NULL, 0, message) == 0);
    MUST(pinfork_sysfs_read(sandbox, "class/infiniband/mlx5_0/node_guid", NULL, 0, message) == -ENOENT);
    pinfork_sandbox_free(sandbox);
    newer.later = 1;
    SAYS(pinfork_sandbox_new(&kernel, &newer.devices, &sandbox, message), -E2BIG, "newer");
}

static void only_the_build_with_std_has_a_host(void) {
    struct pinfork_devices devices = {sizeof devices, PINFORK_DEVICES_HOST};
    struct pinfork_sandbox *sandbox;
#ifdef NO_STD
    struct pinfork_kernel kernel = toy_kernel(&(struct toy){SOUND});
    SAYS(pinfork_sandbox_new(&kernel, &devices, &sandbox, message), -EOPNOTSUPP, "without std");
    SAYS(pinfork_sandbox_new_on_host(&described, &sandbox, message), -EOPNOTSUPP, "without std");
#else
    MUST(pinfork_sandbox_new_on_host(&devices, &sandbox, message) == 0);
    MUST(new_guest_hears(sandbox, getpid()) == 1);
    struct pinfork_guest *guest;
    SAYS(pinfork_guest_spawn(sandbox, 0, &guest, message), -EINVAL, "process id");
    pinfork_sandbox_free(sandbox);
    devices.local = (struct pinfork_network[]){{"10.1.0.0", 1, 2}, {NULL}};
    SAYS(pinfork_sandbox_new_on_host(&devices, &sandbox, message), -EINVAL, "is no network");
#endif
}

/* An argument leaves out what is slow under valgrind, and the host's clone, which it cannot run. */
int main(int argc, char **argv) {
    a_sound_kernel_earns_1_and_is_asked_for_each_feature();
    a_withdrawn_1_never_comes_back();
    a_guest_hears_0_on_the_socket_of_another_sandbox();
    with_a_socket(a_call_waits_and_is_woken);
    with_a_socket(a_wait_ends_with_its_timeout);
    with_a_socket(what_a_guest_does_wrong_is_its_result);
    with_a_socket(a_bad_argument_to_a_call_is_an_error_with_a_message);
    an_incomplete_kernel_is_an_error_with_a_message();
    bad_devices_are_an_error_with_a_message();
    a_newer_structure_works_until_it_uses_a_new_field();
    if (argc == 1) {
        a_flawed_kernel_earns_0();
        a_feature_works_or_is_declared_lacking();
        a_child_gets_its_space_from_the_kernel_and_shares_the_files();
        the_whole_experiment_confirms_and_a_later_refutation_is_for_good();
        only_the_build_with_std_has_a_host();
    }
    puts("all passed");
}
