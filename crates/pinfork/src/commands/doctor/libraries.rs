//! Recognises libibverbs and libfabric by their contents, without loading them.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{Read, Seek};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use elf::ElfStream;
use elf::endian::AnyEndian;
use elf::section::SectionHeader;

/// The first rdma-core whose libibverbs asks the kernel about copy-on-fork.
pub(super) const ASKS_SINCE: u32 = 35;
/// The first that leaves `MADV_DONTFORK` off once it has heard a 1.
pub(super) const TRUSTS_SINCE: u32 = 51;
/// The first libfabric that can ask, if it is built against such an rdma-core.
pub(super) const FABRIC_ASKS_SINCE: &str = "1.13.1";

/// The most that is read of one file or symbol table. Either library is a few MiB.
const READ_LIMIT: u64 = 64 << 20;

/// The call through which both libraries ask.
const ASK: &str = "ibv_is_fork_initialized";

/// A copy of libibverbs.
pub(super) struct Verbs {
    pub(super) path: PathBuf,
    /// That of rdma-core, which only the file's name tells.
    pub(super) version: Option<u32>,
    pub(super) asks: Option<bool>,
    /// Whether a 1 switches its workaround off.
    pub(super) drops_dontfork: Option<bool>,
}

/// A copy of libfabric, or its EFA provider built apart.
pub(super) struct Fabric {
    pub(super) path: PathBuf,
    pub(super) version: Option<String>,
    pub(super) asks: bool,
    /// Whether it has the EFA provider's fork handler, which came in 1.11.
    pub(super) aborts_at_fork: bool,
    pub(super) knows_efa_fork_safe: bool,
}

#[derive(Default)]
pub(super) struct Libraries {
    pub(super) verbs: Vec<Verbs>,
    pub(super) fabric: Vec<Fabric>,
    /// A file that can call `ibv_fork_init`, and does not first ask whether that is needed.
    pub(super) fork_init_caller: Option<PathBuf>,
    pub(super) has_cuda: bool,
    /// Whether a file could not be read, which may then be either library.
    pub(super) has_unread: bool,
}

impl Libraries {
    /// Adds the file that its user calls `path`, and that we can read at `source` if at all.
    pub(super) fn add(&mut self, path: &Path, source: Option<&Path>) {
        let mut file = source.and_then(open);
        let symbols = file.as_mut().and_then(Symbols::read);
        self.has_unread |= symbols.is_none() && file.as_ref().is_none_or(is_elf);
        let symbols = symbols.unwrap_or_default();
        self.has_cuda |= symbols.cuda;
        let is_either = symbols.verbs || symbols.fabric || symbols.fabric_provider;
        if symbols.calls_fork_init && !symbols.calls_ask && !is_either {
            self.fork_init_caller.get_or_insert_with(|| path.to_owned());
        }
        let may_be_fabric = symbols.fabric || symbols.fabric_provider || symbols.calls_verbs;
        let version = release_in_name(path);
        if !(symbols.verbs || may_be_fabric || version.is_some()) {
            return;
        }
        let size = file.as_ref().and_then(|file| file.metadata().ok());
        self.has_unread |= size.is_some_and(|file| file.len() > READ_LIMIT);
        let text = file.and_then(text).unwrap_or_default();
        if symbols.verbs || version.is_some() {
            let by_name = |since| version.map(|version| version >= since);
            let asks = symbols
                .verbs
                .then_some(symbols.defines_ask)
                .or(by_name(ASKS_SINCE));
            // The drivers' private interface has the number of the release that last changed it.
            let is_new = (text.split("IBVERBS_PRIVATE_").skip(1)).any(|rest| {
                rest.split('\0').next().and_then(|n| n.parse().ok()) >= Some(TRUSTS_SINCE)
            });
            let by_content = is_new.then_some(true).or(asks.filter(|asks| !asks));
            self.verbs.push(Verbs {
                path: path.to_owned(),
                version,
                asks,
                drops_dontfork: by_name(TRUSTS_SINCE).or(by_content),
            });
        }
        let aborts_at_fork = text.contains("to the fork() system call");
        if symbols.fabric || may_be_fabric && aborts_at_fork {
            let version = text.split('\0').find(|word| is_fabric_version(word));
            self.fabric.push(Fabric {
                path: path.to_owned(),
                version: version.map(str::to_owned),
                asks: text.contains(ASK),
                aborts_at_fork,
                knows_efa_fork_safe: text.contains("fork_safe\0"),
            });
        }
    }

    /// A libfabric that aborts at a fork whatever the kernel says.
    pub(super) fn deaf_fabric(&self) -> Option<&Fabric> {
        self.fabric
            .iter()
            .find(|copy| copy.aborts_at_fork && !copy.asks)
    }

    pub(super) fn deaf_verbs(&self) -> Option<&Verbs> {
        self.verbs.iter().find(|copy| copy.asks == Some(false))
    }
}

/// A job chooses its files, and opening a device or a pipe could act or hang.
fn open(path: &Path) -> Option<File> {
    fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    File::options()
        .read(true)
        .custom_flags(flags)
        .open(path)
        .ok()
}

/// A compiler that runs inside the job maps other files as code.
fn is_elf(file: &File) -> bool {
    let mut magic = [0; 4];
    file.read_exact_at(&mut magic, 0).is_ok() && magic == elf::abi::ELFMAGIC
}

