/* Uses what pinfork.h has for the host's devices. It runs in the VM, which has rxe0 and rxe1. */
#include "harness.c"

#include <arpa/inet.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_cm.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/sysmacros.h>

enum { DEVICE = FIRST_DESCRIPTOR, PORT = 5000, GUESTS_DMA_BUF = 42 };

static struct toy toy;
static struct pinfork_sandbox *sandbox;
static struct pinfork_guest *guest;

static void start(struct pinfork_devices devices) {
    struct pinfork_kernel kernel = toy_kernel_without_fork(&toy);
    devices.size = sizeof devices;
    devices.source = PINFORK_DEVICES_HOST;
    MUST(pinfork_sandbox_new(&kernel, &devices, &sandbox, message) == 0);
    guest = spawn(sandbox, OWN_MEMORY);
}

static void stop(void) {
    for (int descriptor = 0; descriptor < DESCRIPTORS; descriptor++) close_file(NULL, descriptor);
    pinfork_guest_free(guest);
    pinfork_sandbox_free(sandbox);
}

static int open_device(const char *name) { return pinfork_guest_open_device(guest, name, O_RDWR, &task, message); }

static int64_t write_device(const void *bytes, size_t len) {
    return run(guest, CALL(write, DEVICE, (uint64_t)bytes, len), PINFORK_DONE).result;
}

static void a_hidden_device_has_no_node(void) {
    start((struct pinfork_devices){.only = (const char *[]){"rxe1", NULL}});
    struct pinfork_node nodes[2] = {0}, opened;
    MUST(pinfork_sandbox_nodes(sandbox, nodes, 1, message) == 2 && !strcmp(nodes[0].name, "uverbs1") && !*nodes[1].name);
    MUST(open_device("uverbs0") == -ENOENT && open_device("uverbs1") == DEVICE);
    struct stat host;
    MUST(stat("/dev/infiniband/uverbs1", &host) == 0 && pinfork_file_stat(files[DEVICE], &opened, message) == 0);
    MUST(S_ISCHR(opened.mode) && makedev(opened.major, opened.minor) == host.st_rdev);
    stop();
}

static void sysfs_shows_only_the_visible_device(void) {
    start((struct pinfork_devices){.only = (const char *[]){"rxe1", NULL}});
    char ours[256] = {0}, hosts[256] = {0};
    struct pinfork_node node;
    MUST(pinfork_sysfs_list(sandbox, "class/infiniband", ours, sizeof ours, message) == sizeof "rxe1" && !strcmp(ours, "rxe1"));
    MUST(pinfork_sysfs_stat(sandbox, "class/infiniband/rxe0", 1, &node, message) == -ENOENT);
    MUST(pinfork_sysfs_stat(sandbox, "class/infiniband/rxe1", 1, &node, message) == 0 && S_ISDIR(node.mode) && node.inode);
    MUST(pinfork_sysfs_stat(sandbox, "class/infiniband/rxe1", 0, &node, message) == 0 && S_ISLNK(node.mode));

    int len = readlink("/sys/class/infiniband/rxe1", hosts, sizeof hosts);
    MUST(pinfork_sysfs_read_link(sandbox, "class/infiniband/rxe1", ours, sizeof ours, message) == len && !memcmp(ours, hosts, len));
    len = read(open("/sys/class/infiniband/rxe1/node_guid", O_RDONLY), hosts, sizeof hosts);
    memset(ours, 0, sizeof ours);
    MUST(pinfork_sysfs_read(sandbox, "class/infiniband/rxe1/node_guid", ours, 4, message) == len);
    MUST(!memcmp(ours, hosts, 4) && !ours[4]);
    stop();
}

static int sysfs_has(struct pinfork_devices devices, const char *path) {
    struct pinfork_node node;
    start(devices);
    int status = pinfork_sysfs_stat(sandbox, path, 1, &node, message);
    stop();
    return status == 0;
}

static void sysfs_shows_more_on_request(void) {
    const char *bridge = "bus/pci/devices/0000:00:01.0";
    MUST(!sysfs_has((struct pinfork_devices){0}, "class/net/lo") && !sysfs_has((struct pinfork_devices){0}, bridge));
    MUST(sysfs_has((struct pinfork_devices){.shows_interfaces = 1}, "class/net/lo"));
    MUST(sysfs_has((struct pinfork_devices){.pci_devices = (const char *[]){"0000:00:01.0", NULL}}, bridge));
}

static void a_limit_holds(void) {
    start((struct pinfork_devices){.limits = {[PINFORK_LIMIT_FILES] = 1}});
    MUST(open_device("uverbs0") == DEVICE && open_device("uverbs0") == -ENFILE);
    stop();
}

/* Writes a command to rdma_cm, and returns 0 or a negative errno. */
static int cm_command(uint32_t command, const void *body, size_t len, size_t reply_len) {
    struct { struct rdma_ucm_cmd_hdr header; char body[256]; } request = {{command, len, reply_len}};
    memcpy(request.body, body, len);
    int64_t result = write_device(&request, sizeof request.header + len);
    return result < 0 ? result : 0;
}

static uint32_t new_id(void) {
    struct rdma_ucm_create_id_resp reply;
    struct rdma_ucm_create_id create = {.response = (uint64_t)&reply, .ps = RDMA_PS_TCP};
    MUST(cm_command(RDMA_USER_CM_CMD_CREATE_ID, &create, sizeof create, sizeof reply) == 0);
    return reply.id;
}

