/* A stand-in for libibverbs.so.1: one card with two active ports, of which only the first has an
 * address, and on which creating a completion queue fails with EFAULT. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* The real header's macros would rename these functions, so the few fields needed are by offset. */
enum { PORT_ACTIVE = 4, LID_AT = 34, LINK_LAYER_AT = 46, INFINIBAND = 1, ETHERNET = 2 };

static char object[1024];
static void *list[] = {object, NULL};

void **ibv_get_device_list(int *len) { return *len = 1, list; }
void ibv_free_device_list(void **devices) {}
const char *ibv_get_device_name(void *device) { return "card0"; }
void *ibv_open_device(void *device) { return object; }
int ibv_close_device(void *context) { return 0; }
void *ibv_alloc_pd(void *context) { return object; }
int ibv_dealloc_pd(void *domain) { return 0; }
void *ibv_create_cq(void *context, int entries, void *user, void *channel, int vector) { return errno = EFAULT, NULL; }

int ibv_query_port(void *context, unsigned char port, unsigned char *attributes) {
    if (port > 2) return EINVAL;
    memcpy(attributes, &(int){PORT_ACTIVE}, sizeof(int));
    memcpy(attributes + LID_AT, &(short){port == 1}, sizeof(short));
    attributes[LINK_LAYER_AT] = port == 1 ? INFINIBAND : ETHERNET;
    return 0;
}

#define NEVER_REACHED(name) void name(void) { abort(); }
NEVER_REACHED(ibv_query_gid)
NEVER_REACHED(ibv_reg_mr)
NEVER_REACHED(ibv_dereg_mr)
NEVER_REACHED(ibv_destroy_cq)
NEVER_REACHED(ibv_create_qp)
NEVER_REACHED(ibv_modify_qp)
NEVER_REACHED(ibv_destroy_qp)
NEVER_REACHED(ibv_create_ah)
NEVER_REACHED(ibv_destroy_ah)
NEVER_REACHED(ibv_wc_status_str)
