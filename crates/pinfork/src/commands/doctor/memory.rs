//! What a job has done with its memory, as `/proc/PID/smaps` shows it.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, BufRead};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::{fs, mem};

pub(super) const KIB: u64 = 1024;

/// A job's mappings, summed up.
#[derive(Default)]
pub(super) struct Memory {
    pub(super) mappings: u64,
    /// One executable mapping of each file, by its path and inode.
    pub(super) code: BTreeMap<(PathBuf, u64), (u64, u64)>,
    /// The bytes of ordinary memory that `MADV_DONTFORK` keeps from children.
    pub(super) hidden: u64,
    pub(super) has_hugetlb: bool,
    /// By their size, the bytes of hugetlb pages that a fork would have to copy if they are pinned.
    private_hugetlb: BTreeMap<u64, u64>,
}

/// The huge pages of one size that a fork needs, and those that it can have.
#[derive(Clone, Copy)]
pub(super) struct HugePool {
    pub(super) page_size: u64,
    /// Linux counts a job's pinned memory but does not say where it is, so this is the most
    /// that can be pinned: a fork copies a whole huge page for one pinned part of it.
    pub(super) pinned: u64,
    pub(super) free: u64,
}

#[derive(Default)]
struct Mapping {
    range: (u64, u64),
    is_executable: bool,
    inode: u64,
    name: Vec<u8>,
    page_size: u64,
    private_hugetlb: u64,
}

impl Memory {
    pub(super) fn read(smaps: impl BufRead) -> io::Result<Self> {
        let (mut memory, mut mapping) = (Self::default(), Mapping::default());
        for line in smaps.split(b'\n') {
            let line = line?;
            let text = String::from_utf8_lossy(&line);
            let (label, value) = text.split_once(' ').unwrap_or_default();
            let bytes = || {
                value
                    .trim()
                    .trim_end_matches(" kB")
                    .parse::<u64>()
                    .unwrap_or(0)
                    * KIB
            };
            match label {
                "KernelPageSize:" => mapping.page_size = bytes(),
                "Private_Hugetlb:" => mapping.private_hugetlb = bytes(),
                "VmFlags:" => memory.add_flags(&mem::take(&mut mapping), value),
                _ if label.ends_with(':') => {}
                _ => {
                    mapping = Mapping::parse(&line).unwrap_or_default();
                    memory.add_header(&mapping);
                }
            }
        }
        Ok(memory)
    }

    fn add_header(&mut self, mapping: &Mapping) {
        self.mappings += 1;
        if mapping.is_executable && mapping.name.starts_with(b"/") {
            let path = mapping
                .name
                .strip_suffix(b" (deleted)")
                .unwrap_or(&mapping.name);
            let file = (OsStr::from_bytes(path).into(), mapping.inode);
            self.code.insert(file, mapping.range);
        }
    }

    /// The flags are those of proc_pid_smaps(5).
    fn add_flags(&mut self, mapping: &Mapping, flags: &str) {
        let has = |flag| flags.split_whitespace().any(|each| each == flag);
        let (is_hidden, is_hugetlb) = (has("dc"), has("ht"));
        // Drivers keep their own mappings from children, and a reservation holds no bytes.
        let is_drivers = has("io") || has("pf") || has("mm") || has("de") && !is_hugetlb;
        if is_hidden && !is_drivers && has("rd") {
            self.hidden += mapping.range.1.saturating_sub(mapping.range.0);
        }
        self.has_hugetlb |= is_hugetlb;
        if is_hugetlb && !is_hidden && !has("ms") && mapping.page_size > 0 {
            *self.private_hugetlb.entry(mapping.page_size).or_default() += mapping.private_hugetlb;
        }
    }

    /// The pools from which a fork would copy, if the job has pinned so many bytes in all.
    pub(super) fn huge_pools(&self, pinned: u64) -> Vec<HugePool> {
        let pool = |(&page_size, &private): (&u64, &u64)| {
            Some(HugePool {
                page_size,
                pinned: most_pinned(private, page_size, pinned),
                free: free_huge_pages(page_size)?,
            })
        };
        self.private_hugetlb.iter().filter_map(pool).collect()
    }
}

impl Mapping {
    /// From `START-END PERMISSIONS OFFSET DEVICE INODE NAME`. The name may hold any byte.
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut next = || str::from_utf8(fields.next()?).ok();
        let (range, permissions, _, _, inode) = (next()?, next()?, next()?, next()?, next()?);
        let (start, end) = range.split_once('-')?;
        let address = |hex| u64::from_str_radix(hex, 16).ok();
        Some(Self {
            range: (address(start)?, address(end)?),
            is_executable: permissions.contains('x'),
            inode: inode.parse().ok()?,
            name: fields
                .next()
                .unwrap_or_default()
                .trim_ascii_start()
                .to_vec(),
            ..Self::default()
        })
    }
}

impl HugePool {
    /// Where the kernel keeps its settings.
    pub(super) fn folder(page_size: u64) -> String {
        format!("/sys/kernel/mm/hugepages/hugepages-{}kB", page_size / KIB)
    }
}

/// How many huge pages, of `private` bytes in all, can have a part of the `pinned` bytes.
fn most_pinned(private: u64, page_size: u64, pinned: u64) -> u64 {
    (private / page_size).min(pinned / rustix::param::page_size() as u64)
}

/// Those that nobody has reserved, and those that the pool may still grow by.
fn free_huge_pages(page_size: u64) -> Option<u64> {
    let folder = HugePool::folder(page_size);
    let count = |name| {
        let text = fs::read_to_string(format!("{folder}/{name}_hugepages")).ok()?;
        text.trim().parse::<u64>().ok()
    };
    let unreserved = count("free")?.saturating_sub(count("resv")?);
    let growth = count("nr_overcommit")?.saturating_sub(count("surplus")?);
    Some(unreserved.saturating_add(growth))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_pinned_small_page_may_be_in_a_huge_page_of_its_own() {
        let (huge, small) = (2 << 20, rustix::param::page_size() as u64);
        assert_eq!(most_pinned(10 * huge, huge, 6 * small), 6);
        assert_eq!(most_pinned(10 * huge, huge, 10 * huge), 10);
        assert_eq!(most_pinned(10 * huge, huge, 0), 0);
    }

    #[test]
    fn only_ordinary_memory_counts_as_hidden() {
        let smaps = "\
1000-3000 rw-p 00000000 00:00 0                          [heap]
VmFlags: rd wr mr mw me dc ac
3000-4000 rw-s 00000000 00:01 7                          /dev/zero (deleted)
VmFlags: rd wr sh mr mw me ms dc
4000-8000 -w-s 00000000 00:05 9                          /dev/infiniband/uverbs0
VmFlags: wr sh mr mw me ms pf io dc de dd
8000-18000 ---p 00000000 00:00 0
VmFlags: mr mw me dc
18000-19000 r-xp 00000000 00:01 8                        /a b: VmFlags: dc (deleted)
VmFlags: rd ex mr mw me
";
        let memory = Memory::read(smaps.as_bytes()).unwrap();
        assert_eq!((memory.mappings, memory.hidden), (5, 0x3000));
        let file = (PathBuf::from("/a b: VmFlags: dc"), 8);
        assert_eq!(memory.code, [(file, (0x18000, 0x19000))].into());
    }
}
