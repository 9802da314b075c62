/* pinfork: NETLINK_RDMA for sandbox kernels. cbindgen makes this file from the crate's source.
 *
 * A function that returns int fails with a negative errno. It then writes why into `message`,
 * which is null or has PINFORK_MESSAGE_SIZE bytes. What a guest does wrong is no such failure.
 *
 * A structure starts with its size: set that to sizeof, and whatever you do not use to zero. A
 * program then works with both older and newer libraries, unless it uses a field that they lack.
 *
 * Any threads may share a provider. A socket takes one call at a time. A callback must return,
 * and must not use the socket whose call it serves.
 *
 * The build without std has no host: it imports pinfork_allocate, pinfork_free and pinfork_abort.
 */

#ifndef PINFORK_H
#define PINFORK_H

#include <stddef.h>
#include <stdint.h>

// A guest on x86-64.
#define PINFORK_ARCH_X86_64 1

// A guest on 64-bit Arm.
#define PINFORK_ARCH_AARCH64 2

// The call is none of pinfork's business.
#define PINFORK_NOT_OURS 0

// The call asks for a new socket: give it to `pinfork_socket_open`.
#define PINFORK_OPENS 1

// If the call's `descriptor` is one of pinfork's sockets, give it to `pinfork_socket_call`.
#define PINFORK_USES 2

// The call is over, and has its `result`.
#define PINFORK_DONE 0

// The call blocks. Sleep until the socket is woken or `timeout_ns` has passed, set `waited_ns`,
// and make it again. If a signal comes first, return `result`.
#define PINFORK_WAIT 1

// No call copies an address space.
#define PINFORK_LACKS_FORK 1

// No call changes the protection of pages.
#define PINFORK_LACKS_PROTECT 2

// No call moves pages to another address.
#define PINFORK_LACKS_REMAP 4

// No file can be mapped shared.
#define PINFORK_LACKS_SHARED_FILES 8

// No file can be mapped privately.
#define PINFORK_LACKS_PRIVATE_FILES 16

// Running out of memory ends the sandbox, so no fork fails for that.
#define PINFORK_LACKS_MEMORY_LIMIT 32

// Ordinary pages.
#define PINFORK_PAGES_BASE 0

// Huge pages that a guest gets in place of ordinary ones.
#define PINFORK_PAGES_TRANSPARENT_HUGE 1

// Huge pages that a guest asks for by name.
#define PINFORK_PAGES_HUGETLB 2

// The size of the buffer for a message, with its NUL. A longer message is cut.
#define PINFORK_MESSAGE_SIZE 1024

// The host's devices, kept fresh.
#define PINFORK_DEVICES_HOST 1

// The devices of an inventory file.
#define PINFORK_DEVICES_INVENTORY 2

// No list, so that libibverbs looks in sysfs.
#define PINFORK_DEVICES_UNLISTED 3

// The kernel's side of NETLINK_RDMA in one network namespace.
struct pinfork_provider;

// One open socket, which all descriptors for it share.
struct pinfork_socket;

// One system call of a guest. Set the fields up to `arguments`, and give it to `pinfork_decode`.
struct pinfork_call {
  // Of this structure.
  size_t size;
  // One of `PINFORK_ARCH_*`.
  uint32_t arch;
  // The number of the system call.
  uint64_t number;
  // Its registers.
  uint64_t arguments[6];
  // After `PINFORK_USES`: the descriptor that it is made on.
  int32_t descriptor;
  // After `PINFORK_OPENS`: 1 if the new descriptor is to be closed on exec.
  int32_t close_on_exec;
  // What the guest gets, which is a negative errno if the call fails.
  int64_t result;
  // Unless it is 0, wake those who poll the socket for these events, and calls that wait on it.
  int32_t wake;
  // After `PINFORK_WAIT`: how long to sleep at most, or -1 for no limit.
  int64_t timeout_ns;
  // Before making it again: how long you slept.
  uint64_t waited_ns;
  // pinfork's. It needs no freeing, and may be copied.
  uint64_t state[24];
  // pinfork's.
  uint64_t state_tag;
};

// The process that makes a call.
struct pinfork_guest {
  // Of this structure.
  size_t size;
  // Its process id, as it knows that.
  uint32_t pid;
  // Copies all `len` bytes out of its memory and returns 0, or fails. The address is unchecked.
  int (*read)(void *context, uint64_t address, void *bytes, size_t len);
  // The same into its memory, as its own stores would: a read-only page is a failure.
  int (*write)(void *context, uint64_t address, const void *bytes, size_t len);
  // For those two.
  void *context;
};

// The devices that a provider tells its guests about.
struct pinfork_devices {
  // Of this structure.
  size_t size;
  // One of `PINFORK_DEVICES_*`.
  uint32_t source;
  // For `PINFORK_DEVICES_INVENTORY`: the file's JSON, which need not end in a NUL.
  const char *inventory;
  // How many bytes that has.
  size_t inventory_len;
  // Optional, for `PINFORK_DEVICES_HOST`: an event has come for some socket, so wake all who wait.
  // Any call on the provider or its sockets may call this, and it must not call pinfork.
  void (*wake)(void *context);
  // For `wake`, until the provider and all its sockets are gone.
  void *context;
};

