//! The crate on stand-ins for CUDA and GDRCopy, whose GPU is a real host pin.

mod chain;
#[path = "../../../../tests/compat/gpu.rs"]
mod compat;
mod fork;
mod sys;

use std::os::unix::fs::symlink;
use std::process::Command;
use std::{env, thread};

use pinfork_testkit::{
    Need, available, cuda_toolkit, run, scratch, stand_in_for_cuda, stand_in_for_gdrcopy,
};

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
    let folder = scratch();
    for library in libraries.split_whitespace() {
        match library {
            "cuda" => stand_in_for_cuda(folder.path()),
            "gdrcopy" => stand_in_for_gdrcopy(folder.path(), &[]),
            "old-gdrcopy" => stand_in_for_gdrcopy(folder.path(), &["-DOLD"]),
            "stub" => {
                let stub = cuda_toolkit().join("lib/stubs/libcuda.so");
                symlink(stub, folder.path().join("libcuda.so.1")).unwrap();
            }
            _ => panic!("no library {library}"),
        }
    }
    let mut again = Command::new(env::current_exe().unwrap());
    again.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
    again.envs(settings.split_whitespace().filter_map(|s| s.split_once('=')));
    let ran = run(again.env("GPU_CASE", &case).env("LD_LIBRARY_PATH", folder.path()));
    assert!(ran.status == 0 && ran.stdout.contains("the case ran"), "{case}: {ran:#?}");
    Some(ran.stderr)
}
