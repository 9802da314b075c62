//! Which rdma-core a dynamically linked program would get. It is found without being loaded.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// The first release whose libibverbs asks the kernel about copy-on-fork.
pub(super) const ASKS_SINCE: u32 = 35;
/// The first release that leaves `MADV_DONTFORK` off once it has heard a 1.
pub(super) const TRUSTS_SINCE: u32 = 51;

const LIBRARY: &str = "libibverbs.so.1";

pub(super) struct RdmaCore {
    /// libibverbs, with links resolved.
    pub(super) path: PathBuf,
    /// `None` if the file's name does not tell.
    pub(super) version: Option<u32>,
}

impl RdmaCore {
    /// Looks where the dynamic loader would, in its order.
    pub(super) fn find() -> Option<Self> {
        let folders = env::var_os("LD_LIBRARY_PATH").filter(|folders| !folders.is_empty());
        let first = folders.iter().flat_map(env::split_paths);
        // Whatever its format, the cache holds each library's path as a C string.
        let cache = fs::read("/etc/ld.so.cache").unwrap_or_default();
        let cached = (cache.split(|&byte| byte == 0))
            .map(|path| Path::new(OsStr::from_bytes(path)))
            .filter(|path| path.is_absolute() && path.ends_with(LIBRARY))
            .filter_map(|path| path.parent().map(PathBuf::from));
        let multiarch = format!("/usr/lib/{}-linux-gnu", env::consts::ARCH);
        let last = [&multiarch, "/usr/lib64", "/usr/lib"].map(PathBuf::from);
        let mut folders = first.chain(cached).chain(last);
        let path = folders.find_map(|folder| folder.join(LIBRARY).canonicalize().ok())?;
        let version = version(&path);
        Some(Self { path, version })
    }

    /// Whether it is `release` or later, if that is known.
    pub(super) fn is_at_least(&self, release: u32) -> Option<bool> {
        self.version.map(|version| version >= release)
    }
}

/// rdma-core 44.0 installs `libibverbs.so.1.14.44.0`, where 14 counts additions to the ABI.
fn version(path: &Path) -> Option<u32> {
    let numbers = path.file_name()?.to_str()?.strip_prefix(LIBRARY)?;
    numbers.strip_prefix('.')?.split('.').nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_release_is_read_from_the_file_name() {
        for (name, release) in [
            ("libibverbs.so.1.14.44.0", Some(44)),
            ("libibverbs.so.1.1.17", Some(17)),
            ("libibverbs.so.1", None),
            ("libibverbs.so.12.1.60", None),
            ("libibverbs-3fa1c2.so.1.14.44.0", None),
        ] {
            assert_eq!(version(&Path::new("/lib").join(name)), release, "{name}");
        }
    }
}
