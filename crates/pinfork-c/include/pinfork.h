/* pinfork: RDMA and fork for sandbox kernels. cbindgen makes this file from the crate's source.
 *
 * Make one sandbox for your kernel, and get a guest from it for each address space. Give a guest's
 * system calls to pinfork_guest_syscall. Some of its descriptors then stand for pinfork's files.
 *
 * A function that returns int fails with a negative errno. It then writes why into `message`,
 * which is null or has PINFORK_MESSAGE_SIZE bytes.
 *
 * A structure that you fill in starts with its size: set that to sizeof, and whatever you do not
 * use to zero. A program then works with both older and newer libraries, unless it uses a field
 * that they lack.
 *
 * pinfork starts no thread, and any thread may call it. Callbacks run on the thread that calls.
 * They must return, and must not use the file whose call they serve, except to dup it.
 *
 * The build without std has no host, and so no proxy. It imports the last four functions, and each
 * of its files takes one call at a time.
 */

#ifndef PINFORK_H
#define PINFORK_H

#include <stddef.h>
#include <stdint.h>

// The host's devices, kept fresh. Only these can be opened.
#define PINFORK_DEVICES_HOST 1

// The devices of an inventory file.
#define PINFORK_DEVICES_INVENTORY 2

// No list, so that libibverbs looks in sysfs.
#define PINFORK_DEVICES_UNLISTED 3

// Open devices and files of events.
#define PINFORK_LIMIT_FILES 0

// Protection domains, regions, queues and the like.
#define PINFORK_LIMIT_OBJECTS 1

// Guests' memory that is pinned.
#define PINFORK_LIMIT_PINNED_BYTES 2

// The host kernel's memory in queues.
#define PINFORK_LIMIT_QUEUE_BYTES 3

// Registered bytes of dma-bufs.
#define PINFORK_LIMIT_DMA_BUF_BYTES 4

// The inputs and outputs of one call.
#define PINFORK_LIMIT_REQUEST_BYTES 5

// Ids of rdma_cm.
#define PINFORK_LIMIT_CONNECTION_IDS 6

// The backlogs of rdma_cm's listeners.
#define PINFORK_LIMIT_BACKLOG 7

// Ordinary pages.
#define PINFORK_PAGES_BASE 0

// Huge pages that a guest gets in place of ordinary ones.
#define PINFORK_PAGES_TRANSPARENT_HUGE 1

// Huge pages that a guest asks for by name.
#define PINFORK_PAGES_HUGETLB 2

// Any call that copies an address space.
#define PINFORK_FEATURE_FORK (1 << 0)

// `mprotect`. A request makes the pages writable if `on`, and else read-only.
#define PINFORK_FEATURE_PROTECT (1 << 1)

// `mremap`. A request moves the pages, which are of one mapping, and sets `address`.
#define PINFORK_FEATURE_REMAP (1 << 2)

// MAP_SHARED on a file. A request makes one of `contents`, maps it writable, and sets `address`.
#define PINFORK_FEATURE_SHARED_FILES (1 << 3)

// The same with MAP_PRIVATE.
#define PINFORK_FEATURE_PRIVATE_FILES (1 << 4)

// A fork that fails when memory runs out. A request leaves a fork of the space the memory for only
// `len` pages if `on`, and else lifts that limit.
#define PINFORK_FEATURE_MEMORY_LIMIT (1 << 5)

// `munmap`. Pins keep the pages.
#define PINFORK_FEATURE_UNMAP (1 << 6)

// `mprotect` with PROT_NONE.
#define PINFORK_FEATURE_PROTECT_NONE (1 << 7)

// MADV_DONTFORK if `on`, and else MADV_DOFORK.
#define PINFORK_FEATURE_DONT_FORK (1 << 8)

// MADV_DONTNEED. Pins keep the old pages.
#define PINFORK_FEATURE_DISCARD (1 << 9)

// MADV_FREE.
#define PINFORK_FEATURE_FREE_LAZILY (1 << 10)

// `mremap` to `new_len`, with MREMAP_MAYMOVE. A request sets `address`.
#define PINFORK_FEATURE_GROW (1 << 11)

// `brk`. A request adds `len` bytes to the heap, and sets `address`.
#define PINFORK_FEATURE_HEAP (1 << 12)

