/* What the sentry's guests do on the cards. Starting the sentry is slow in the VM, so one run takes many steps.
 *
 * usage: steps STEP:DEVICE:KIND...        Each prints its own name, and then its outcome. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "link.h"

enum { SIZE = 64, PAGE = 4096 };

static const char *outcome(int error) { return error ? strerrorname_np(error) : "ok"; }

/* Whether the card and the parent still see the same bytes after a fork, and the child its own. */
static const char *fork_and_transfer(struct link *link) {
    /* The far end of each transfer is shared memory, which no kind of fork can move. */
    struct ibv_mr *far = new_region(link, SIZE, MAP_SHARED), *near = new_region(link, SIZE, MAP_PRIVATE);
    int done[2], status;
    strcpy(near->addr, "before fork");
    MUST(!pipe(done));
    if (fork() == 0) _exit(close(done[1]) || read(done[0], &status, 1) || strcmp(near->addr, "before fork"));

    strcpy(near->addr, "from the parent");
    int is_on_time = copy(link, whole(near), whole(far));
    int is_stale = strcmp(far->addr, "from the parent");
    strcpy(far->addr, "from the device");
    is_on_time = is_on_time && copy(link, whole(far), whole(near));
    is_stale |= strcmp(near->addr, "from the device");
    MUST(!close(done[1]) && wait(&status) > 0);
    return !is_on_time ? "missed its deadline" : is_stale || status ? "stale" : "correct";
}

static int transfer(struct link *link, struct ibv_mr *from, struct ibv_mr *to, int times) {
    for (int i = 0; i < times; i++) {
        *(int *)from->addr += 1;
        if (!copy(link, whole(from), whole(to)) || memcmp(from->addr, to->addr, SIZE)) return 0;
    }
    return 1;
}

/* The second resize is to the size that it has, and the library then keeps its buffer. */
static const char *resize(struct link *link) {
    struct ibv_mr *from = new_region(link, SIZE, MAP_PRIVATE), *to = new_region(link, SIZE, MAP_PRIVATE);
    const int sizes[] = {1000, 1001, 20};
    for (int i = 0; i < 3; i++) {
        start_copy(link, whole(from), whole(to));
        MUST_BE_0(ibv_resize_cq(link->cq, sizes[i]));
        if (!finish_copy(link) || !transfer(link, from, to, 50)) return "wrong";
    }
    return "correct";
}

/* Its output is to go into the kernel's trace. The first two marks have nothing between them. */
static const char *transfer_between_marks(struct link *link) {
    struct ibv_mr *from = new_region(link, SIZE, MAP_PRIVATE), *to = new_region(link, SIZE, MAP_PRIVATE);
    /* This touches each page of the queues. */
    int is_right = transfer(link, from, to, 200);
    for (int mark = 0; mark < 4; mark++) {
        if (mark == 3) is_right &= transfer(link, from, to, 1000);
        MUST(write(STDOUT_FILENO, "mark\n", 5) == 5);
    }
    return is_right ? "correct" : "wrong";
}

/* Standard input is a dma-buf of two pages, which `with_dma_buf` filled. */
static const char *read_dma_buf(struct link *link) {
    static char text[SIZE];
    struct ibv_mr *to = new_region(link, SIZE, MAP_PRIVATE), *from;
    /* As NCCL probes. */
    MUST(!ibv_reg_dmabuf_mr(link->pd, 0, 0, 0, -1, 0) && errno != EOPNOTSUPP && errno != EPROTONOSUPPORT);
    MUST(from = ibv_reg_dmabuf_mr(link->pd, PAGE, PAGE, PAGE, STDIN_FILENO, IBV_ACCESS_LOCAL_WRITE));
    MUST(copy(link, (struct ibv_sge){PAGE, SIZE, from->lkey}, whole(to)));
    MUST_BE_0(ibv_dereg_mr(from));
    return memcpy(text, to->addr, SIZE - 1);
}

static const char *open_with_devx(struct link *link) {
    struct mlx5dv_context_attr devx = {.flags = MLX5DV_CONTEXT_FLAGS_DEVX};
    return mlx5dv_open_device(link->context->device, &devx) ? "opened" : "refused";
}

static const char *set_controlled_qkey(struct link *link) {
    struct ibv_qp_attr attr = {.qkey = 0x80000000 | QKEY};
    return outcome(ibv_modify_qp(link->qp, &attr, IBV_QP_QKEY));
}

/* On soft-RoCE, each of these queue pairs takes 256 MiB of the kernel's memory. */
static const char *take_kernel_memory(struct link *link) {
    struct ibv_qp_init_attr attr = {.send_cq = link->cq, .recv_cq = link->cq, .qp_type = IBV_QPT_UD};
    for (int made = 0; made < 2; made++) {
        attr.cap = (struct ibv_qp_cap){131071, 131071, 32, 32};
        if (!ibv_create_qp(link->pd, &attr)) return outcome(errno);
    }
    return outcome(0);
}

static void wait_for_a_line(void) {
    puts("waiting");
    MUST(getchar() == '\n');
}

/* The card is unbound from its driver meanwhile. */
static const char *outlive_the_card(struct link *link) {
    new_region(link, 16 * PAGE, MAP_PRIVATE);
    wait_for_a_line();
    return outcome(ibv_alloc_pd(link->context) ? 0 : errno);
}

/* The device is deleted meanwhile, and another takes over its node. */
static const char *open_after_replug(const char *name) {
    struct ibv_context *context = open_device(name);
    struct ibv_device *device = context->device;
    MUST(!ibv_close_device(context));
    wait_for_a_line();
    return ibv_open_device(device) ? "opened" : "refused";
}

static const struct {
    const char *name;
    const char *(*run)(struct link *);
} STEPS[] = {
    {"fork", fork_and_transfer},  {"resize", resize},          {"marks", transfer_between_marks},
    {"dma-buf", read_dma_buf},    {"devx", open_with_devx},    {"qkey", set_controlled_qkey},
    {"queues", take_kernel_memory}, {"unbind", outlive_the_card},
};

static const char *run(char *words) {
    const char *step = strsep(&words, ":"), *device = strsep(&words, ":");
    if (!strcmp(step, "replug")) return open_after_replug(device);
    for (size_t i = 0; i < sizeof STEPS / sizeof *STEPS; i++) {
        for (enum kind kind = 0; kind < KINDS; kind++) {
            if (strcmp(step, STEPS[i].name) || strcmp(words, KIND_NAMES[kind])) continue;
            struct link link = open_link(device, kind);
            return STEPS[i].run(&link);
        }
    }
    errx(2, "there is no step %s of the kind %s", step, words);
}

int main(int argc, char **argv) {
    setlinebuf(stdout);
    for (int i = 1; i < argc; i++) printf("%s: %s\n", argv[i], run(strdup(argv[i])));
}
