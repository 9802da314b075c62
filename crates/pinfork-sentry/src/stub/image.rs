//! The stub's executable: one page, with its code and its seccomp filter.

use pinfork_mm::manager::PAGE_SIZE;

/// Where that page is. A guest's addresses end here, and Linux puts a new process's stack above it.
pub(super) const BASE: u64 = 0x7e00_0000_0000;

/// After the ELF headers: makes a system call, and stops.
pub(super) const CALL: u64 = BASE + 120;
/// The same for a `clone`, whose new thread waits to be traced.
pub(super) const CLONE: u64 = CALL + 3;
/// A `sock_fprog`, which its instructions follow.
pub(super) const FILTER: u64 = CALL + CODE.len() as u64;
/// A writable page for `recvmsg`. The guest can write to it too, so nothing is read back from it.
pub(super) const SCRATCH: u64 = BASE + PAGE_SIZE;
/// Where the host's vDSO and its data are moved to.
pub(super) const VDSO_AREA: u64 = SCRATCH + PAGE_SIZE;

#[rustfmt::skip]
const CODE: [u8; 24] = [
    0x0f, 0x05,             // CALL:  syscall
    0xcc,                   //        int3
    0x0f, 0x05,             // CLONE: syscall
    0x48, 0x85, 0xc0,       //        test %rax, %rax
    0x74, 0x01,             //        jz   1f
    0xcc,                   //        int3
    0xb8, 34, 0, 0, 0,      // 1:     mov  $SYS_pause, %eax
    0x0f, 0x05,             //        syscall
    0xeb, 0xf7,             //        jmp  1b
    0xcc, 0xcc, 0xcc, 0xcc,
];

/// What the sentry has stubs do. seccomp refuses all else, which stops the vsyscall page: ptrace
/// does not see its calls.
const HOST_CALLS: [i64; 9] = [
    libc::SYS_mmap,
    libc::SYS_munmap,
    libc::SYS_mprotect,
    libc::SYS_mremap,
    libc::SYS_clone,
    libc::SYS_pause,
    libc::SYS_exit,
    libc::SYS_recvmsg,
    libc::SYS_close,
];

/// Each `sock_filter` as a word.
fn filter() -> Vec<u64> {
    let instruction = |code: u32, jump_if_true: u64, operand: u64| {
        u64::from(code) | jump_if_true << 16 | operand << 32
    };
    let load_number = instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0);
    let mut filter = vec![load_number];
    for (call, to_allow) in HOST_CALLS.iter().zip((1..=HOST_CALLS.len() as u64).rev()) {
        let if_equal = libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K;
        filter.push(instruction(if_equal, to_allow, call.cast_unsigned()));
    }
    let refuse = libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32;
    for action in [refuse, libc::SECCOMP_RET_ALLOW] {
        filter.push(instruction(libc::BPF_RET | libc::BPF_K, 0, action.into()));
    }
    filter
}

pub(super) fn program() -> Vec<u8> {
    let filter = filter();
    let instructions_at = FILTER + size_of::<libc::sock_fprog>() as u64;
    let len = instructions_at + size_of_val(&filter[..]) as u64 - BASE;
    #[rustfmt::skip]
    let headers = [
        // The ELF header: 64 bits, little-endian, ET_EXEC, x86-64, one program header.
        0x0001_0102_464c_457f, 0, 0x0001_003e_0002, CALL, 64, 0, 0x0038_0040_0000_0000, 1,
        // PT_LOAD, readable and executable.
        0x0005_0000_0001, 0, BASE, BASE, len, len, PAGE_SIZE,
    ];
    let filter = [filter.len() as u64, instructions_at]
        .into_iter()
        .chain(filter);
    let mut program: Vec<u8> = headers.into_iter().flat_map(u64::to_le_bytes).collect();
    program.extend(CODE);
    program.extend(filter.flat_map(u64::to_le_bytes));
    program
}