// Mappings of a card's queues. A request maps `len` bytes of anything in the same way, and sets
// `address`.
#define PINFORK_FEATURE_DEVICE_MAPPINGS (1 << 13)

// System calls that store to a guest's memory. A request stores `contents` as a `read` would, at
// an `address` that may be unaligned.
#define PINFORK_FEATURE_KERNEL_STORES (1 << 14)

// More than one thread. A request has a new thread store `contents`. If `on`, it has that begin a
// fork instead, and does not wait: the next `fork` of the space waits, and gives that child.
#define PINFORK_FEATURE_THREADS (1 << 15)

// `vfork`. A request has such a child store `contents`, and exit.
#define PINFORK_FEATURE_VFORK (1 << 16)

// A guest on x86-64.
#define PINFORK_ARCH_X86_64 1

// A guest on 64-bit Arm.
#define PINFORK_ARCH_AARCH64 2

// The call is not about RDMA, or is one that all files take alike, such as `close`. Run it yourself.
#define PINFORK_NOT_OURS 0

// The call blocks on the file of its first argument. Sleep on `pinfork_file_readiness` for up to
// `timeout_ns`, and make the same call again. If a signal comes first, the guest gets `result`.
#define PINFORK_WAIT 1

// The call is over, and the guest gets its `result`.
#define PINFORK_DONE 2

// The size of the buffer for a message, with its NUL. A longer message is cut.
#define PINFORK_MESSAGE_SIZE 1024

// An open NETLINK_RDMA socket, device or file of events. It counts its references.
struct pinfork_file;

// One address space. The threads of a process share it.
struct pinfork_guest;

// Holds the host's file behind a guest's mapping of a device.
struct pinfork_mapping;

// RDMA for the guests of one kernel, in one network namespace.
struct pinfork_sandbox;

// What the experiment asks of an address space. Each feature says which fields it uses.
struct pinfork_request {
  // One of `PINFORK_FEATURE_*`.
  uint32_t feature;
  // 1 or 0.
  int on;
  // Where some whole pages start.
  uint64_t address;
  // Their length in bytes.
  size_t len;
  // The length that they are to grow to.
  size_t new_len;
  // `len` bytes.
  const void *contents;
};

