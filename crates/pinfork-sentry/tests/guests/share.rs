//! Stock programs under `--share-host`.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;
use std::time::UNIX_EPOCH;

use pinfork_testkit::{Need, fixture, require, run, scratch};
use rustix::fs::{CWD, Mode, mkfifoat};

use crate::{Guest, SENTRY};

#[test]
fn python_reads_the_host_and_changes_nothing() {
    require!(Need::Package("python3"));
    let folder = scratch();
    let file = folder.path().join("file");
    fs::write(&file, "0123456789").unwrap();
    symlink("file", folder.path().join("link")).unwrap();
    mkfifoat(CWD, folder.path().join("fifo"), Mode::RWXU).unwrap();
    let ran = run(Command::new(SENTRY)
        .current_dir(&folder)
        .env("PATH", "/nowhere:/usr/bin")
        .env(
            "STARTED",
            UNIX_EPOCH.elapsed().unwrap().as_secs().to_string(),
        )
        .args(["--share-host", "python3"])
        .arg(fixture("clients/sentry/share.py")));
    assert!(
        ran.status == 0 && ran.stderr.contains("Ran 6 tests"),
        "{}",
        ran.stderr
    );
    assert_eq!(fs::read_to_string(file).unwrap(), "0123456789");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 3);
}

#[test]
fn a_dynamic_program_has_the_same_memory_and_its_bad_arguments_harm_nobody() {
    let guest = Guest::new("calls", &[]);
    guest.run(&["--share-host"], &["memory"]).success();
    guest.run(&["--share-host"], &["wild"]).success();
}

#[test]
fn a_loader_that_is_missing_or_no_regular_file_is_named() {
    for (loader, status) in [("/no/loader", 127), ("/dev/null", 126)] {
        let guest = Guest::new("calls", &[&format!("-Wl,--dynamic-linker={loader}")]);
        let ran = guest.run(&["--share-host"], &["0"]);
        let is_named = ran.stderr.contains(&format!("its loader {loader:?}"));
        assert!(ran.status == status && is_named, "{ran:?}");
        assert_eq!(ran.stderr.contains("no regular file"), status == 126);
    }
}
