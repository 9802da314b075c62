//! Which libibverbs and libfabric the doctor finds, and what it says of them.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use pinfork_testkit::{Deny, Need, compile, conda, require, run, scratch, unpack};
use serde_json::json;

use super::{diagnose, has_io_uring};
use crate::{PINFORK, pinfork};

pub(super) const DEBIAN: &str = "/usr/lib/x86_64-linux-gnu";

fn hearing_1() -> Command {
    pinfork(&["run", "--always-serve", "--", PINFORK])
}

/// Debian's libfabric, with its question to libibverbs turned into one about something else.
pub(super) fn libfabric_that_never_asks(folder: &Path) -> PathBuf {
    let mut bytes = fs::read(format!("{DEBIAN}/libfabric.so.1")).unwrap();
    let name = b"ibv_is_fork_initialized";
    let at = bytes.windows(name.len()).position(|w| w == name).unwrap();
    bytes[at..][..name.len()].copy_from_slice(b"ibv_is_spoon_available_");
    fs::write(folder.join("libfabric.so.1"), bytes).unwrap();
    folder.join("libfabric.so.1")
}

#[test]
fn rdma_core_is_held_against_both_thresholds() {
    if !has_io_uring() {
        return;
    }
    for (version, asks, drops, advice) in [
        (34, false, false, "never asks the kernel"),
        (35, true, false, "whether a job needs RDMAV_FORK_SAFE"),
        (50, true, false, "Upgrade rdma-core to 51"),
        (51, true, true, ""),
    ] {
        let folder = scratch();
        let file = format!("libibverbs.so.1.14.{version}.0");
        fs::write(folder.path().join(&file), "").unwrap();
        symlink(file, folder.path().join("libibverbs.so.1")).unwrap();
        let mut command = hearing_1();
        command
            .env("LD_LIBRARY_PATH", folder.path())
            .env("RDMAV_FORK_SAFE", "1");
        let found = diagnose(&mut command, &[]);
        let fields = ["version", "asks_kernel", "drops_dontfork"].map(|f| &found["rdma_core"][f]);
        assert_eq!(json!(fields), json!([version, asks, drops]));
        let steps = found["next_steps"].to_string();
        assert!(
            steps.contains(advice) && steps.contains("rdma-core") != drops,
            "{steps}"
        );
    }
}

#[test]
fn real_installations_of_rdma_core_are_recognised() {
    require!(Need::Package("libibverbs1"), Need::Conda);
    let version = |command: &mut Command| diagnose(command, &[])["rdma_core"]["version"].as_u64();
    let debian =
        run(Command::new("dpkg-query").args(["-Wf", "${Version}", "libibverbs1"])).success();
    let system = version(pinfork(&[]).env_remove("LD_LIBRARY_PATH")).unwrap();
    assert!(
        debian.starts_with(&format!("{system}.")),
        "{system} against {debian}"
    );
    assert!(version(pinfork(&[]).env("LD_LIBRARY_PATH", conda().join("lib"))) >= Some(51));
}

#[test]
fn copies_in_wheels_and_environments_come_first() {
    require!(Need::Package("libibverbs1"), Need::Conda);
    let folder = scratch();
    let site = folder.path().join("lib/python3.11/site-packages");
    let wheel = site.join("pyverbs.libs/libibverbs-3fa1c2d4.so.1.14.48.0");
    fs::create_dir_all(wheel.parent().unwrap()).unwrap();
    fs::copy(format!("{DEBIAN}/libibverbs.so.1"), &wheel).unwrap();
    let bin = folder.path().join("bin");
    fs::create_dir(&bin).unwrap();
    fs::write(bin.join("python3"), "").unwrap();
    let in_conda = conda().join("lib/libibverbs.so.1").canonicalize().unwrap();
    for (variable, value, expected) in [
        ("VIRTUAL_ENV", folder.path(), &wheel),
        ("PATH", &bin, &wheel),
        ("PYTHONPATH", &site, &wheel),
        ("LD_LIBRARY_PATH", wheel.parent().unwrap(), &wheel),
        ("LD_PRELOAD", &wheel, &wheel),
        ("CONDA_PREFIX", &conda(), &in_conda),
    ] {
        let found = diagnose(pinfork(&[]).env(variable, value), &[]);
        assert_eq!(found["rdma_core"]["path"], json!(expected), "{variable}");
        assert!(
            found["rdma_core"]["version"].as_u64() >= Some(48),
            "{variable}"
        );
    }
}