// Your memory manager, as the experiment sees it.
//
// The verdict is only as true as these callbacks. Each must go through the code that a guest's
// request goes through, and a device must reach the frames that its pin holds, never the page
// tables. They return 0 or a negative errno. All fits in 48 MiB, 1,030 pins and 20 spaces.
//
// Those from `fork` on may be null. Guests then hear 0, unless `lacks` declares the feature.
struct pinfork_manager {
  // Of this structure.
  size_t size;
  // For the callbacks.
  void *context;
  // The size of each kind of `PINFORK_PAGES_*`, or 0 for one that no guest can get.
  size_t page_sizes[3];
  // `PINFORK_LACKS_*` for what no guest can ever do.
  uint32_t lacks;
  // 1 for about 50 forks in place of thousands, if your own tests run the whole experiment.
  uint32_t brief;
  // Makes an empty address space.
  int (*new_space)(void *context, void **space);
  // Ends one, whose pins have been released.
  int (*exit)(void *context, void *space);
  // Maps private, anonymous, writable `pages`, at a multiple of their size.
  int (*map)(void *context, void *space, size_t len, uint32_t pages, uint64_t *address);
  // Loads as the CPU does.
  int (*load)(void *context, void *space, uint64_t address, void *bytes, size_t len);
  // Stores as the CPU does.
  int (*store)(void *context, void *space, uint64_t address, const void *bytes, size_t len);
  // Pins as `ibv_reg_mr` does. The range may be unaligned, and may overlap other pins.
  int (*pin)(void *context, void *space, uint64_t address, size_t len, int writable, void **pin);
  // Releases a pin.
  int (*unpin)(void *context, void *pin);
  // Reads as a device does, from `offset` bytes after the pin's first.
  int (*device_read)(void *context, void *pin, size_t offset, void *bytes, size_t len);
  // Writes as a device does.
  int (*device_write)(void *context, void *pin, size_t offset, const void *bytes, size_t len);
  // Forks a space.
  int (*fork)(void *context, void *parent, void **child);
  // Maps new zeros over whole pages, as MAP_FIXED does. A kernel with a fork must have it.
  int (*replace)(void *context, void *space, uint64_t address, size_t len);
  // Makes whole pages read-only or writable, as `mprotect` does.
  int (*protect)(void *context, void *space, uint64_t address, size_t len, int writable);
  // Moves whole pages of one mapping elsewhere, as `mremap` does.
  int (*remap)(void *context, void *space, uint64_t address, size_t len, uint64_t *moved_to);
  // Makes a file of whole pages of `contents`, and maps it writable.
  int (*map_file)(void *context,
                  void *space,
                  const void *contents,
                  size_t len,
                  int shared,
                  uint64_t *address);
  // Leaves a fork of `space` the memory for only so many pages. SIZE_MAX lifts that.
  int (*limit_memory)(void *context, void *space, size_t pages);
};

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Returns `PINFORK_NOT_OURS`, `PINFORK_OPENS` or `PINFORK_USES`.
//
// `close`, `dup`, `poll`, `fstat` and whatever else all sockets do alike are not pinfork's.
int pinfork_decode(struct pinfork_call *call, char *message);

// Runs a call that asks for a new socket, and returns `PINFORK_DONE`.
//
// Give the socket a descriptor. If it is null, the guest gets the call's `result` instead.
int pinfork_socket_open(const struct pinfork_provider *provider,
                        struct pinfork_call *call,
                        struct pinfork_socket **socket,
                        char *message);

// Runs any other call on its socket. Returns `PINFORK_DONE` or `PINFORK_WAIT`.
//
// It never waits for a datagram, but a send may first read the devices of `PINFORK_DEVICES_HOST`.
int pinfork_socket_call(struct pinfork_socket *socket,
                        struct pinfork_call *call,
                        const struct pinfork_guest *guest,
                        char *message);

// Returns the `revents` that `poll` would report if asked for everything.
int pinfork_socket_poll(const struct pinfork_socket *socket, char *message);

// Frees a socket, unless it is null. Call it when its last descriptor is closed.
void pinfork_socket_close(struct pinfork_socket *socket);

// Makes a provider, which says COPY_ON_FORK=0 until one of the next two functions returns 1.
int pinfork_provider_new(const struct pinfork_devices *devices,
                         struct pinfork_provider **provider,
                         char *message);

// Runs the experiment on the kernel that runs this process. Use it if that kernel forks the guests.
//
// Returns what they hear from now on: 1, or 0 with a message that says why.
int pinfork_provider_confirm_host(const struct pinfork_provider *provider, char *message);

// Runs the experiment on your memory manager. Use it if that forks the guests.
//
// Returns what they hear from now on: 1, or 0 with a message that says why. A provider that is
// given to both functions says 0 for good, since only one thing can fork its guests.
int pinfork_provider_confirm_manager(const struct pinfork_provider *provider,
                                     const struct pinfork_manager *manager,
                                     char *message);

// Returns what a guest that asks now would hear, 1 or 0, with a message that says why.
int pinfork_provider_copy_on_fork(const struct pinfork_provider *provider, char *message);

// Passes on the host's monitor events, for a provider of `PINFORK_DEVICES_HOST`.
//
// Returns a descriptor, always the same, that is readable when there are more. Do not close it.
int pinfork_provider_update(const struct pinfork_provider *provider, char *message);

// Frees a provider, unless it is null. Its open sockets go on working.
void pinfork_provider_free(struct pinfork_provider *provider);

// Yours to define, without std: returns so many bytes at a multiple of `alignment`, or null.
extern void *pinfork_allocate(size_t size, size_t alignment);

// Yours to define, without std: frees them, given the same size and alignment.
extern void pinfork_free(void *pointer, size_t size, size_t alignment);

// Yours to define, without std: never returns. Memory ran out, or pinfork has a bug.
extern void pinfork_abort(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PINFORK_H */
