//! The crate on stand-ins for CUDA and GDRCopy, whose GPU is a real host pin.

mod chain;
mod fork;
mod sys;

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs, thread};

use pinfork_testkit::{
    Need, available, cuda_toolkit, run, stand_in_for_cuda, stand_in_for_gdrcopy,
};

/// Holds a folder for each library that a case can name.
static LIBRARIES: LazyLock<PathBuf> = LazyLock::new(|| {
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join("gpu");
    let _ = fs::remove_dir_all(&root);
    let folder = |name| {
        fs::create_dir_all(root.join(name)).unwrap();
        root.join(name)
    };
    stand_in_for_cuda(&folder("cuda"));
    stand_in_for_gdrcopy(&folder("gdrcopy"), &[]);
    stand_in_for_gdrcopy(&folder("old-gdrcopy"), &["-DOLD"]);
    let stub = cuda_toolkit().join("lib/stubs/libcuda.so");
    symlink(stub, folder("stub").join("libcuda.so.1")).unwrap();
    root
});

/// Runs `test` in a process of its own, which has these libraries and `NAME=VALUE` settings, and
/// returns its standard error. That process is this test again, so it does nothing in other calls.
fn on(libraries: &str, settings: &str, test: impl FnOnce()) -> Option<String> {
    let case = format!("{libraries}: {settings}");
    if let Ok(chosen) = env::var("GPU_CASE") {
        if chosen == case {
            test();
            println!("the case ran");
        }
        return None;
    }
    if !available(&[Need::Conda, Need::Package("liburing-dev"), Need::Root]) {
        return None;
    }
    let folders = libraries
        .split_whitespace()
        .map(|name| LIBRARIES.join(name));
    let path = env::join_paths(folders).unwrap();
    let mut again = Command::new(env::current_exe().unwrap());
    again.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
    again.envs(
        settings
            .split_whitespace()
            .filter_map(|s| s.split_once('=')),
    );
    let ran = run(again.env("GPU_CASE", &case).env("LD_LIBRARY_PATH", path));
    assert!(
        ran.status == 0 && ran.stdout.contains("the case ran"),
        "{case}: {ran:#?}"
    );
    Some(ran.stderr)
}