#[test]
fn a_renamed_copy_on_the_loaders_path_hides_no_other() {
    require!(Need::Package("libibverbs1"));
    let folder = scratch();
    let renamed = folder.path().join("libibverbs-3fa1c2d4.so.1.14.48.0");
    fs::copy(format!("{DEBIAN}/libibverbs.so.1"), renamed).unwrap();
    let wheel = folder.path().display();
    for (path, expected) in [
        (format!("{wheel}:{DEBIAN}"), [44, 48]),
        (format!("{wheel}"), [48, 44]),
    ] {
        let found = diagnose(pinfork(&[]).env("LD_LIBRARY_PATH", path), &[]);
        let versions = [0, 1].map(|copy| &found["libibverbs"][copy]["version"]);
        assert_eq!(versions, expected);
    }
}

#[test]
fn an_image_needs_no_loader_cache() {
    require!(Need::Package("libibverbs1"), Need::UserNamespaces);
    // The second image has built its own rdma-core, and has no other.
    let move_it = format!(
        "mount -t tmpfs own /usr/local/lib && cd /usr/local/lib && mkdir upper work \
         && cp -a {DEBIAN}/libibverbs.so.1* . \
         && mount -t overlay own -o lowerdir={DEBIAN},upperdir=upper,workdir=work {DEBIAN} \
         && rm {DEBIAN}/libibverbs.so*"
    );
    for (prepare, folder) in [("true", DEBIAN), (&move_it, "/usr/local/lib")] {
        let script =
            format!("mount --bind /dev/null /etc/ld.so.cache && {prepare} && exec \"$0\" \"$@\"");
        let mut image = Command::new("unshare");
        let found = diagnose(image.args(["-rm", "sh", "-c", &script, PINFORK]), &[]);
        assert_eq!(found["rdma_core"]["version"], 44);
        let path = found["rdma_core"]["path"].as_str().unwrap();
        assert!(path.starts_with(folder), "{path}");
    }
}

#[test]
fn of_two_copies_in_the_loaders_cache_the_loaders_choice_is_reported() {
    require!(Need::Package("libibverbs1"), Need::UserNamespaces);
    let folder = scratch();
    let copy = |name| folder.path().join(name).join("libibverbs.so.1");
    for name in ["a", "b"] {
        fs::create_dir(folder.path().join(name)).unwrap();
        fs::copy(format!("{DEBIAN}/libibverbs.so.1"), copy(name)).unwrap();
    }
    let script = "mount -t tmpfs own /var/cache && /sbin/ldconfig -X -C cache \"$PWD/$1\" \"$PWD/$2\" \
                  && mount --bind cache /etc/ld.so.cache && shift 2 && exec \"$0\" \"$@\"";
    for [first, second] in [["a", "b"], ["b", "a"]] {
        let mut doctor = Command::new("unshare");
        doctor.args(["-rm", "sh", "-c", script, PINFORK, first, second]);
        let found = diagnose(doctor.current_dir(folder.path()), &[]);
        assert_eq!(found["rdma_core"]["path"], json!(copy(first)));
    }
}

#[test]
fn real_builds_of_libfabric_are_recognised() {
    require!(Need::Package("libfabric1"), Need::Conda);
    let found = &diagnose(&mut pinfork(&[]), &[])["libfabric"][0];
    let fields = ["version", "asks_kernel", "aborts_at_fork"].map(|field| &found[field]);
    assert_eq!(json!(fields), json!(["1.17.0", true, true]));
    let found = diagnose(pinfork(&[]).env("CONDA_PREFIX", conda()), &[]);
    assert!(
        found["libfabric"][0]["version"]
            .as_str()
            .unwrap()
            .starts_with("2.")
    );
}

