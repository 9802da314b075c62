//! Real static programs in the sentry.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use pinfork_mm::host::{self, PinSources};
use pinfork_testkit::{Need, Ran, TempDir, cannot_run, compile, require, run, scratch};

struct Guest {
    program: PathBuf,
    folder: TempDir,
}

impl Guest {
    fn new(name: &str, flags: &[&str]) -> Self {
        let folder = scratch();
        let program = compile(
            &format!("clients/sentry/{name}.c"),
            folder.path().join(name),
            flags,
        );
        Self { program, folder }
    }

    fn run(&self, options: &[&str], arguments: &[&str]) -> Ran {
        let mut sentry = Command::new(env!("CARGO_BIN_EXE_pinfork-sentry"));
        run(sentry
            .current_dir(&self.folder)
            .args(options)
            .arg("--")
            .arg(&self.program)
            .args(arguments))
    }
}

#[test]
fn libibverbs_hears_1_only_from_a_manager_that_passed() {
    require!(
        Need::Package("libibverbs-dev"),
        Need::Package("libnl-route-3-dev")
    );
    let guest = Guest::new(
        "verbs",
        &[
            "-static",
            "-libverbs",
            "-lnl-route-3",
            "-lnl-3",
            "-DRDMA_STATIC_PROVIDERS=none",
        ],
    );
    let ran = guest.run(&[], &[]);
    assert_eq!(ran.stderr, "");
    assert_eq!(
        ran.success(),
        "child has c: IBV_FORK_UNNEEDED\nparent has p: IBV_FORK_UNNEEDED\n"
    );

    let ran = guest.run(&["--plain-cow"], &[]);
    assert!(ran.stderr.contains("COPY_ON_FORK=0; refuted"), "{ran:?}");
    assert_eq!(
        ran.success(),
        "child has c: IBV_FORK_DISABLED\nparent has p: IBV_FORK_DISABLED\n"
    );
}

#[test]
fn dma_after_fork_is_correct_unless_fork_is_plain_copy_on_write() {
    if host::confirm(&PinSources::default())
        .verdict()
        .evidence()
        .is_none()
    {
        return cannot_run("this host has no pin source");
    }
    let guest = Guest::new("dma", &["-static"]);
    let correct = "device sees \"from the parent\": correct\n\
                   parent sees \"from the device\": correct\n\
                   child sees \"before fork\": correct\n";
    assert_eq!(guest.run(&[], &[]).success(), correct);

    let stale = "device sees \"before fork\": STALE\n\
                 parent sees \"from the parent\": STALE\n\
                 child sees \"from the device\": STALE\n";
    let ran = guest.run(&["--plain-cow"], &[]);
    assert_eq!((ran.status, ran.stdout.as_str()), (1, stale));
}

#[test]
fn mapping_calls_faults_and_fork_behave_as_on_linux() {
    for linkage in ["-static", "-static-pie"] {
        let guest = Guest::new("calls", &["-fPIE", linkage]);
        run(Command::new(&guest.program)
            .current_dir(&guest.folder)
            .arg("memory"))
        .success();
        guest.run(&[], &["memory"]).success();
    }
}

#[test]
fn other_calls_are_refused_and_never_reach_the_host() {
    let guest = Guest::new("calls", &["-static"]);
    let path = guest.folder.path().join("made");
    guest
        .run(&[], &["refusals", path.to_str().unwrap()])
        .success();
    assert!(!path.exists());
}

#[test]
fn a_child_that_misbehaves_ends_nobody_but_itself() {
    let guest = Guest::new("calls", &["-static"]);
    guest.run(&[], &["wild"]).success();
    guest.run(&[], &["unrestorable"]).success();
}

#[test]
fn a_damaged_program_is_refused_or_dies_but_the_sentry_does_not() {
    let guest = Guest::new("calls", &["-static"]);
    let intact = fs::read(&guest.program).unwrap();
    // e_entry and e_phoff, then the first segment's p_offset, p_vaddr, p_filesz and p_memsz.
    for field in [24, 32, 64 + 8, 64 + 16, 64 + 32, 64 + 40] {
        for value in [1 << 44, (1 << 63) - 4096, !4095, u64::MAX] {
            let mut program = intact.clone();
            program[field..][..8].copy_from_slice(&value.to_le_bytes());
            fs::write(&guest.program, program).unwrap();
            let ran = guest.run(&[], &["0"]);
            assert!(
                [126, 128 + libc::SIGBUS, 128 + libc::SIGSEGV].contains(&ran.status),
                "{value:#x} at {field}: {ran:?}"
            );
        }
    }
}

#[test]
fn guest_sees_the_described_devices_on_an_inherited_socket() {
    let guest = Guest::new("calls", &["-static"]);
    fs::write(
        guest.folder.path().join("good"),
        r#"{"devices":[{"name":"mlx5_7"}]}"#,
    )
    .unwrap();
    fs::write(
        guest.folder.path().join("bad"),
        r#"{"devices":[{"nmae":"mlx5_7"}]}"#,
    )
    .unwrap();
    assert_eq!(
        guest.run(&["--devices", "good"], &["devices"]).success(),
        "mlx5_7\n"
    );
    assert_eq!(guest.run(&[], &["devices"]).success(), "none\n");
    let ran = guest.run(&["--devices", "bad"], &["devices"]);
    assert!(ran.status == 125 && ran.stderr.contains("nmae"), "{ran:?}");
}

#[test]
fn status_is_the_guests_or_says_why_not() {
    let expect = |ran: Ran, status, text| {
        assert!(ran.status == status && ran.stderr.contains(text), "{ran:?}")
    };
    let guest = Guest::new("calls", &["-static"]);
    expect(guest.run(&[], &["42"]), 42, "");
    expect(guest.run(&[], &["crash"]), 139, "signal 11");
    expect(guest.run(&[], &["deadlock"]), 125, "waiting for ever");
    expect(
        Guest::new("calls", &[]).run(&[], &["0"]),
        126,
        "link it with -static",
    );
    fs::write(&guest.program, "#!/bin/sh\n").unwrap();
    expect(guest.run(&[], &[]), 126, "no ELF program");
    fs::remove_file(&guest.program).unwrap();
    expect(guest.run(&[], &[]), 127, "No such file");
}
