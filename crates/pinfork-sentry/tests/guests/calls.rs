//! Static programs, with nothing of the host's.

use std::fs;
use std::process::{Command, Stdio};

use pinfork_testkit::{Need, Ran, require, run};

use crate::share::has_pin_source;
use crate::{CORRECT, Guest, STALE, is_refuted};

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
    assert!(is_refuted(&ran), "{ran:?}");
    assert_eq!(
        ran.success(),
        "child has c: IBV_FORK_DISABLED\nparent has p: IBV_FORK_DISABLED\n"
    );
}

#[test]
fn dma_after_fork_is_correct_unless_fork_is_plain_copy_on_write() {
    if !has_pin_source() {
        return;
    }
    let guest = Guest::new("dma", &["-static"]);
    assert_eq!(guest.run(&[], &[]).success(), CORRECT);
    let ran = guest.run(&["--plain-cow"], &[]);
    assert_eq!((ran.status, ran.stdout.as_str()), (1, STALE));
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
fn a_process_that_waits_or_spins_stalls_no_other() {
    let guest = Guest::new("calls", &["-static"]);
    let mut native = Command::new(&guest.program);
    native.arg("waits");
    for mut command in [native, guest.command(&[], &["waits"])] {
        // Nothing is written to its input, and nothing is read from its output.
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let _input = child.stdin.take();
        assert!(child.wait().unwrap().success(), "{command:?}");
    }
}

#[test]
fn forks_waits_reads_and_paths_behave_as_on_linux() {
    let guest = Guest::new("calls", &["-static"]);
    run(Command::new(&guest.program).args(["everyday", "/dev/null"])).success();
    guest.run(&[], &["everyday", "/dev/dma"]).success();
    (guest.run(&["--share-host"], &["everyday", "/dev/null"])).success();
}

#[test]
fn the_experiment_confirms_and_leaves_no_frame_behind() {
    let ran = Guest::new("calls", &["-static"]).run(&["--verbose"], &["0"]);
    assert!(ran.stderr.contains("COPY_ON_FORK=1"), "{ran:?}");
    assert!(
        ran.stderr
            .ends_with("; 0 bytes of frames are in use, 0 pinned\n"),
        "{ran:?}"
    );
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
        for value in [1 << 47, (1 << 63) - 4096, !4095, u64::MAX] {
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
        r#"{"devices":[{"name":"mlx5_7"},{"name":"efa_0"}]}"#,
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
    let only = |name| guest.run(&["--devices", "good", "--only", name], &["devices"]);
    assert_eq!(only("efa_0").success(), "none\n");
    assert_eq!(only("efa_0, mlx5_7").success(), "mlx5_7\n");
    let ran = only("mlx5_8");
    assert!(
        ran.status == 125 && ran.stderr.contains("no device \"mlx5_8\""),
        "{ran:?}"
    );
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
        guest.run(&["--devices", "host"], &["pause"]),
        125,
        "waiting for ever",
    );
    expect(
        Guest::new("calls", &[]).run(&[], &["0"]),
        126,
        "link it with -static",
    );
    fs::write(&guest.program, "echo\n").unwrap();
    expect(guest.run(&[], &[]), 126, "no ELF program");
    fs::remove_file(&guest.program).unwrap();
    expect(guest.run(&[], &[]), 127, "No such file");
}
