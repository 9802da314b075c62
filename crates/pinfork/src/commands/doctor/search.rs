//! Which copies of libibverbs and libfabric a job would load, if it were started from here.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::libraries::Libraries;

/// Every copy that is preloaded or in a Python environment, then the first that the loader finds.
pub(super) fn libraries() -> Libraries {
    let preloaded = env::var_os("LD_PRELOAD").unwrap_or_default();
    let preloaded = preloaded.as_bytes().split(|byte| b": ".contains(byte));
    let mut paths = preloaded
        .map(|path| PathBuf::from(OsStr::from_bytes(path)))
        .collect::<Vec<_>>();
    let (own, named, folders) = (
        python_folders(),
        listed("LD_LIBRARY_PATH"),
        loader_folders(),
    );
    for name in ["libibverbs", "libfabric"] {
        let either = |folder: &PathBuf| copy_in(folder, name).or_else(|| renamed_in(folder, name));
        paths.extend(own.iter().filter_map(either));
        let plain = |folders: &[PathBuf]| folders.iter().find_map(|folder| copy_in(folder, name));
        paths.extend(plain(&named));
        paths.extend(named.iter().filter_map(|folder| renamed_in(folder, name)));
        paths.extend(plain(&folders));
    }
    let (mut libraries, mut seen) = (Libraries::default(), Vec::new());
    for path in paths.iter().filter_map(|path| path.canonicalize().ok()) {
        if !seen.contains(&path) {
            libraries.add(&path, Some(&path));
            seen.push(path);
        }
    }
    libraries
}

fn copy_in(folder: &Path, name: &str) -> Option<PathBuf> {
    Some(folder.join(format!("{name}.so.1"))).filter(|path| path.exists())
}

/// The library under the name that a wheel gives it. Only that wheel's programs load it.
fn renamed_in(folder: &Path, name: &str) -> Option<PathBuf> {
    let is_renamed = |file: &str| {
        let rest = file.strip_prefix(name).unwrap_or_default();
        rest.starts_with('-') && rest.contains(".so")
    };
    entries(folder, is_renamed).pop()
}

/// In the loader's order.
fn loader_folders() -> Vec<PathBuf> {
    let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
    let built_in = [&multiarch, "lib64", "lib"]
        .map(|folder| ["/", "/usr"].map(|root| Path::new(root).join(folder)));
    // Only musl's loader looks in the last.
    let last = built_in
        .into_iter()
        .flatten()
        .chain(["/usr/local/lib".into()]);
    (listed("LD_LIBRARY_PATH")
        .into_iter()
        .chain(cached_folders())
        .chain(last))
    .collect()
}

/// Where `ld.so.cache` has either library, by the order of its entries, which is not its strings'.
/// The layout is that of glibc's `struct cache_file_new`, which may follow an older table.
fn cached_folders() -> Vec<PathBuf> {
    const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
    let file = fs::read("/etc/ld.so.cache").unwrap_or_default();
    let start = file.windows(MAGIC.len()).position(|bytes| bytes == MAGIC);
    let cache = &file[start.unwrap_or(file.len())..];
    let word = |at| Some(u32::from_ne_bytes(*cache.get(at..)?.first_chunk()?) as usize);
    let path = |entry| CStr::from_bytes_until_nul(cache.get(word(48 + entry * 24 + 8)?..)?).ok();
    ((0..word(MAGIC.len()).unwrap_or(0)).map_while(path))
        .map(|path| Path::new(OsStr::from_bytes(path.to_bytes())))
        .filter(|path| path.ends_with("libibverbs.so.1") || path.ends_with("libfabric.so.1"))
        .filter_map(|path| path.parent().map(PathBuf::from))
        .collect()
}

/// The folders that a Python environment's programs name themselves: wheels' and conda's `lib`.
fn python_folders() -> Vec<PathBuf> {
    // An image puts its environment on the path, and seldom activates it.
    let bin = listed("PATH")
        .into_iter()
        .find(|bin| bin.join("python3").exists());
    let mut prefixes = [listed("VIRTUAL_ENV"), listed("CONDA_PREFIX")].concat();
    prefixes.extend(bin.and_then(|bin| bin.parent().map(PathBuf::from)));
    let active = listed("CONDA_PREFIX");
    let is_conda =
        |prefix: &&PathBuf| active.contains(prefix) || prefix.join("conda-meta").exists();
    let conda = prefixes
        .iter()
        .filter(is_conda)
        .map(|prefix| prefix.join("lib"));
    let conda = conda.collect::<Vec<_>>();
    // The system's Python also sees what pip has installed for this user and for all.
    if prefixes.iter().all(|prefix| {
        ["/", "/usr", "/usr/local"]
            .map(Path::new)
            .contains(&&**prefix)
    }) {
        prefixes.extend(listed("HOME").iter().map(|home| home.join(".local")));
        prefixes.push("/usr/local".into());
    }
    let sites = (prefixes.iter())
        .flat_map(|prefix| [prefix.join("lib"), prefix.join("lib64")])
        .flat_map(|lib| entries(&lib, |name| name.starts_with("python")))
        .flat_map(|python| entries(&python, |name| name.ends_with("-packages")));
    (listed("PYTHONPATH").into_iter().chain(sites))
        .flat_map(|site| entries(&site, |name| name.ends_with(".libs")))
        .chain(conda)
        .collect()
}

fn listed(variable: &str) -> Vec<PathBuf> {
    let value = env::var_os(variable).filter(|value| !value.is_empty());
    value.iter().flat_map(env::split_paths).collect()
}

fn entries(folder: &Path, keep: impl Fn(&str) -> bool) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    let kept = all.filter(|entry| keep(&entry.file_name().to_string_lossy()));
    let mut paths = kept.map(|entry| entry.path()).collect::<Vec<_>>();
    paths.sort();
    paths
}
