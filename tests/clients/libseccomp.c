/* Compiles rules with the real libseccomp, making the calls that runc and crun make, and writes
 * the BPF program to standard output. Exits 3 if libseccomp rejects a rule.
 *
 * Input: DEFAULT_ACTION ARCH_COUNT ARCH... then, for each rule,
 *        CALL ACTION CONDITION_COUNT (ARGUMENT OPERATOR VALUE VALUE_TWO)...  */
#include <errno.h>
#include <inttypes.h>
#include <seccomp.h>
#include <stdio.h>
#include <string.h>

int main(void) {
    unsigned fallback, action, count, op;
    char name[64];
    if (scanf("%u %u", &fallback, &count) != 2) return 2;
    scmp_filter_ctx filter = seccomp_init(fallback);
    while (count--) {
        if (scanf("%63s", name) != 1) return 2;
        int error = seccomp_arch_add(filter, seccomp_arch_resolve_name(name));
        if (error && error != -EEXIST) return 2;
    }
    while (scanf("%63s %u %u", name, &action, &count) == 3) {
        struct scmp_arg_cmp conditions[6];
        if (count > 6) return 2;
        for (unsigned i = 0; i < count; i++) {
            struct scmp_arg_cmp *c = &conditions[i];
            if (scanf("%u %u %" SCNu64 " %" SCNu64, &c->arg, &op, &c->datum_a, &c->datum_b) != 4) return 2;
            c->op = op;
        }
        int call = seccomp_syscall_resolve_name(name);
        if (action == fallback || call == __NR_SCMP_ERROR) continue;
        int error = seccomp_rule_add_array(filter, action, call, count, conditions);
        if (error) {
            fprintf(stderr, "a rule for %s: %s\n", name, strerror(-error));
            return 3;
        }
    }
    return seccomp_export_bpf(filter, 1) ? 3 : 0;
}