#[test]
fn the_variable_that_keeps_a_job_alive_is_kept() {
    require!(Need::Package("libfabric1"));
    let folder = scratch();
    libfabric_that_never_asks(folder.path());
    for (variable, value, step) in [
        (
            "RDMAV_FORK_SAFE",
            "1",
            "Keep RDMAV_FORK_SAFE, or upgrade libfabric",
        ),
        (
            "IBV_FORK_SAFE",
            "0",
            "Keep IBV_FORK_SAFE, or upgrade libfabric",
        ),
        (
            "FI_EFA_FORK_SAFE",
            "On",
            "Keep FI_EFA_FORK_SAFE, or upgrade libfabric",
        ),
        ("FI_EFA_FORK_SAFE", "0", "set RDMAV_FORK_SAFE=1"),
    ] {
        let mut doctor = hearing_1();
        let found = diagnose(
            doctor
                .env("LD_LIBRARY_PATH", folder.path())
                .env(variable, value),
            &[],
        );
        assert_eq!(
            found["conclusion"],
            "Programs that ask hear 1, but this libfabric never asks."
        );
        let steps = found["next_steps"].to_string();
        assert!(
            steps.contains(step) && !steps.to_lowercase().contains("unset"),
            "{steps}"
        );
    }
}

#[test]
fn run_is_not_the_first_step_for_a_libfabric_that_would_abort_under_it_too() {
    require!(Need::Package("libfabric1"));
    let (folder, deny) = (scratch(), Deny::build());
    libfabric_that_never_asks(folder.path());
    let mut doctor = deny.command(&["netlink-rdma"], PINFORK);
    let steps = diagnose(doctor.env("LD_LIBRARY_PATH", folder.path()), &[])["next_steps"].take();
    let [first, second] = [0, 1].map(|step| steps[step].to_string());
    assert!(
        first.contains("set RDMAV_FORK_SAFE=1") && !first.contains("pinfork run"),
        "{first}"
    );
    assert!(second.contains("upgrade libfabric"), "{second}");
}

#[test]
fn an_old_libibverbs_is_not_passed_as_needing_nothing() {
    require!(Need::Package("libibverbs1"));
    let found = diagnose(&mut hearing_1(), &[]);
    assert!(
        found["conclusion"]
            .to_string()
            .contains("hides registered memory"),
        "{found:#}"
    );
    assert!(
        found["next_steps"][0].to_string().contains("NCCL"),
        "{found:#}"
    );
}

#[test]
fn the_workaround_is_not_offered_where_it_would_abort_the_job() {
    let deny = Deny::build();
    for variable in ["FI_EFA_USE_HUGE_PAGE", "RDMAV_HUGEPAGES_SAFE"] {
        let mut doctor = deny.command(&["netlink-rdma", "listener"], PINFORK);
        let steps = diagnose(doctor.env(variable, "1"), &[])["next_steps"].to_string();
        assert!(
            steps.contains("spawn") && !steps.contains("set RDMAV"),
            "{steps}"
        );
    }
}

#[test]
#[ignore = "needs another Debian suite: tests/run outside"]
fn libfabric_1_11_survives_on_the_advice_and_only_on_it() {
    let old = unpack("bullseye", &["libfabric1"]).join(&DEBIAN[1..]);
    let (folder, deny) = (scratch(), Deny::build());
    let job = compile(
        "clients/fabric_fork.c",
        folder.path().join("job"),
        &["-lfabric"],
    );
    for (variable, survives, step) in [
        ("RDMAV_FORK_SAFE", true, "Keep RDMAV_FORK_SAFE"),
        ("FI_EFA_FORK_SAFE", false, "set RDMAV_FORK_SAFE=1"),
    ] {
        let under_run = |program: &Path| {
            let mut command = pinfork(&["run", "--always-serve", "--"]);
            command
                .arg(program)
                .env("LD_LIBRARY_PATH", &old)
                .env(variable, "1");
            // An abort leaves a backtrace in the working folder.
            command.current_dir(folder.path());
            command
        };
        assert_eq!(run(&mut under_run(&job)).status == 0, survives);
        let found = diagnose(&mut under_run(PINFORK.as_ref()), &[]);
        assert_eq!(found["libfabric"][0]["version"], "1.11.0");
        assert!(
            found["next_steps"][0].to_string().contains(step),
            "{found:#}"
        );

        let mut unanswered = deny.command(&["netlink-rdma"], PINFORK);
        let found = diagnose(
            unanswered.env("LD_LIBRARY_PATH", &old).env(variable, "1"),
            &[],
        );
        let first = found["next_steps"][0].to_string();
        assert!(first.contains(step), "{first}");
        assert_eq!(
            first.contains("too old to know FI_EFA_FORK_SAFE"),
            !survives
        );
    }
}
