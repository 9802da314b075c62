// Prints what a program finds in sysfs.
//
// usage: sysfs walk PATH...    each path and all below it, one to a line, without following links
//        sysfs find            for each path on standard input, where it leads and what it holds
//        sysfs pkey            the first P_Key of each device, as libibverbs reads it
#include <ctype.h>
#include <dirent.h>
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

// Soft-RoCE has 1,024 GIDs, with three files for each. The first few include an empty slot.
enum { LAST_SLOT = 5 };

static void print_contents(const char *path) {
    char text[4096];
    int file = open(path, O_RDONLY);
    ssize_t len = file < 0 ? -1 : read(file, text, sizeof text);
    if (len < 0) printf("cannot %s: %s", file < 0 ? "open" : "read", strerror(errno));
    for (ssize_t i = 0; i < len; i++) putchar(isprint((unsigned char)text[i]) ? text[i] : ' ');
    if (file >= 0) close(file);
}

static int is_wanted(const struct dirent *entry) {
    const char *name = entry->d_name;
    int is_slot = !name[strspn(name, "0123456789")];
    return name[0] != '.' && !(is_slot && atoi(name) > LAST_SLOT);
}

static void walk(const char *path) {
    char other[PATH_MAX] = "";
    struct stat status;
    printf("%s\t", path);
    if (lstat(path, &status)) {
        puts(strerror(errno));
    } else if (S_ISLNK(status.st_mode)) {
        printf("-> %s\n", readlink(path, other, sizeof other - 1) < 0 ? strerror(errno) : other);
    } else if (S_ISREG(status.st_mode)) {
        print_contents(path);
        puts("");
    } else {
        struct dirent **entries;
        int count = scandir(path, &entries, is_wanted, alphasort);
        puts(count < 0 ? strerror(errno) : "a folder");
        for (int i = 0; i < count; i++) {
            snprintf(other, sizeof other, "%s/%s", path, entries[i]->d_name);
            walk(other);
        }
    }
}

static void find(void) {
    char path[PATH_MAX], real[PATH_MAX];
    while (fgets(path, sizeof path, stdin)) {
        path[strcspn(path, "\n")] = 0;
        printf("%s\t%s ", path, realpath(path, real) ? real : strerror(errno));
        print_contents(path);
        puts("");
    }
}

static int print_pkeys(void) {
    for (struct ibv_device **device = ibv_get_device_list(NULL); device && *device; device++) {
        struct ibv_context *context = ibv_open_device(*device);
        __be16 pkey;
        if (!context || ibv_query_pkey(context, 1, 0, &pkey)) return perror((*device)->name), 1;
        printf("%s: %#x\n", (*device)->name, be16toh(pkey));
    }
    return 0;
}

int main(int argc, char **argv) {
    if (argc == 2 && !strcmp(argv[1], "pkey")) return print_pkeys();
    if (argc == 2 && !strcmp(argv[1], "find")) find();
    for (int i = 2; i < argc; i++) walk(argv[i]);
}
