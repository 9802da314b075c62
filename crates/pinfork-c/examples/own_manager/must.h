#include <err.h>

/* Ends the sandbox if a call to the host has failed. */
#define MUST(condition) ((condition) ? (void)0 : err(1, "%s", #condition))
