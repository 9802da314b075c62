/* A job for `doctor --pid`. It loads the libraries named, makes $MAPPINGS mappings, prints its
 * process id, and then echoes its input. It fails if that read is ever interrupted. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int argc, char **argv) {
    while (*++argv)
        if (!dlopen(*argv, RTLD_LAZY)) return fprintf(stderr, "%s\n", dlerror()), 1;
    for (int i = atoi(getenv("MAPPINGS") ?: "0"); i > 0; i--)
        mmap(NULL, 1, i % 2 ? PROT_READ : PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char text[64];
    ssize_t size = readlink("/proc/self", text, sizeof text - 1);
    text[size++] = '\n';
    while (write(1, text, size) > 0 && (size = read(0, text, sizeof text)) > 0) {}
    return size != 0;
}
