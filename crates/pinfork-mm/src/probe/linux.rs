//! Linux's numbers that are the same on x86-64 and arm64.

pub(super) const PROT_NONE: u64 = 0;
pub(super) const PROT_READ: u64 = 1;
const PROT_WRITE: u64 = 2;
pub(super) const PROT_READ_WRITE: u64 = PROT_READ | PROT_WRITE;

pub(super) const MAP_SHARED: u64 = 1;
pub(super) const MAP_PRIVATE: u64 = 2;
pub(super) const MAP_FIXED: u64 = 0x10;
const MAP_ANONYMOUS: u64 = 0x20;
pub(super) const MAP_PRIVATE_ANONYMOUS: u64 = MAP_PRIVATE | MAP_ANONYMOUS;
pub(super) const MAP_HUGETLB: u64 = 0x4_0000;
pub(super) const MAP_HUGE_SHIFT: u32 = 26;

pub(super) const MREMAP_MAYMOVE: u64 = 1;
pub(super) const MREMAP_FIXED: u64 = 2;

pub(super) const MADV_DONTNEED: u64 = 4;
pub(super) const MADV_FREE: u64 = 8;
pub(super) const MADV_DONTFORK: u64 = 10;
pub(super) const MADV_DOFORK: u64 = 11;
pub(super) const MADV_HUGEPAGE: u64 = 14;

const CLONE_VM: u64 = 0x100;
const CLONE_FS: u64 = 0x200;
const CLONE_FILES: u64 = 0x400;
const CLONE_SIGHAND: u64 = 0x800;
const CLONE_VFORK: u64 = 0x4000;
const CLONE_THREAD: u64 = 0x1_0000;
const CLONE_SYSVSEM: u64 = 0x4_0000;
pub(super) const CLONE_A_THREAD: u64 =
    CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM;
pub(super) const CLONE_AS_VFORK: u64 = CLONE_VM | CLONE_VFORK;

pub(super) const EPERM: i32 = 1;
pub(super) const ENOMEM: i32 = 12;
pub(super) const EINVAL: i32 = 22;
pub(super) const ENOSYS: i32 = 38;
pub(super) const EOPNOTSUPP: i32 = 95;
