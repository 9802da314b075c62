/* Preloaded into pinfork, this makes every trapped call restart once, at the worst moment: just before
 * the answer, SIGUSR1 takes the thread out of its call. The filter must lack WAIT_KILLABLE_RECV.
 * As before Linux 5.14, adding a descriptor cannot also be the answer.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct seccomp_notif latest;
/* By thread id. */
static bool was_interrupted[1 << 22];

int ioctl(int fd, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    if (request == SECCOMP_IOCTL_NOTIF_ADDFD && ((struct seccomp_notif_addfd *)argument)->flags & SECCOMP_ADDFD_FLAG_SEND)
        return errno = EINVAL, -1;
    if (request == SECCOMP_IOCTL_NOTIF_SEND && ((struct seccomp_notif_resp *)argument)->id == latest.id &&
        (was_interrupted[latest.pid] ^= true)) {
        syscall(SYS_tkill, latest.pid, SIGUSR1);
        while (!syscall(SYS_ioctl, fd, SECCOMP_IOCTL_NOTIF_ID_VALID, &latest.id)) usleep(100);
    }
    int result = syscall(SYS_ioctl, fd, request, argument);
    if (request == SECCOMP_IOCTL_NOTIF_RECV && !result) latest = *(struct seccomp_notif *)argument;
    return result;
}
