/* Makes the verbs calls that the stock programs leave out, and prints what each one gives. The
 * output is the same natively and in the sentry. It needs rxe0, with its address at GID index 1.
 *
 * usage: verbs_tour [write]      with "write", libibverbs has to use the old write(2) commands */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PAGE = 4096, GID_INDEX = 1, QKEY = 0x1234, ROUTE_HEADER = 40 };

static int write_only;
static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_ah_attr route = {.is_global = 1, .port_num = 1};

/* Stands in for a kernel with no methods, but for those that read GIDs: their fallback is sysfs. */
int ioctl(int fd, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    struct ib_uverbs_ioctl_hdr *header = va_arg(arguments, void *);
    va_end(arguments);
    if (write_only && request == RDMA_VERBS_IOCTL &&
        !(header->object_id == 0 && (header->method_id == 5 || header->method_id == 6))) {
        errno = EPROTONOSUPPORT;
        return -1;
    }
    return syscall(SYS_ioctl, fd, request, header);
}

#define NEED(value) \
    ({ __auto_type needed = (value); if (!needed) { perror(#value); exit(1); } needed; })

static void say(const char *what, int error) {
    printf("%s: %s\n", what, error ? strerrorname_np(error) : "ok");
}

static char *pages(int count, int protection) {
    char *mapped = mmap(NULL, count * PAGE, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    NEED(mapped != MAP_FAILED);
    return mapped;
}

static void try_region(const char *what, void *start, size_t length, int access) {
    struct ibv_mr *mr = ibv_reg_mr_iova2(pd, start, length, (uintptr_t)start, access);
    say(what, mr ? ibv_dereg_mr(mr) : errno);
}

/* The kernel's rxe can do this, and rdma-core's never asks. */
static int reregister(struct ibv_mr *mr, int changes, struct ibv_pd *domain, int access) {
    uint64_t keys, start = (uintptr_t)mr->addr + PAGE;
    struct {
        struct ib_uverbs_cmd_hdr header;
        uint64_t response;
        uint32_t mr, changes;
        uint64_t start, length, iova;
        uint32_t pd, access;
    } command = {{IB_USER_VERBS_CMD_REREG_MR, sizeof command / 4, sizeof keys / 4},
        (uintptr_t)&keys, mr->handle, changes, start, PAGE, start, domain->handle, access};
    return write(context->cmd_fd, &command, sizeof command) < 0 ? errno : 0;
}

static void regions(void) {
    char *writable = pages(2, PROT_READ | PROT_WRITE), *read_only = pages(1, PROT_READ);
    try_region("across pages", writable + 4000, 200, IBV_ACCESS_LOCAL_WRITE);
    try_region("no bytes, aligned", writable, 0, 0);
    try_region("no bytes, unaligned", writable + 1, 0, 0);
    try_region("wrapping around", writable, SIZE_MAX - 1, 0);
    try_region("inaccessible", pages(1, PROT_NONE), PAGE, 0);
    try_region("read-only, to read", read_only, PAGE, IBV_ACCESS_REMOTE_READ);
    try_region("read-only, to write", read_only, PAGE, IBV_ACCESS_LOCAL_WRITE);
    try_region("read-only, for windows", read_only, PAGE, IBV_ACCESS_MW_BIND);
    try_region("remote write alone", writable, PAGE, IBV_ACCESS_REMOTE_WRITE);
    try_region("relaxed ordering", writable, PAGE, IBV_ACCESS_RELAXED_ORDERING);
    try_region("unknown access", writable, PAGE, 1 << 15);

    struct ibv_pd *other = NEED(ibv_alloc_pd(context));
    struct ibv_mr *mr = NEED(ibv_reg_mr(pd, writable, PAGE, IBV_ACCESS_LOCAL_WRITE));
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    say("reregister", reregister(mr, IBV_REREG_MR_CHANGE_PD | IBV_REREG_MR_CHANGE_ACCESS, other, access));
    say("move", reregister(mr, IBV_REREG_MR_CHANGE_TRANSLATION, other, 0));
    say("free a domain in use", NEED(ibv_dealloc_pd(other)));
    say("deregister", ibv_dereg_mr(mr));
    say("free it", ibv_dealloc_pd(other));
}

static struct ibv_qp *ready_qp(enum ibv_qp_type type, struct ibv_cq *cq, struct ibv_srq *srq) {
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .srq = srq, .cap = {8, 8, 1, 1}, .qp_type = type, .sq_sig_all = 1};
    struct ibv_qp *qp = NEED(ibv_create_qp(pd, &init));
    struct ibv_qp_attr attr = {
        .port_num = 1, .qkey = QKEY, .path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num, .ah_attr = route};
    int datagrams = type == IBV_QPT_UD;
    int masks[] = {
        IBV_QP_PKEY_INDEX | IBV_QP_PORT | (datagrams ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS),
        datagrams ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
        IBV_QP_SQ_PSN,
    };
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        NEED(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state - IBV_QPS_INIT]));
    NEED(!ibv_query_qp(qp, &attr, IBV_QP_STATE | IBV_QP_CAP, &init));
    printf("queue pair: state %d, %d sends\n", attr.qp_state, attr.cap.max_send_wr);
    return qp;
}

static void complete(struct ibv_cq *cq, int count) {
    for (struct ibv_wc done; count; count--) {
        while (!ibv_poll_cq(cq, 1, &done)) {}
        printf("completion: %s\n", ibv_wc_status_str(done.status));
    }
}

/* A datagram through resized queues, which raises an event of each kind. */
static void events(void) {
    struct ibv_comp_channel *channel = NEED(ibv_create_comp_channel(context));
    struct ibv_cq *cq = NEED(ibv_create_cq(context, 2, NULL, channel, 0));
    say("resize the completion queue", ibv_resize_cq(cq, 1000));
    struct ibv_srq *srq = NEED(ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {4, 1}}));
    struct ibv_srq_attr size = {.max_wr = 500, .srq_limit = 3};
    say("resize the shared queue", ibv_modify_srq(srq, &size, IBV_SRQ_MAX_WR));
    say("set its limit", ibv_modify_srq(srq, &size, IBV_SRQ_LIMIT));
    NEED(!ibv_query_srq(srq, &size));
    printf("%d completions, %d receives, limit %d\n", cq->cqe, size.max_wr, size.srq_limit);

    struct ibv_qp *qp = ready_qp(IBV_QPT_UD, cq, srq);
    struct ibv_ah *ah = NEED(ibv_create_ah(pd, &route));
    char *buffer = strcpy(pages(2, PROT_READ | PROT_WRITE), "datagram");
    struct ibv_mr *mr = NEED(ibv_reg_mr(pd, buffer, 2 * PAGE, IBV_ACCESS_LOCAL_WRITE));
    struct ibv_sge from = {(uintptr_t)buffer, 9, mr->lkey}, to = {from.addr + PAGE, PAGE, mr->lkey};
    struct ibv_recv_wr receive = {.sg_list = &to, .num_sge = 1}, *bad_receive;
    struct ibv_send_wr send = {
        .sg_list = &from, .num_sge = 1, .opcode = IBV_WR_SEND, .wr.ud = {ah, qp->qp_num, QKEY}}, *bad_send;

    struct ibv_cq *ready;
    void *cookie;
    NEED(!fcntl(channel->fd, F_SETFL, O_NONBLOCK));
    say("no completion yet", ibv_get_cq_event(channel, &ready, &cookie) ? errno : 0);
    NEED(!fcntl(channel->fd, F_SETFL, 0));
    NEED(!ibv_req_notify_cq(cq, 0) && !ibv_post_srq_recv(srq, &receive, &bad_receive));
    say("send", ibv_post_send(qp, &send, &bad_send));
    NEED(!ibv_get_cq_event(channel, &ready, &cookie) && ready == cq);
    ibv_ack_cq_events(cq, 1);
    complete(cq, 2);
    printf("received: %s\n", buffer + PAGE + ROUTE_HEADER);
    struct ibv_async_event event;
    NEED(!ibv_get_async_event(context, &event) && event.element.srq == srq);
    printf("event: %s\n", ibv_event_type_str(event.event_type));
    ibv_ack_async_event(&event);

    union ibv_gid group = {.raw = {0xff, 0x0e, [10] = 0xff, 0xff, 224, 0, 0, 99}};
    say("join a group", ibv_attach_mcast(qp, &group, 0));
    say("destroy a member", NEED(ibv_destroy_qp(qp)));
    say("leave it", ibv_detach_mcast(qp, &group, 0));

    fflush(stdout);
    if (!fork()) {
        say("a child rings the doorbell", ibv_post_send(qp, &(struct ibv_send_wr){
            .opcode = IBV_WR_SEND, .wr.ud = send.wr.ud}, &bad_send));
        exit(0);
    }
    wait(NULL);
    say("destroy it all", ibv_destroy_qp(qp) ?: ibv_destroy_ah(ah) ?: ibv_destroy_srq(srq) ?:
        ibv_destroy_cq(cq) ?: ibv_destroy_comp_channel(channel) ?: ibv_dereg_mr(mr));
}