fn text(mut file: File) -> Option<String> {
    let mut bytes = Vec::new();
    file.rewind().ok()?;
    file.take(READ_LIMIT).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// What the functions that a file defines and calls tell of it.
#[derive(Default)]
struct Symbols {
    verbs: bool,
    defines_ask: bool,
    fabric: bool,
    /// One that was built apart from libfabric.
    fabric_provider: bool,
    /// It may then have libfabric linked into it.
    calls_verbs: bool,
    calls_ask: bool,
    calls_fork_init: bool,
    cuda: bool,
}

impl Symbols {
    /// The full table, where it was not stripped, shows libraries that are linked statically.
    fn read(file: &mut File) -> Option<Self> {
        use elf::abi::{ELFCLASS32, SHT_DYNSYM, SHT_SYMTAB};
        // A file with so many headers that it counts them elsewhere can claim any number.
        let mut header = [0; 64];
        file.read_exact(&mut header).ok()?;
        let counts = if header[4] == ELFCLASS32 { 44 } else { 56 };
        if header[counts..][..2] == [0xff; 2] || header[counts + 4..][..2] == [0; 2] {
            return None;
        }
        let mut elf = ElfStream::<AnyEndian, _>::open_stream(file).ok()?;
        let mut found = Self::default();
        for kind in [SHT_DYNSYM, SHT_SYMTAB] {
            let sections = elf.section_headers();
            let is_small = |section: &&SectionHeader| section.sh_size <= READ_LIMIT;
            let table = sections.iter().find(|section| section.sh_type == kind);
            let names =
                (table.filter(is_small)).and_then(|table| sections.get(table.sh_link as usize));
            let Some(&names) = names.filter(is_small) else {
                continue;
            };
            let names = elf.section_data(&names).ok()?.0.to_vec();
            let (table, _) = match kind {
                SHT_DYNSYM => elf.dynamic_symbol_table().ok()??,
                _ => elf.symbol_table().ok()??,
            };
            for symbol in table.iter() {
                // The names of interest are short, and another may have no end.
                let rest = names.get(symbol.st_name as usize..).unwrap_or_default();
                let name = CStr::from_bytes_until_nul(&rest[..rest.len().min(32)]);
                let name = name.unwrap_or_default().to_str().unwrap_or_default();
                match (name, !symbol.is_undefined()) {
                    // A library that only wraps or stands in for libibverbs has no use for this one.
                    ("ibv_get_sysfs_path", true) => found.verbs = true,
                    (ASK, true) => found.defines_ask = true,
                    ("fi_param_define" | "fi_param_define_", true) => found.fabric = true,
                    ("fi_prov_ini", true) => found.fabric_provider = true,
                    ("ibv_alloc_pd", false) => found.calls_verbs = true,
                    ("cuMemHostAlloc", true) => found.cuda = true,
                    (ASK, false) => found.calls_ask = true,
                    // NCCL loads libibverbs by itself, so no symbol of its own shows the call.
                    ("ibv_fork_init", false) | ("ncclCommInitRank", true) => {
                        found.calls_fork_init = true;
                    }
                    _ => {}
                }
            }
        }
        Some(found)
    }
}

/// rdma-core 44.0 installs `libibverbs.so.1.14.44.0`, where 14 counts additions to the ABI. A
/// wheel puts a hash before the `.so`.
fn release_in_name(path: &Path) -> Option<u32> {
    let name = path.file_name()?.to_str()?.strip_prefix("libibverbs")?;
    let (_, numbers) = name.split_once(".so.1.")?;
    numbers.split('.').nth(1)?.parse().ok()
}

/// Such as `1.11.0` or `1.22.0amzn4.0`, which is what `fi_tostr` prints.
fn is_fabric_version(word: &str) -> bool {
    let starts_with_digit = |part: &str| part.starts_with(|c: char| c.is_ascii_digit());
    let mut parts = word.splitn(3, '.');
    matches!(parts.next(), Some("1" | "2"))
        && parts
            .next()
            .is_some_and(|minor| minor.parse::<u8>().is_ok())
        && parts
            .next()
            .is_some_and(|rest| starts_with_digit(rest) && rest.len() < 16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sparse_file_that_claims_billions_of_sections_is_no_library() {
        let mut bytes = [0; 128];
        bytes[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
        // The first section header follows, and its size is the count.
        (bytes[40], bytes[58]) = (64, 64);
        bytes[96..104].copy_from_slice(&(1u64 << 33).to_le_bytes());
        let folder = pinfork_testkit::scratch();
        let path = folder.path().join("library");
        fs::write(&path, bytes).unwrap();
        let mut file = File::options().read(true).write(true).open(path).unwrap();
        file.set_len(1 << 40).unwrap();
        assert!(Symbols::read(&mut file).is_none());
    }

    #[test]
    fn the_release_is_read_from_the_file_name() {
        for (name, release) in [
            ("libibverbs.so.1.14.44.0", Some(44)),
            ("libibverbs.so.1.1.17", Some(17)),
            ("libibverbs-3fa1c2.so.1.14.48.0", Some(48)),
            ("libibverbs.so.1", None),
            ("libibverbs.so.12.1.60", None),
            ("libmlx5.so.1.24.44.0", None),
        ] {
            assert_eq!(
                release_in_name(&Path::new("/lib").join(name)),
                release,
                "{name}"
            );
        }
    }
}
