/* Registers scattered pages with UCX, and prints how many mappings the process gained by it.
 * UCX reports success even once they have run out, so the count is the only sign.
 *
 * usage: ucx_mappings REGISTRATIONS
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

static long mappings(void) {
    long lines = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    if (!maps) perror("/proc/self/maps"), exit(2);
    for (int c; (c = getc_unlocked(maps)) != EOF;) lines += c == '\n';
    fclose(maps);
    return lines;
}

static void check(const char *call, ucs_status_t status) {
    if (status != UCS_OK) fprintf(stderr, "%s: %s\n", call, ucs_status_string(status)), exit(2);
}

int main(int argc, char **argv) {
    if (argc != 2) return fputs("usage: ucx_mappings REGISTRATIONS\n", stderr), 2;
    long count = atol(argv[1]), page = sysconf(_SC_PAGESIZE);
    ucp_context_h context;
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA};
    check("ucp_init", ucp_init(&wanted, NULL, &context));

    char *buffer = mmap(NULL, 2 * count * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (buffer == MAP_FAILED) return perror("mmap"), 2;
    long before = mappings();
    for (long i = 0; i < count; i++) {
        ucp_mem_h handle;
        ucp_mem_map_params_t range = {
            .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
            .address = buffer + 2 * i * page,
            .length = page,
        };
        check("ucp_mem_map", ucp_mem_map(context, &range, &handle));
    }
    printf("UCX %s gained %ld mappings\n", ucp_get_version_string(), mappings() - before);
    fflush(stdout);
    _exit(0);
}