/* Leaves a window bound, for the exit to clean up. */
static void windows(void) {
    struct ibv_cq *cq = NEED(ibv_create_cq(context, 8, NULL, NULL, 0));
    struct ibv_qp *qp = ready_qp(IBV_QPT_UC, cq, NULL);
    char *buffer = pages(1, PROT_READ | PROT_WRITE);
    struct ibv_mr *mr = NEED(ibv_reg_mr(pd, buffer, PAGE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND));
    say("free a window", ibv_dealloc_mw(NEED(ibv_alloc_mw(pd, IBV_MW_TYPE_1))));
    struct ibv_mw *mw = NEED(ibv_alloc_mw(pd, IBV_MW_TYPE_2));
    struct ibv_send_wr bind = {.opcode = IBV_WR_BIND_MW, .bind_mw = {
        mw, ibv_inc_rkey(mw->rkey), {mr, (uintptr_t)buffer, PAGE, IBV_ACCESS_REMOTE_WRITE}}}, *bad;
    say("bind a window", ibv_post_send(qp, &bind, &bad));
    complete(cq, 1);
    say("deregister under it", ibv_dereg_mr(mr));
}

int main(int argc, char **argv) {
    write_only = argc > 1 && !strcmp(argv[1], "write");
    struct ibv_device **device = NEED(ibv_get_device_list(NULL));
    while (strcmp(ibv_get_device_name(NEED(*device)), "rxe0")) device++;
    context = NEED(ibv_open_device(*device));
    pd = NEED(ibv_alloc_pd(context));
    route.grh = (struct ibv_global_route){.sgid_index = GID_INDEX, .hop_limit = 1};
    NEED(!ibv_query_gid(context, 1, GID_INDEX, &route.grh.dgid));
    struct ibv_port_attr port;
    struct ibv_device_attr_ex card;
    NEED(!ibv_query_port(context, 1, &port) && !ibv_query_device_ex(context, NULL, &card));
    printf("port state %d, at most %d regions\n", port.state, card.orig_attr.max_mr);
    regions();
    events();
    windows();
    puts("done");
    return 0;
}
