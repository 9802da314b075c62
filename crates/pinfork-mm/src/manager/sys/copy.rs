//! Reading and copying pages that a guest or a device may write meanwhile.
//!
//! To Rust, a plain or a volatile access that races is undefined behaviour. Relaxed atomics are
//! allowed to race, and so is assembly that does what they could have done.

use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// # Safety
///
/// `pages` are whole pages, which stay mapped, readable and writable for `'a`.
pub(super) unsafe fn words<'a>(pages: NonNull<[u8]>) -> &'a [AtomicU64] {
    let len = pages.len() / size_of::<AtomicU64>();
    // SAFETY: pages are aligned, any bits are a valid word, and atomics may be written by others.
    unsafe { slice::from_raw_parts(pages.as_ptr().cast(), len) }
}

pub(super) fn is_zero(words: &[AtomicU64]) -> bool {
    let any_set = |line: &[AtomicU64]| line.iter().fold(0, |set, word| set | word.load(Relaxed));
    words.chunks(8).all(|line| any_set(line) == 0)
}

/// Copies between runs of whole pages of the same length. A write to `from` meanwhile can tear the
/// copy, as it can on Linux.
#[cfg(not(target_arch = "x86_64"))]
pub(super) fn copy(from: &[AtomicU64], to: &[AtomicU64]) {
    for (from, to) in from.iter().zip(to) {
        to.store(from.load(Relaxed), Relaxed);
    }
}

/// Copies between runs of whole pages of the same length. A write to `from` meanwhile can tear the
/// copy, as it can on Linux.
///
/// The compiler never widens atomics, and a loop of them has half of `memcpy`'s speed. These stores
/// pass by the cache, as `memcpy`'s do for a large copy.
#[cfg(target_arch = "x86_64")]
pub(super) fn copy(from: &[AtomicU64], to: &[AtomicU64]) {
    let len = size_of_val(from);
    assert!(len > 0 && len.is_multiple_of(64) && from.len() == to.len());
    assert!(to.as_ptr().addr().is_multiple_of(16));
    // SAFETY: the loop stays within both slices, whose words may be written through a shared
    // reference. The fence orders its stores before later ones, as Rust expects of all stores.
    unsafe {
        std::arch::asm!(
            "2:",
            "movdqu {a}, [{from} + {at}]",
            "movdqu {b}, [{from} + {at} + 16]",
            "movdqu {c}, [{from} + {at} + 32]",
            "movdqu {d}, [{from} + {at} + 48]",
            "movntdq [{to} + {at}], {a}",
            "movntdq [{to} + {at} + 16], {b}",
            "movntdq [{to} + {at} + 32], {c}",
            "movntdq [{to} + {at} + 48], {d}",
            "add {at}, 64",
            "cmp {at}, {len}",
            "jb 2b",
            "sfence",
            from = in(reg) from.as_ptr(),
            to = in(reg) to.as_ptr(),
            len = in(reg) len,
            at = inout(reg) 0_usize => _,
            a = out(xmm_reg) _,
            b = out(xmm_reg) _,
            c = out(xmm_reg) _,
            d = out(xmm_reg) _,
            options(nostack),
        );
    }
}
