//! Stock programs under `--share-host`.

use std::fs;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::UnixListener;
use std::process::{Command, Stdio};
use std::time::UNIX_EPOCH;

use pinfork_mm::host::{self, PinSources};
use pinfork_testkit::{Need, Ran, cannot_run, fixture, require, run, scratch};
use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::{Pid, Signal, kill_process};

use crate::{Guest, SENTRY};

#[test]
fn python_reads_the_host_and_changes_nothing() {
    require!(Need::Package("python3"));
    let folder = scratch();
    let file = folder.path().join("file");
    fs::write(&file, "0123456789").unwrap();
    symlink("file", folder.path().join("link")).unwrap();
    mkfifoat(CWD, folder.path().join("fifo"), Mode::RWXU).unwrap();
    let _listener = UnixListener::bind(folder.path().join("socket")).unwrap();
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
        ran.status == 0 && ran.stderr.contains("Ran 7 tests"),
        "{}",
        ran.stderr
    );
    assert_eq!(fs::read_to_string(file).unwrap(), "0123456789");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 4);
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

#[test]
fn processes_signals_descriptors_and_files_behave_as_on_linux() {
    require!(Need::Package("python3"));
    let python = "/usr/bin/python3";
    for command in [
        &[python][..],
        &[SENTRY, "--share-host", "--write", ".", python],
    ] {
        let folder = scratch();
        let mut python = Command::new(command[0]);
        python.current_dir(&folder).args(&command[1..]);
        let ran = run(python.arg(fixture("clients/sentry/like_linux.py")));
        assert!(
            ran.status == 0 && ran.stderr.contains("Ran 21 tests"),
            "{command:?}: {}",
            ran.stderr
        );
    }
}

#[test]
fn a_guest_changes_the_host_only_in_the_folders_that_it_was_given() {
    let folder = scratch();
    let (given, other) = (folder.path().join("given"), folder.path().join("other"));
    fs::create_dir(&given).unwrap();
    fs::write(&other, "intact").unwrap();
    let own = folder.path().with_extension("own");
    let script = r#"
        echo kept >given/file && echo gone >"$0" && cat "$0" || exit 1
        ln -s ../other given/link && chmod u+s given/file || exit 2
        for attempt in 'echo >given/link' 'echo >given/../other' 'ln other given/hard' 'mv other given' \
            'exec 3<other; echo >/proc/self/fd/3' 'touch other' 'rm other' 'mv given moved'; do
            if (eval "$attempt") 2>/dev/null; then echo "$attempt"; fi
        done
        grep CapEff /proc/self/status"#;
    let mut sentry = Command::new(SENTRY);
    sentry
        .current_dir(&folder)
        .args(["--share-host", "--write", "given", "sh", "-c", script]);
    assert_eq!(
        run(sentry.arg(&own)).success(),
        "gone\nCapEff:\t0000000000000000\n"
    );
    assert_eq!(fs::read_to_string(given.join("file")).unwrap(), "kept\n");
    assert_eq!(
        given.join("file").metadata().unwrap().mode() & libc::S_ISUID,
        0
    );
    assert_eq!(fs::read_to_string(other).unwrap(), "intact");
    assert!(!own.exists());

    let ran = run(Command::new(SENTRY).args(["--write", "/no/folder", "true"]));
    assert!(
        ran.status == 125 && ran.stderr.contains("/no/folder"),
        "{ran:?}"
    );
}

#[test]
fn a_signal_to_the_sentry_reaches_the_guests_handler() {
    let script = "trap 'exit 9' TERM; echo; while :; do sleep 0.05; done";
    let mut sentry = Command::new(SENTRY);
    sentry.args(["--share-host", "sh", "-c", script]);
    let mut sentry = sentry.stdout(Stdio::piped()).spawn().unwrap();
    sentry
        .stdout
        .as_mut()
        .unwrap()
        .read_exact(&mut [0])
        .unwrap();
    kill_process(Pid::from_child(&sentry), Signal::TERM).unwrap();
    assert_eq!(sentry.wait().unwrap().code(), Some(9));
}

/// Whether the host can pin memory for `/dev/dma`.
pub(crate) fn has_pin_source() -> bool {
    let found = host::confirm(&PinSources::default().only(["io_uring"]).unwrap());
    let has_one = found.verdict().evidence().is_some();
    if !has_one {
        cannot_run("this host denies io_uring");
    }
    has_one
}

#[test]
fn pinned_memory_stays_put_however_a_process_is_started() {
    if has_pin_source() {
        let ran = Guest::new("spawn", &[]).run(&["--share-host"], &[]);
        assert_eq!(ran.success(), "system\npopen\nposix_spawn\nvfork\nsetsid\n");
    }
}

/// For `racing_threads.c` under `--verbose`.
pub(crate) fn assert_no_wrong_byte_and_no_leak(ran: Ran) {
    let last = ran.stderr.lines().last().unwrap_or_default();
    assert_eq!(ran.status, 0, "{}{last}", ran.stdout);
    assert!(
        last.ends_with("; 0 bytes of frames are in use, 0 pinned"),
        "{last}"
    );
}

#[test]
fn eight_threads_see_no_wrong_byte_while_another_forks_unless_fork_is_plain_copy_on_write() {
    if has_pin_source() {
        let guest = Guest::new("racing_threads", &["-static"]);
        assert_no_wrong_byte_and_no_leak(guest.run(&["--verbose"], &["1000"]));
        let ran = guest.run(&["--plain-cow"], &["1000"]);
        assert!(ran.status == 1 && ran.stdout.contains("STALE"), "{ran:?}");
    }
}
