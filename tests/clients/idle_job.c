/* A job for `doctor --pid`. It loads the libraries named, prints its process id, and then echoes its
 * input. It fails if that read is ever interrupted. Before that:
 *
 *   MAPPINGS=N    it makes N mappings
 *   HIDE=N        it hides N bytes from its children
 *   MAIN_EXITS=1  its main thread exits, and leaves the rest to another
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static int setting(const char *name) { return atoi(getenv(name) ?: "0"); }

static void echo(void) {
    char text[64];
    ssize_t size = readlink("/proc/self", text, sizeof text - 1);
    text[size++] = '\n';
    while (write(1, text, size) > 0 && (size = read(0, text, sizeof text)) > 0) {}
    exit(size != 0);
}

static void *outlive_main_thread(void *unused) {
    char path[1];
    while (readlink("/proc/self/exe", path, sizeof path) > 0) usleep(1000);
    echo();
    return NULL;
}

int main(int argc, char **argv) {
    while (*++argv)
        if (!dlopen(*argv, RTLD_LAZY)) return fprintf(stderr, "%s\n", dlerror()), 1;
    for (int i = setting("MAPPINGS"); i > 0; i--)
        mmap(NULL, 1, i % 2 ? PROT_READ : PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    size_t hidden = setting("HIDE");
    if (hidden) madvise(mmap(NULL, hidden, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), hidden, MADV_DONTFORK);
    if (!setting("MAIN_EXITS")) echo();
    pthread_t thread;
    pthread_create(&thread, NULL, outlive_main_thread, NULL);
    pthread_exit(NULL);
}
