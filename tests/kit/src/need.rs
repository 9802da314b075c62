//! The rule for a test that cannot run: it says so aloud, and under `tests/run` it fails.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs, io, thread};

use crate::conda;

/// Something that a test needs and that a machine with only Rust on it may lack.
#[derive(Clone, Copy, Debug)]
pub enum Need {
    /// A program on `PATH`.
    Program(&'static str),
    /// A Debian package.
    Package(&'static str),
    /// conda-forge's rdma-core, libfabric and UCX, under [`conda`].
    Conda,
    /// User id 0.
    Root,
    /// Unprivileged user namespaces.
    UserNamespaces,
    /// All that [`vm`](crate::vm) needs.
    Vm,
}

impl Need {
    fn is_met(self) -> bool {
        let says = |program: &str, args: &[&str], text: &str| {
            let output = Command::new(program).args(args).output();
            output.is_ok_and(|o| o.status.success() && o.stdout.starts_with(text.as_bytes()))
        };
        match self {
            Self::Program(name) => env::split_paths(&env::var_os("PATH").unwrap_or_default())
                .any(|folder| folder.join(name).is_file()),
            Self::Package(name) => says(
                "dpkg-query",
                &["-Wf", "${db:Status-Status}", name],
                "installed",
            ),
            Self::Conda => conda().join("lib/libibverbs.so.1").exists(),
            Self::Root => fs::metadata(Path::new("/proc/self")).is_ok_and(|m| m.uid() == 0),
            Self::UserNamespaces => says("unshare", &["-rn", "true"], ""),
            Self::Vm => ["qemu-system-x86", "busybox-static", "xz-utils", "iproute2"]
                .into_iter()
                .all(|name| Self::Package(name).is_met()),
        }
    }
}

/// Whether every need is met. Calls [`cannot_run`] otherwise.
pub fn available(needs: &[Need]) -> bool {
    let missing: Vec<&Need> = needs.iter().filter(|need| !need.is_met()).collect();
    if !missing.is_empty() {
        cannot_run(&format!("it needs {missing:?}"));
    }
    missing.is_empty()
}

/// Announces that the current test is skipped, or fails it if `PINFORK_TESTS_MUST_RUN` is set.
pub fn cannot_run(why: &str) {
    let test = thread::current().name().unwrap_or("a test").to_owned();
    assert!(
        env::var_os("PINFORK_TESTS_MUST_RUN").is_none(),
        "{test} cannot run: {why}"
    );
    // The test harness captures `eprintln!`, but not a direct write.
    let _ = writeln!(io::stderr(), "SKIPPED {test}: {why}; see tests/run");
}

/// Leaves the test unless every [`Need`] is met.
#[macro_export]
macro_rules! require {
    ($($need:expr),+ $(,)?) => {
        if !$crate::available(&[$($need),+]) {
            return;
        }
    };
}
