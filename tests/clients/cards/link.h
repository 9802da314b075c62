/* A queue pair that sends to itself, of any kind that the cards have. A call that fails exits with 2. */
#include <err.h>
#include <errno.h>
#include <infiniband/efadv.h>
#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>
#include <string.h>
#include <sys/mman.h>

#define MUST(condition) ((condition) ? (void)0 : err(2, "%s:%d: %s", __FILE__, __LINE__, #condition))
#define MUST_BE_0(call) MUST((errno = (call)) == 0)

/* SRQ is a reliable connection that receives through a shared queue. */
enum kind { RC, SRQ, UC, UD, DC, SRD, KINDS };
static const char *const KIND_NAMES[KINDS] = {"rc", "srq", "uc", "ud", "dc", "srd"};

enum { DEPTH = 16, QKEY = 0x1234, DC_KEY = 0x5678, ROUTING_HEADER = 40 };
/* A model does its work within the doorbell, so a completion that is not there by then never comes. */
enum { POLLS = 100000 };

struct link {
    enum kind kind;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    struct ibv_srq *srq;
    struct ibv_qp *qp, *target; /* They are the same but for DC. */
    struct ibv_ah *ah;
    struct ibv_mr *header;
};

static inline struct ibv_context *open_device(const char *name) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context;
    MUST(devices);
    for (; *devices; devices++) {
        if (strcmp(ibv_get_device_name(*devices), name)) continue;
        MUST(context = ibv_open_device(*devices));
        return context;
    }
    errx(2, "there is no device %s", name);
}

/* A region on pages of its own. `sharing` is MAP_PRIVATE or MAP_SHARED. */
static inline struct ibv_mr *new_region(struct link *link, size_t length, int sharing) {
    void *start = mmap(NULL, length, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    struct ibv_mr *mr;
    MUST(start != MAP_FAILED && (mr = ibv_reg_mr(link->pd, start, length, IBV_ACCESS_LOCAL_WRITE)));
    return mr;
}

static inline struct ibv_ah_attr own_address(struct ibv_context *context) {
    struct ibv_port_attr port;
    MUST_BE_0(ibv_query_port(context, 1, &port));
    struct ibv_ah_attr address = {.dlid = port.lid, .is_global = 1, .grh.hop_limit = 1, .port_num = 1};
    /* On RoCE, the first GID is the interface's link-local address, and the second its IPv4 address. */
    address.grh.sgid_index = port.link_layer == IBV_LINK_LAYER_ETHERNET;
    MUST(!ibv_query_gid(context, 1, address.grh.sgid_index, &address.grh.dgid));
    return address;
}

/* Takes `qp` to INIT, RTR and RTS, setting what each mask names. A mask of -1 ends that early. */
static inline void make_ready(struct ibv_qp *qp, int to_init, int to_receive, int to_send) {
    struct ibv_qp_attr attr = {
        .port_num = 1, .qkey = QKEY, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE, .path_mtu = IBV_MTU_1024,
        .dest_qp_num = qp->qp_num, .ah_attr = own_address(qp->context),
        .min_rnr_timer = 12, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
    };
    const int masks[] = {to_init | IBV_QP_PKEY_INDEX | IBV_QP_PORT, to_receive, to_send};
    for (int step = 0; step < 3 && masks[step] != -1; step++) {
        attr.qp_state = IBV_QPS_INIT + step;
        MUST_BE_0(ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[step]));
    }
}