// Your memory manager: whatever forks the guests, and pins their memory.
//
// It is sound if it keeps two rules, which the experiment tests:
// - A private page that is pinned is never shared. So `pin` first gives the process its own copy,
//   even to read, and `fork` gives the child a copy at once, or fails.
// - No page leaves a pinned frame, unless the guest itself unmaps or discards it.
//
// Callbacks return 0 or a negative errno. They and `context` must last until the sandbox and all
// its guests, files and mappings have been freed.
struct pinfork_kernel {
  // Of this structure.
  size_t size;
  // For the callbacks.
  void *context;
  // The size of each kind of `PINFORK_PAGES_*`, or 0 for one that no guest can get.
  size_t page_sizes[3];
  // The `PINFORK_FEATURE_*` that no guest can ever use. All others must work. A small kernel
  // names the few that it has, as in `~(PINFORK_FEATURE_FORK | PINFORK_FEATURE_PROTECT)`.
  // The probe guest also tries the system calls itself, and uses those that work.
  uint32_t lacks;
  // Makes an empty address space, for `pinfork_guest_spawn`.
  int (*new_space)(void *context, size_t platform, void **space);
  // Copies one, for `pinfork_guest_fork`. It may be null if you lack that feature.
  int (*fork)(void *context, void *parent, size_t platform, void **child);
  // Ends one, for `pinfork_guest_free`. Its pins may outlive it.
  void (*exit)(void *context, void *space);
  // Copies all `len` bytes out of it, or fails. The range is the guest's, unchecked.
  int (*read)(void *context, void *space, uint64_t address, void *bytes, size_t len);
  // The same into it, as its own stores would: this breaks copy-on-write, and fails on a
  // read-only page.
  int (*write)(void *context, void *space, uint64_t address, const void *bytes, size_t len);
  // Pins `len` bytes, and sets `bytes` to where they are in this process, as far into a page as
  // `address` is. This is the only pin: a real driver gets `bytes`, and the experiment reads
  // and writes there. Until `unpin`, the guest and `bytes` must show the same, through any fork.
  //
  // The range may be unaligned and may overlap other pins. It is never empty, and never wraps
  // around. Fail with -EFAULT unless the guest itself may read all of it, or write if `writable`.
  int (*pin)(void *context, void *space, uint64_t address, size_t len, int writable, void **bytes, void **pin);
  // Releases a pin. Any call on a device may do this, and so may closing it.
  void (*unpin)(void *context, void *pin);
  // For the experiment, give either the four callbacks from here or the four from `map`. These
  // are the best, since they take your real faults and system calls.
  //
  // Starts `program` like any other, as a guest of `sandbox`, with blocking pipes as its standard
  // input and output. It is the probe guest: a static Linux program of about 1 KiB that maps,
  // loads, stores and forks when told to. You may keep `sandbox` until `kill` returns.
  int (*launch)(void *context, const struct pinfork_sandbox *sandbox, const void *program, size_t len);
  // Puts `request` on its input, and fills `reply` from its output. If one of its processes dies
  // of a signal no reply will come, so fail then, or after a time.
  int (*exchange)(void *context, const void *request, size_t request_len, void *reply, size_t reply_len);
  // Finds its process that knows itself as `pid`, or returns null. The guest stays yours.
  const struct pinfork_guest *(*guest)(void *context, uint32_t pid);
  // Ends what is left of its processes. It follows each `launch` that succeeded.
  void (*kill)(void *context);
  // These four are for a kernel that cannot run a program yet. Each must go through the code that
  // a guest's request goes through. Their spaces are made with a `platform` of 0.
  //
  // Maps private, anonymous, writable `pages`, at a multiple of their size.
  int (*map)(void *context, void *space, size_t len, uint32_t pages, uint64_t *address);
  // Loads as the CPU does.
  int (*load)(void *context, void *space, uint64_t address, void *bytes, size_t len);
  // Stores as the CPU does.
  int (*store)(void *context, void *space, uint64_t address, const void *bytes, size_t len);
  // Maps new zeros over whole pages, as MAP_FIXED does. Pins keep the old ones.
  int (*replace)(void *context, void *space, uint64_t address, size_t len);
  // Uses a feature that you do not lack, for the experiment. With the probe guest, that is only
  // MEMORY_LIMIT or DEVICE_MAPPINGS. Fail if you do not know the feature. It may be null.
  int (*request)(void *context, void *space, struct pinfork_request *request);
};

// Some ports of some IP addresses.
struct pinfork_network {
  // Such as "10.1.0.0/16" or "::/0". A null ends a list of networks.
  const char *prefix;
  // The lowest port.
  uint16_t first_port;
  // The highest.
  uint16_t last_port;
};

// The devices that a sandbox's guests see, and what they may do with them.
struct pinfork_devices {
  // Of this structure.
  size_t size;
  // One of `PINFORK_DEVICES_*`.
  uint32_t source;
  // For `PINFORK_DEVICES_INVENTORY`: the file's JSON, which need not end in a NUL.
  const char *inventory;
  // How many bytes that has.
  size_t inventory_len;
  // The fields from here on are optional, and are for `PINFORK_DEVICES_HOST`.
  //
  // Hides all devices but those of these names. A null ends the list.
  const char *const *only;
  // Where guests may bind, listen and connect from, through rdma_cm. By default, nowhere.
  const struct pinfork_network *local;
  // Where they may connect to. They hear requests from any port there. By default, nowhere.
  const struct pinfork_network *peers;
  // Other PCI devices for sysfs to show, such as a GPU's "0000:3b:00.0". A null ends the list.
  const char *const *pci_devices;
  // 1 if sysfs is to show the host's other network interfaces too.
  uint64_t shows_interfaces;
  // What all guests together may use of each `PINFORK_LIMIT_*`, or 0 for the default.
  uint64_t limits[8];
};

