//! The guest for arm64.

pub(in crate::probe) const ELF_MACHINE: u16 = 183;

/// Linux's system calls.
pub(in crate::probe) mod number {
    pub(in crate::probe) const CLOSE: i64 = 57;
    pub(in crate::probe) const PIPE2: i64 = 59;
    pub(in crate::probe) const READ: i64 = 63;
    pub(in crate::probe) const WRITE: i64 = 64;
    pub(in crate::probe) const EXIT: i64 = 93;
    pub(in crate::probe) const EXIT_GROUP: i64 = 94;
    pub(in crate::probe) const GETPID: i64 = 172;
    pub(in crate::probe) const BRK: i64 = 214;
    pub(in crate::probe) const MUNMAP: i64 = 215;
    pub(in crate::probe) const MREMAP: i64 = 216;
    pub(in crate::probe) const CLONE: i64 = 220;
    pub(in crate::probe) const MMAP: i64 = 222;
    pub(in crate::probe) const MPROTECT: i64 = 226;
    pub(in crate::probe) const MADVISE: i64 = 233;
    pub(in crate::probe) const WAIT4: i64 = 260;
    pub(in crate::probe) const MEMFD_CREATE: i64 = 279;
}

// x19 holds the buffer, and x20 how much has been read or written. Across a system call, x21 to
// x25 hold what a helper needs.
super::assemble!(
    "
    mov x19, {buffer}
2:  mov x20, 0
3:  mov x8, {read}
    mov x0, 0
    add x1, x19, x20
    mov x2, {buffer_len}
    sub x2, x2, x20
    svc 0
    cmp x0, 0
    b.le 9f
    add x20, x20, x0
    cmp x20, 8
    b.lo 3b
    ldr x9, [x19]
    cmp x20, x9
    b.lo 3b

    ldr x0, [x19, {wake}]
    cbz x0, 4f
    mov x8, {write}
    mov x1, x19
    mov x2, 1
    svc 0
    cmp x0, 0
    b.le 9f

4:  ldr x8, [x19, {number}]
    tbnz x8, 63, 5f
    ldr x21, [x19, {helper}]
    ldr x22, [x19, {sleep}]
    ldr x23, [x19, {to}]
    ldr x24, [x19, {from}]
    ldr x25, [x19, {count}]
    ldp x0, x1, [x19, {arguments}]
    ldp x2, x3, [x19, {arguments} + 16]
    ldp x4, x5, [x19, {arguments} + 32]
    svc 0
    cbz x21, 23f
    cbz x0, 24f
    str x0, [x19, {result}]
    b 8f
23: str x0, [x19, {result}]
    cbnz x0, 6f

5:  ldr x0, [x19, {sleep}]
    cbz x0, 6f
    mov x8, {read}
    mov x1, x19
    mov x2, 1
    svc 0
    cmp x0, 0
    b.le 9f

6:  ldr x0, [x19, {to}]
    ldr x1, [x19, {from}]
    ldr x2, [x19, {count}]
    cbz x2, 8f
22: ldrb w9, [x1], 1
    strb w9, [x0], 1
    subs x2, x2, 1
    b.ne 22b

8:  mov x20, 0
7:  mov x8, {write}
    mov x0, 1
    add x1, x19, x20
    add x1, x1, {result}
    ldr x2, [x19, {reply_len}]
    subs x2, x2, x20
    b.eq 2b
    svc 0
    add x20, x20, x0
    cmp x0, 0
    b.gt 7b

9:  mov x8, {exit_group}
    mov x0, 1
    svc 0

24: cbz x25, 26f
    ldrb w9, [x24], 1
    strb w9, [x23], 1
    sub x25, x25, 1
    b 24b
26: cbz x22, 25f
    mov x8, {clone}
    mov x0, {sigchld}
    mov x1, 0
    svc 0
    cbnz x0, 25f
    str x22, [x19, {sleep}]
    str xzr, [x19, {count}]
    mov x9, 8
    str x9, [x19, {reply_len}]
    b 5b

25: mov x1, {helper_result}
    add x1, x19, x1
    str x0, [x1]
    mov x8, {write}
    mov x0, x21
    mov x2, 8
    svc 0
    cmp x0, 0
    b.le 9b
    mov x8, {exit}
    mov x0, 0
    svc 0
    b 9b
    "
);
