//! Where the fixtures, the C clients, conda-forge's libraries and the VM are.

use std::env;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::run;

/// The absolute form of a path below the workspace's `tests/`.
pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .with_file_name("")
        .join(path)
}

/// A temporary folder that every user can read, so that rootless guests can run from it.
pub fn scratch() -> TempDir {
    let folder = TempDir::with_prefix("pinfork-").expect("a temporary folder");
    fs::set_permissions(&folder, Permissions::from_mode(0o755)).expect("our own folder");
    folder
}

/// The prefix into which `tests/install` puts conda-forge's packages.
pub fn conda() -> PathBuf {
    let home = || PathBuf::from(env::var_os("HOME").unwrap_or_default()).join(".cache");
    env::var_os("XDG_CACHE_HOME")
        .map_or_else(home, PathBuf::from)
        .join("pinfork-tests/conda")
}

/// Compiles the C [`fixture`] `source` into `output`. `flags` follow the source, as libraries must.
#[track_caller]
pub fn compile(source: &str, output: impl Into<PathBuf>, flags: &[&str]) -> PathBuf {
    let output: PathBuf = output.into();
    let mut cc = Command::new("cc");
    cc.args(["-O1", "-Wall", "-Werror", "-o"]).arg(&output);
    run(cc.arg(fixture(source)).args(flags)).success();
    output
}

/// As [`compile`], against the headers and libraries of [`conda`].
#[track_caller]
pub fn compile_with_conda(source: &str, output: impl Into<PathBuf>, flags: &[&str]) -> PathBuf {
    let prefix: String = conda().display().to_string();
    let paths: [String; 3] = [
        format!("-I{prefix}/include"),
        format!("-L{prefix}/lib"),
        format!("-Wl,-rpath,{prefix}/lib"),
    ];
    compile(
        source,
        output,
        &[&paths.each_ref().map(String::as_str), flags].concat(),
    )
}

/// A command that boots the VM of `tests/vm/`. Add its options, then what it is to run.
///
/// `-c efa`, `-c mlx5` and `-c mlx5-roce` plug in the modelled cards of `tests/cards/`.
pub fn vm() -> Command {
    let mut command = Command::new(fixture("vm/run-in-linux-vm"));
    command.args(["-t", "900"]);
    command
}

/// The folder that holds `packages` of another Debian `suite`. A test that calls this, or boots
/// another suite's kernel, is marked `#[ignore]`, which leaves it to `tests/run outside`.
#[track_caller]
pub fn unpack(suite: &str, packages: &[&str]) -> PathBuf {
    let mut command = Command::new(fixture("vm/unpack-from-debian"));
    PathBuf::from(run(command.arg(suite).args(packages)).success().trim_end())
}

/// Copies a file that is to be executed. With `fs::copy`, another test's fork could inherit the open
/// copy, and so make it busy.
#[track_caller]
pub fn copy_program(from: impl AsRef<Path>, to: impl AsRef<Path>) {
    run(Command::new("cp").arg(from.as_ref()).arg(to.as_ref())).success();
}