// One system call of a guest. Set the fields up to `arguments`, and the rest to zero.
struct pinfork_call {
  // Of this structure.
  size_t size;
  // One of `PINFORK_ARCH_*`.
  uint32_t arch;
  // The number of the system call.
  uint64_t number;
  // Its registers.
  uint64_t arguments[6];
  // What the guest gets, which is a negative errno if the call fails.
  int64_t result;
  // After `PINFORK_WAIT`: how long to sleep at most, or -1 for no limit.
  int64_t timeout_ns;
  // Without std, a file has no descriptor to sleep on. Unless this is 0, wake those who poll the
  // call's file for these events, and the calls that wait on it.
  int32_t wake;
  // pinfork's, for a call that waits.
  uint64_t state_tag;
  // pinfork's. It needs no freeing, and may be copied.
  uint64_t state[32];
};

// The thread that makes a call: its process id, and its table of descriptors.
struct pinfork_task {
  // Of this structure.
  size_t size;
  // For the callbacks.
  void *context;
  // What `getpid` gives it.
  uint32_t pid;
  // Gives `file` the lowest free descriptor and returns that, or fails with -EMFILE. If it
  // succeeds, the reference is yours to close.
  int (*install)(void *context, struct pinfork_file *file, int close_on_exec);
  // Returns a `pinfork_file_dup` of the file behind `descriptor`, which is the guest's and may be
  // any number. Returns null if that is not one of pinfork's.
  struct pinfork_file *(*file)(void *context, int descriptor);
  // Closes what `install` gave, when the guest could not be told of it.
  void (*close)(void *context, int descriptor);
  // Optional: returns a new host descriptor for the dma-buf behind the guest's `descriptor`, for a
  // card to register. pinfork closes it. Returns -1 if the guest has no such thing.
  int (*dma_buf)(void *context, int descriptor);
};

// What `stat` reports of a node in /dev/infiniband, a path in /sys or an open file.
struct pinfork_node {
  // A device's name, such as "uverbs0". It is empty for anything else.
  char name[32];
  // `st_mode`.
  uint32_t mode;
  // Of a device's `st_rdev`.
  uint32_t major;
  // The same.
  uint32_t minor;
  // `st_ino`, in /sys.
  uint64_t inode;
  // `st_size`, in /sys.
  uint64_t len;
};

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Makes a sandbox whose guests `kernel` forks, and runs the brief experiment on that kernel.
//
// If the experiment does not confirm, this still succeeds, and guests hear COPY_ON_FORK=0.
int pinfork_sandbox_new(const struct pinfork_kernel *kernel,
                        const struct pinfork_devices *devices,
                        struct pinfork_sandbox **sandbox,
                        char *message);

// The same for a tracer, whose guests are forked by the kernel that runs this process.
//
// Such a guest needs no proxy: let it open the host's own nodes. The experiment forks this process
// a few times, so make the sandbox early.
int pinfork_sandbox_new_on_host(const struct pinfork_devices *devices, struct pinfork_sandbox **sandbox, char *message);

// Returns what a guest that asks now would hear: 1, or 0 with a message that says why.
int pinfork_sandbox_copy_on_fork(const struct pinfork_sandbox *sandbox, char *message);

// Runs the whole experiment, with its thousands of forks, as your own tests should.
//
// Returns 1 if it confirms, or 0 with a message that says why not. A refutation makes guests hear 0
// for good. An experiment that cannot finish changes nothing.
int pinfork_sandbox_confirm(const struct pinfork_sandbox *sandbox, char *message);

// Makes guests hear 0 for good, as when a check of your own finds that a pinned page has moved.
int pinfork_sandbox_withdraw(const struct pinfork_sandbox *sandbox, const char *reason, char *message);

// Frees a sandbox, unless it is null. Its guests and files go on working.
void pinfork_sandbox_free(struct pinfork_sandbox *sandbox);

// Makes a guest with an empty address space, for a first process or an `execve`.
//
// `platform` is whatever your `new_space` needs. On the host, it is the guest's process id.
int pinfork_guest_spawn(const struct pinfork_sandbox *sandbox,
                        size_t platform,
                        struct pinfork_guest **guest,
                        char *message);

// The guest's `fork`. There is no other way to a guest, so each hears about its own kernel.
//
// Copying its descriptors is up to you, with `pinfork_file_dup`.
int pinfork_guest_fork(const struct pinfork_guest *parent,
                       size_t platform,
                       struct pinfork_guest **child,
                       char *message);

// Returns the space that your `new_space` or `fork` made for it. On the host, that is null.
void *pinfork_guest_space(const struct pinfork_guest *guest);

