/* Prints what libibverbs believes about fork: UNNEEDED if it heard COPY_ON_FORK=1. */
#include <infiniband/verbs.h>
#include <stdio.h>

int main(void) {
    static const char *const names[] = {[IBV_FORK_DISABLED] = "IBV_FORK_DISABLED",
                                        [IBV_FORK_ENABLED] = "IBV_FORK_ENABLED",
                                        [IBV_FORK_UNNEEDED] = "IBV_FORK_UNNEEDED"};
    puts(names[ibv_is_fork_initialized()]);
}
