//! Which copies of libibverbs and libfabric a job would load, if it were started from here.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::libraries::Libraries;

/// Every copy that is preloaded or inside a wheel, and then the first that the loader would find.
pub(super) fn libraries() -> Libraries {
    let preloaded = env::var_os("LD_PRELOAD").unwrap_or_default();
    let preloaded = preloaded.as_bytes().split(|byte| b": ".contains(byte));
    let mut paths = preloaded
        .map(|path| PathBuf::from(OsStr::from_bytes(path)))
        .collect::<Vec<_>>();
    let (wheels, folders) = (wheel_folders(), loader_folders());
    for name in ["libibverbs", "libfabric"] {
        paths.extend(wheels.iter().filter_map(|folder| copy_in(folder, name)));
        paths.extend(folders.iter().find_map(|folder| copy_in(folder, name)));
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

/// The library under its own name, or under the one that a wheel gives it.
fn copy_in(folder: &Path, name: &str) -> Option<PathBuf> {
    let plain = Some(folder.join(format!("{name}.so.1"))).filter(|path| path.exists());
    let is_renamed = |file: &str| {
        let rest = file.strip_prefix(name).unwrap_or_default();
        rest.starts_with('-') && rest.contains(".so")
    };
    plain.or_else(|| entries(folder, is_renamed).pop())
}

/// In the loader's order. conda's programs name their own `lib` first.
fn loader_folders() -> Vec<PathBuf> {
    let conda = listed("CONDA_PREFIX")
        .into_iter()
        .map(|prefix| prefix.join("lib"));
    // Whatever its format, the cache holds each library's path as a C string.
    let cache = fs::read("/etc/ld.so.cache").unwrap_or_default();
    let cached = (cache.split(|&byte| byte == 0))
        .map(|path| Path::new(OsStr::from_bytes(path)))
        .filter(|path| path.ends_with("libibverbs.so.1") || path.ends_with("libfabric.so.1"))
        .filter(|path| path.is_absolute())
        .filter_map(|path| path.parent().map(PathBuf::from));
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
        .chain(conda)
        .chain(cached)
        .chain(last))
    .collect()
}

/// The `NAME.libs` folders in which the active Python's wheels keep their own copies.
fn wheel_folders() -> Vec<PathBuf> {
    let active = ["VIRTUAL_ENV", "CONDA_PREFIX"]
        .into_iter()
        .flat_map(listed)
        .next();
    let prefix = active.unwrap_or_else(|| "/usr/local".into());
    let pythons = entries(&prefix.join("lib"), |name| name.starts_with("python"));
    let sites =
        (pythons.iter()).flat_map(|python| entries(python, |name| name.ends_with("-packages")));
    (listed("PYTHONPATH").into_iter().chain(sites))
        .flat_map(|site| entries(&site, |name| name.ends_with(".libs")))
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
