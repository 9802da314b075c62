//! Reading and copying pages that a guest or a device may write meanwhile.
//!
//! To Rust, a plain or a volatile access that races is undefined behaviour. Relaxed atomics are
//! allowed to race, and so is assembly that does what they could have done.

use std::ops::Range;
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

/// Reads from byte `start` of `words`.
pub(super) fn load(words: &[AtomicU64], start: usize, bytes: &mut [u8]) {
    for (index, within, part) in in_words(start, bytes.len()) {
        bytes[part].copy_from_slice(&words[index].load(Relaxed).to_ne_bytes()[within]);
    }
}

/// Writes from byte `start` of `words`.
pub(super) fn store(words: &[AtomicU64], start: usize, bytes: &[u8]) {
    for (index, within, part) in in_words(start, bytes.len()) {
        let (word, bytes) = (&words[index], &bytes[part]);
        if let Ok(whole) = bytes.try_into() {
            word.store(u64::from_ne_bytes(whole), Relaxed);
            continue;
        }
        // A guest may be storing to the word's other bytes.
        word.update(Relaxed, Relaxed, |old| {
            let mut new = old.to_ne_bytes();
            new[within.clone()].copy_from_slice(bytes);
            u64::from_ne_bytes(new)
        });
    }
}

/// The index of each word that holds some of `len` bytes from `start`, which of its bytes those
/// are, and where they lie among the `len`.
fn in_words(start: usize, len: usize) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> {
    (start / 8..(start + len).div_ceil(8)).map(move |index| {
        let (first, end) = (start.max(index * 8), (start + len).min(index * 8 + 8));
        (
            index,
            first - index * 8..end - index * 8,
            first - start..end - start,
        )
    })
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
/// The compiler never widens atomics. These wide stores also pass by the cache, as `memcpy`'s do
/// for a large copy.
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