static int bind_port(uint16_t port) {
    struct rdma_ucm_bind_ip bind = {.id = new_id()};
    memcpy(&bind.addr, &(struct sockaddr_in){AF_INET, htons(port)}, sizeof(struct sockaddr_in));
    return cm_command(RDMA_USER_CM_CMD_BIND_IP, &bind, sizeof bind, 0);
}

static int resolve_peer(const char *address, uint16_t port) {
    struct rdma_ucm_resolve_ip resolve = {.id = new_id(), .timeout_ms = 1000};
    memcpy(&resolve.dst_addr, &(struct sockaddr_in){AF_INET, htons(port), {inet_addr(address)}}, sizeof(struct sockaddr_in));
    return cm_command(RDMA_USER_CM_CMD_RESOLVE_IP, &resolve, sizeof resolve, 0);
}

static void rdma_cm_takes_only_the_given_addresses(const char *own_address) {
    start((struct pinfork_devices){0});
    MUST(open_device("rdma_cm") == DEVICE && bind_port(PORT) == -EACCES && resolve_peer(own_address, PORT + 1) == -EACCES);
    stop();
    start((struct pinfork_devices){.local = (struct pinfork_network[]){{"0.0.0.0/0", PORT, PORT}, {NULL}},
                                   .peers = (struct pinfork_network[]){{"0.0.0.0/0", PORT + 1, PORT + 1}, {NULL}}});
    MUST(open_device("rdma_cm") == DEVICE && bind_port(PORT) == 0 && bind_port(PORT + 1) == -EACCES);
    MUST(resolve_peer(own_address, PORT + 1) == 0 && resolve_peer(own_address, PORT) == -EACCES);
    stop();
}

static int lent = -1;

static int lend_dma_buf(void *context, int descriptor) {
    return descriptor == GUESTS_DMA_BUF ? lent = open("/dev/null", O_RDONLY) : -1;
}

static int64_t register_dma_buf(uint32_t pd, int descriptor) {
    uint32_t keys[2];
    struct ib_uverbs_attr attributes[] = {
        {UVERBS_ATTR_REG_DMABUF_MR_HANDLE},
        {UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE, .data = pd},
        {UVERBS_ATTR_REG_DMABUF_MR_OFFSET, sizeof(uint64_t)},
        {UVERBS_ATTR_REG_DMABUF_MR_LENGTH, sizeof(uint64_t), .data = PAGE},
        {UVERBS_ATTR_REG_DMABUF_MR_IOVA, sizeof(uint64_t)},
        {UVERBS_ATTR_REG_DMABUF_MR_FD, sizeof(uint32_t), .data = descriptor},
        {UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS, sizeof(uint32_t)},
        {UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, sizeof(uint32_t), .data = (uint64_t)&keys[0]},
        {UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, sizeof(uint32_t), .data = (uint64_t)&keys[1]},
    };
    struct ib_uverbs_ioctl_hdr *request = calloc(1, sizeof *request + sizeof attributes);
    *request = (struct ib_uverbs_ioctl_hdr){sizeof *request + sizeof attributes, UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR,
                                            sizeof attributes / sizeof *attributes, .driver_id = RDMA_DRIVER_RXE};
    memcpy(request->attrs, attributes, sizeof attributes);
    int64_t result = run(guest, CALL(ioctl, DEVICE, RDMA_VERBS_IOCTL, (uint64_t)request), PINFORK_DONE).result;
    free(request);
    return result;
}

/* Writes a command whose only input is where its reply goes. */
static void uverbs_command(uint32_t command, void *reply, size_t reply_len) {
    struct { struct ib_uverbs_cmd_hdr header; void *reply; } request = {{command, sizeof request / 4, reply_len / 4}, reply};
    MUST(write_device(&request, sizeof request) == sizeof request);
}

/* Soft-RoCE takes no dma-buf, so this goes only as far as the driver's refusal. */
static void a_dma_buf_is_borrowed_from_the_task_and_closed(void) {
    start((struct pinfork_devices){0});
    struct ib_uverbs_get_context_resp context;
    struct ib_uverbs_alloc_pd_resp pd;
    MUST(open_device("uverbs0") == DEVICE);
    uverbs_command(IB_USER_VERBS_CMD_GET_CONTEXT, &context, sizeof context);
    uverbs_command(IB_USER_VERBS_CMD_ALLOC_PD, &pd, sizeof pd);
    MUST(register_dma_buf(pd.pd_handle, GUESTS_DMA_BUF) == -EOPNOTSUPP);
    task.dma_buf = lend_dma_buf;
    MUST(register_dma_buf(pd.pd_handle, GUESTS_DMA_BUF + 1) == -EOPNOTSUPP && lent == -1);
    MUST(register_dma_buf(pd.pd_handle, GUESTS_DMA_BUF) == -EOPNOTSUPP && lent >= 0 && fcntl(lent, F_GETFD) == -1);
    stop();
}

/* The argument is rxe0's IPv4 address. */
int main(int argc, char **argv) {
    a_hidden_device_has_no_node();
    sysfs_shows_only_the_visible_device();
    sysfs_shows_more_on_request();
    a_limit_holds();
    rdma_cm_takes_only_the_given_addresses(argv[1]);
    a_dma_buf_is_borrowed_from_the_task_and_closed();
    puts("all passed");
}
