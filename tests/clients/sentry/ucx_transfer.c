/* UCX: registers a buffer, and has the card put it and get it, before a fork and after. Exits with 1
 * if the card and the parent have come apart. Choose the transport with UCX_TLS. */
#include <err.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include "report.h"

#define MUST(call) check(#call, call)

/* Large enough that UCX gives the card this memory, and not a copy of it. */
enum { SIZE = 256 << 10, MIDDLE = SIZE / 2 };

static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h endpoint;
static ucp_rkey_h far_key;
static struct region { char *bytes; ucp_mem_h handle; } near, far;

static void check(const char *call, ucs_status_t status) {
    if (status != UCS_OK) errx(2, "%s: %s", call, ucs_status_string(status));
}

static ucs_status_t wait_for(ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) ucp_worker_progress(worker);
    ucp_request_free(request);
    return status;
}

static void register_region(struct region *region, int sharing) {
    region->bytes = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    ucp_mem_map_params_t range = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = region->bytes,
        .length = SIZE,
    };
    MUST(ucp_mem_map(context, &range, &region->handle));
}

static void connect_to_itself(void) {
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA};
    ucp_worker_attr_t own = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    MUST(ucp_init(&wanted, NULL, &context));
    MUST(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));
    MUST(ucp_worker_query(worker, &own));
    ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = own.address};
    MUST(ucp_ep_create(worker, &peer, &endpoint));
}

static void transfer(int is_put) {
    ucp_request_param_t how = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = near.handle};
    uintptr_t remote = (uintptr_t)far.bytes;
    if (is_put) MUST(wait_for(ucp_put_nbx(endpoint, near.bytes, SIZE, remote, far_key, &how)));
    else MUST(wait_for(ucp_get_nbx(endpoint, near.bytes, SIZE, remote, far_key, &how)));
    MUST(wait_for(ucp_ep_flush_nbx(endpoint, &(ucp_request_param_t){0})));
}

int main(void) {
    void *packed_key;
    size_t length;
    connect_to_itself();
    register_region(&near, MAP_PRIVATE);
    /* The other end of each transfer is shared memory, which no kind of fork can move. */
    register_region(&far, MAP_SHARED);
    MUST(ucp_rkey_pack(context, far.handle, &packed_key, &length));
    MUST(ucp_ep_rkey_unpack(endpoint, packed_key, &far_key));

    strcpy(near.bytes + MIDDLE, "before fork");
    transfer(1);
    if (strcmp(far.bytes + MIDDLE, "before fork")) errx(2, "the transfer before the fork is wrong");

    int done[2], status;
    if (pipe(done)) err(2, "pipe");
    if (fork() == 0) {
        if (close(done[1]) || read(done[0], &status, 1)) err(2, "the pipe");
        _exit(report("child", near.bytes + MIDDLE, "before fork"));
    }
    strcpy(near.bytes + MIDDLE, "from the parent");
    transfer(1);
    int stale = report("device", far.bytes + MIDDLE, "from the parent");

    strcpy(far.bytes + MIDDLE, "from the device");
    transfer(0);
    stale |= report("parent", near.bytes + MIDDLE, "from the device");
    if (close(done[1]) || wait(&status) < 0) err(2, "wait");
    _exit(stale || status);
}
