/* Preloaded, it makes one program see a kernel without NETLINK_RDMA. Unlike the filter of deny.c,
 * it can be kept from that program's children, by taking LD_PRELOAD out of their environment. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <sys/socket.h>

#include <linux/netlink.h>

int socket(int family, int type, int protocol) {
    int (*next)(int, int, int) = dlsym(RTLD_NEXT, "socket");
    if (family != AF_NETLINK || protocol != NETLINK_RDMA) return next(family, type, protocol);
    errno = EPROTONOSUPPORT;
    return -1;
}