// Frees a guest and ends its address space, unless it is null.
void pinfork_guest_free(struct pinfork_guest *guest);

// Runs a call if it asks for a NETLINK_RDMA socket, or is made on one of pinfork's files.
//
// Give it every system call. It returns `PINFORK_NOT_OURS`, `PINFORK_WAIT` or `PINFORK_DONE`, even
// if the guest's call fails. It never waits for a guest or an event, though it may for a driver.
int pinfork_guest_syscall(const struct pinfork_guest *guest,
                          struct pinfork_call *call,
                          const struct pinfork_task *task,
                          char *message);

// The guest's `open` of `name` in /dev/infiniband. Returns the descriptor that `task` gave the
// file, or the guest's negative errno.
int pinfork_guest_open_device(const struct pinfork_guest *guest,
                              const char *name,
                              int flags,
                              const struct pinfork_task *task,
                              char *message);

// Adds a reference, for `dup`, `fork` or SCM_RIGHTS, and returns `file`. It may be null.
struct pinfork_file *pinfork_file_dup(struct pinfork_file *file);

// Drops a reference, unless `file` is null. That can call `unpin`, so hold no lock that it takes.
void pinfork_file_close(struct pinfork_file *file);

// Returns the `revents` that the guest's `poll` finds at this moment, if it asks for everything.
int pinfork_file_poll(const struct pinfork_file *file, char *message);

// Returns a host descriptor to sleep on, which is always the same and is the file's to close.
//
// It polls as readable while the file has input or an error, and when it may have. After a wake,
// make the waiting call again, or ask `pinfork_file_poll`.
int pinfork_file_readiness(const struct pinfork_file *file, char *message);

// Fills in `node` for the guest's `fstat`.
int pinfork_file_stat(const struct pinfork_file *file, struct pinfork_node *node, char *message);

// The guest's `mmap` of a device's queue. Returns a host descriptor, or the guest's negative errno.
//
// Map it shared, where the guest runs, at `offset`. It is `mapping`'s to close.
int pinfork_file_mmap(const struct pinfork_file *file,
                      int flags,
                      uint64_t offset,
                      struct pinfork_mapping **mapping,
                      char *message);

// Frees a mapping once no guest has any page of it, unless it is null. That too can call `unpin`.
void pinfork_mapping_free(struct pinfork_mapping *mapping);

// Lists guests' /dev/infiniband. Returns how many nodes it has, and fills in up to `room` of them.
int pinfork_sandbox_nodes(const struct pinfork_sandbox *sandbox,
                          struct pinfork_node *nodes,
                          size_t room,
                          char *message);

// The guest's `stat` of `path` below /sys, or its `lstat` unless `follows`.
//
// This and the next three serve a read-only tree of just the devices that guests see. Show it in
// place of the host's /sys. They fail with the guest's errno.
int pinfork_sysfs_stat(const struct pinfork_sandbox *sandbox,
                       const char *path,
                       int follows,
                       struct pinfork_node *node,
                       char *message);

// Returns the length of a file, and copies up to `room` bytes of it. No NUL is added.
//
// Call it at the guest's first `read` and not at `open`: an empty GID slot fails only then.
int pinfork_sysfs_read(const struct pinfork_sandbox *sandbox,
                       const char *path,
                       char *bytes,
                       size_t room,
                       char *message);

// The same for the text of a link.
int pinfork_sysfs_read_link(const struct pinfork_sandbox *sandbox,
                            const char *path,
                            char *bytes,
                            size_t room,
                            char *message);

// The same for the names in a folder, without "." and "..". Each ends in a NUL.
int pinfork_sysfs_list(const struct pinfork_sandbox *sandbox,
                       const char *path,
                       char *bytes,
                       size_t room,
                       char *message);

// Yours to define, without std: returns so many bytes at a multiple of `alignment`, or null.
extern void *pinfork_allocate(size_t size, size_t alignment);

// Yours to define, without std: frees them, given the same size and alignment.
extern void pinfork_free(void *pointer, size_t size, size_t alignment);

// Yours to define, without std: a clock that never goes back, for a guest's timeouts.
extern uint64_t pinfork_now_ns(void);

// Yours to define, without std: never returns. Memory ran out, or pinfork has a bug.
extern void pinfork_abort(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PINFORK_H */
