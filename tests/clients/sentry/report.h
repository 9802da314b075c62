#include <stdio.h>
#include <string.h>

/* Prints what somebody sees in a buffer, and returns whether that is stale. */
static inline int report(const char *who, const char *seen, const char *expected) {
    int stale = strcmp(seen, expected) != 0;
    printf("%s sees \"%s\": %s\n", who, seen, stale ? "STALE" : "correct");
    fflush(stdout);
    return stale;
}