static inline void create_queue_pairs(struct link *link) {
    static const enum ibv_qp_type types[KINDS] = {
        [RC] = IBV_QPT_RC, [SRQ] = IBV_QPT_RC, [UC] = IBV_QPT_UC, [UD] = IBV_QPT_UD,
        [DC] = IBV_QPT_DRIVER, [SRD] = IBV_QPT_DRIVER,
    };
    struct ibv_qp_init_attr_ex attr = {
        .send_cq = link->cq, .recv_cq = link->cq, .srq = link->srq, .qp_type = types[link->kind], .sq_sig_all = 1,
        .cap = {.max_send_wr = DEPTH, .max_send_sge = 1},
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .pd = link->pd,
        .send_ops_flags = IBV_QP_EX_WITH_SEND,
    };
    if (!link->srq) attr.cap.max_recv_wr = DEPTH, attr.cap.max_recv_sge = 2;
    if (link->kind == SRD) {
        struct efadv_qp_init_attr srd = {.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD};
        MUST(link->target = link->qp = efadv_create_qp_ex(link->context, &attr, &srd, sizeof srd));
    } else if (link->kind == DC) {
        struct ibv_qp_init_attr_ex target = attr;
        struct mlx5dv_qp_init_attr dc = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC};
        dc.dc_init_attr = (struct mlx5dv_dc_init_attr){.dc_type = MLX5DV_DCTYPE_DCT, .dct_access_key = DC_KEY};
        target.comp_mask = IBV_QP_INIT_ATTR_PD;
        MUST(link->target = mlx5dv_create_qp(link->context, &target, &dc));
        dc.dc_init_attr = (struct mlx5dv_dc_init_attr){.dc_type = MLX5DV_DCTYPE_DCI};
        attr.srq = NULL;
        MUST(link->qp = mlx5dv_create_qp(link->context, &attr, &dc));
    } else {
        MUST(link->target = link->qp = ibv_create_qp_ex(link->context, &attr));
    }
}

static inline void connect_queue_pairs(struct link *link) {
    const int path = IBV_QP_AV | IBV_QP_PATH_MTU, peer = path | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    const int retries = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    if (link->kind == RC || link->kind == SRQ) {
        make_ready(link->qp, IBV_QP_ACCESS_FLAGS, peer | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER, retries);
    } else if (link->kind == UC) {
        make_ready(link->qp, IBV_QP_ACCESS_FLAGS, peer, IBV_QP_SQ_PSN);
    } else if (link->kind == DC) {
        make_ready(link->target, IBV_QP_ACCESS_FLAGS, path | IBV_QP_MIN_RNR_TIMER, -1);
        make_ready(link->qp, 0, path, retries);
    } else {
        make_ready(link->qp, IBV_QP_QKEY, 0, IBV_QP_SQ_PSN);
    }
}

static inline struct link open_link(const char *device, enum kind kind) {
    struct link link = {.kind = kind, .context = open_device(device)};
    MUST(link.pd = ibv_alloc_pd(link.context));
    MUST(link.cq = ibv_create_cq(link.context, DEPTH, NULL, NULL, 0));
    if (kind == SRQ || kind == DC)
        MUST(link.srq = ibv_create_srq(link.pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, 1}}));
    create_queue_pairs(&link);
    connect_queue_pairs(&link);
    struct ibv_ah_attr address = own_address(link.context);
    MUST(link.ah = ibv_create_ah(link.pd, &address));
    link.header = new_region(&link, ROUTING_HEADER, MAP_SHARED);
    return link;
}

static inline struct ibv_sge whole(struct ibv_mr *mr) {
    return (struct ibv_sge){(uintptr_t)mr->addr, mr->length, mr->lkey};
}

static inline void start_copy(struct link *link, struct ibv_sge from, struct ibv_sge to) {
    struct ibv_sge sinks[] = {whole(link->header), to};
    int has_header = link->kind == UD;
    struct ibv_recv_wr *refused, receive = {.sg_list = sinks + !has_header, .num_sge = 1 + has_header};
    MUST_BE_0(link->srq ? ibv_post_srq_recv(link->srq, &receive, &refused) : ibv_post_recv(link->qp, &receive, &refused));

    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(link->qp);
    ibv_wr_start(qp);
    ibv_wr_send(qp);
    if (link->kind == UD || link->kind == SRD) ibv_wr_set_ud_addr(qp, link->ah, link->qp->qp_num, QKEY);
    if (link->kind == DC) mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), link->ah, link->target->qp_num, DC_KEY);
    ibv_wr_set_sge(qp, from.lkey, from.addr, from.length);
    MUST_BE_0(ibv_wr_complete(qp));
}

/* Whether the send and the receive both completed in time. */
static inline int finish_copy(struct link *link) {
    int left = 2;
    for (int polls = 0; left && polls < POLLS; polls++) {
        struct ibv_wc completion;
        left -= ibv_poll_cq(link->cq, 1, &completion) == 1 && completion.status == IBV_WC_SUCCESS;
    }
    return !left;
}

static inline int copy(struct link *link, struct ibv_sge from, struct ibv_sge to) {
    start_copy(link, from, to);
    return finish_copy(link);
}
