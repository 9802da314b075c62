//! The chain of pin sources on hosts that lack one thing or another, and under memlock limits.

use std::collections::HashMap;
use std::fs;
use std::process::{self, Command, Stdio};

use pinfork_mm::Access;
use pinfork_mm::host::{PinSources, Property};
use pinfork_mm::manager::{Manager, Mapping, Mirror, Options, Placement, Protection};
use pinfork_testkit::{
    Deny, Need, TempDir, compile, compile_with_conda, copy_program, deny_in, fixture, require, run,
    scratch, vm,
};
use serde_json::{Value, json};

use crate::PINFORK;
use crate::doctor::{diagnose, has_io_uring};

/// The verdict, the source, and the sources passed over.
fn gist(found: &Value) -> Value {
    let passed_over = found["passed_over"].as_array().unwrap().iter();
    let names: Value = passed_over.map(|source| source["name"].clone()).collect();
    json!([found["copy_on_fork"], found["pin_source"], names])
}

#[test]
fn with_buffers2_denied_the_older_call_confirms() {
    if !has_io_uring() {
        return;
    }
    let deny = Deny::build();
    let doctor = |options| diagnose(&mut deny.command(&["buffers2"], PINFORK), options);
    let before = doctor(&["--pin-sources", "io_uring_buffers2"]);
    assert_eq!(
        gist(&before),
        json!(["unconfirmed", null, ["io_uring_buffers2"]])
    );
    let after = doctor(&[]);
    assert_eq!(
        gist(&after),
        json!(["confirmed", "io_uring_buffers", ["io_uring_buffers2"]])
    );
    assert_eq!(after["lost"], json!(["read-only", "shared-descriptors"]));
    let heard = run(deny.command(&["buffers2"], PINFORK).arg("run")).success();
    assert!(heard.contains("COPY_ON_FORK=1"), "{heard}");
}

#[test]
fn only_an_unknown_call_leads_to_the_older_one() {
    require!(Need::Program("strace"));
    if !has_io_uring() {
        return;
    }
    let (newer, older) = ("io_uring_buffers2", "io_uring_buffers");
    // The first call is the empty table, and the second the first real buffer.
    for (call, errno, expected) in [
        (1, "ENOTTY", json!(["confirmed", older, [newer]])),
        (1, "EPERM", json!(["unconfirmed", null, [newer, older]])),
        (1, "EFAULT", json!(["unconfirmed", newer, []])),
        (2, "EINVAL", json!(["unconfirmed", newer, []])),
        // A shortage is waited out with the same source.
        (1, "ENOMEM", json!(["confirmed", newer, []])),
        (2, "ENOMEM", json!(["confirmed", newer, []])),
    ] {
        let mut strace = Command::new("strace");
        strace.args(["-o", "/dev/null", "-e", "io_uring_register", "-e"]);
        strace.arg(format!(
            "inject=io_uring_register:error={errno}:when={call}"
        ));
        let found = diagnose(strace.arg(PINFORK), &["--pin-sources", "io_uring"]);
        assert_eq!(gist(&found), expected, "{errno} for call {call}");
    }
}

#[test]
fn with_io_uring_denied_and_no_device_it_is_unconfirmed() {
    if fs::read_dir("/dev/infiniband").is_ok() {
        return pinfork_testkit::cannot_run("this machine has an RDMA device");
    }
    let found = diagnose(&mut Deny::build().command(&["io_uring"], PINFORK), &[]);
    let all = ["io_uring_buffers2", "io_uring_buffers", "verbs"];
    assert_eq!(gist(&found), json!(["unconfirmed", null, all]));
}

#[test]
fn a_failure_on_one_port_is_not_forgotten_at_the_next() {
    let folder = scratch();
    let library = folder.path().join("libibverbs.so.1");
    compile("clients/two_port_card.c", library, &["-shared", "-fPIC"]);
    let found = diagnose(
        Command::new(PINFORK).env("LD_LIBRARY_PATH", folder.path()),
        &["--pin-sources", "verbs"],
    );
    assert_eq!(
        gist(&found),
        json!(["unconfirmed", "verbs", []]),
        "{found:#}"
    );
    let reason = found["reason"].to_string();
    assert!(
        reason.contains("card0: ibv_create_cq: Bad address"),
        "{reason}"
    );
}

/// A copy of pinfork, and a user of its own whose locked memory no other test competes for.
struct Rootless(TempDir, u32);

impl Rootless {
    fn new(number: u32) -> Self {
        let folder = scratch();
        copy_program(PINFORK, folder.path());
        Self(folder, 50_000 + 2 * (process::id() % 5_000) + number)
    }

    fn pinfork(&self, memlock_kib: u32) -> Command {
        let mut command = Command::new("prlimit");
        command.arg(format!("--memlock={}", memlock_kib * 1024));
        command.args(["setpriv", "--clear-groups"]);
        command.args(["--reuid", "--regid"].map(|option| format!("{option}={}", self.1)));
        command.arg(self.0.path().join("pinfork")).current_dir("/");
        command
    }
}

#[test]
fn one_run_confirms_under_64_kib_but_not_under_none() {
    require!(
        Need::Root,
        Need::Program("prlimit"),
        Need::Program("setpriv")
    );
    if !has_io_uring() {
        return;
    }
    let user = Rootless::new(0);
    let before = diagnose(&mut user.pinfork(0), &[]);
    assert_eq!(
        gist(&before),
        json!(["unconfirmed", "io_uring_buffers2", []])
    );
    assert!(
        before["next_steps"][0].to_string().contains("ulimit -l"),
        "{before:#}"
    );
    // Back to back, so that each finds the last one's ring still charged.
    for sources in ["io_uring_buffers2", "io_uring_buffers"] {
        for _ in 0..5 {
            let ran = run(user.pinfork(64).args(["run", "--pin-sources", sources]));
            assert!(ran.stdout.contains("COPY_ON_FORK=1"), "{ran:#?}");
        }
    }
}

#[test]
fn all_64_ranks_confirm_under_8_mib_wave_after_wave() {
    require!(
        Need::Root,
        Need::Program("prlimit"),
        Need::Program("setpriv")
    );
    if !has_io_uring() {
        return;
    }
    let user = Rootless::new(1);
    for wave in 0..3 {
        // Each rank waits for its input to end, so that all of them start at once.
        let (gate, opener) = std::io::pipe().unwrap();
        let ranks = [(); 64].map(|()| {
            let pinfork = user.pinfork(8192);
            let mut rank = Command::new("sh");
            rank.args(["-c", r#"read -r _; exec "$@" run"#, "sh"])
                .current_dir("/");
            rank.arg(pinfork.get_program()).args(pinfork.get_args());
            rank.stdin(gate.try_clone().unwrap());
            rank.stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap()
        });
        drop(opener);
        for rank in ranks.map(|rank| rank.wait_with_output().unwrap()) {
            let heard = String::from_utf8_lossy(&rank.stdout);
            assert!(heard.contains("COPY_ON_FORK=1"), "wave {wave}: {rank:?}");
        }
    }
}

/// One boot serves both the verbs source and UCX. The VM runs this test again, for the mirror.
#[test]
fn a_real_device_gives_evidence_and_ucx_heeds_the_answer() {
    if std::env::var_os("PINFORK_TEST_IS_IN_THE_VM").is_some() {
        return a_mirror_that_requires_read_only_pins_gets_real_dma();
    }
    require!(Need::Vm, Need::Conda, Need::Package("ibverbs-providers"));
    let folder = scratch();
    deny_in(&folder);
    let ucx = folder.path().join("ucx_mappings");
    compile_with_conda("clients/ucx_mappings.c", ucx, &["-lucp", "-lucs"]);
    let mut boot = vm();
    boot.args(["-n", "1"])
        .arg(fixture("clients/pin-sources-in-vm"));
    boot.arg(PINFORK).arg(folder.path());
    let output = run(boot.arg(std::env::current_exe().unwrap())).success();
    let results: HashMap<&str, &str> = (output.split("\n== ").skip(1))
        .map(|section| section.split_once('\n').unwrap_or((section, "")))
        .collect();
    let doctor = |name: &str| -> Value {
        serde_json::from_str(results[name]).unwrap_or_else(|_| panic!("{name}:\n{output}"))
    };
    let not_passed = |name: &str| -> Vec<Value> {
        let steps = doctor(name)["steps"].as_array().cloned().unwrap();
        let steps = steps.into_iter().filter(|step| step["outcome"] != "passed");
        steps.map(|step| step["name"].clone()).collect()
    };

    let io_uring = ["io_uring_buffers2", "io_uring_buffers"];
    let by_verbs = json!(["confirmed", "verbs", io_uring]);
    assert_eq!(
        gist(&doctor("without verbs")),
        json!(["unconfirmed", null, io_uring])
    );
    assert_eq!(gist(&doctor("verbs")), by_verbs);
    assert_eq!(not_passed("verbs"), [] as [Value; 0]);
    assert_eq!(doctor("verbs")["kernel"]["answer"], 1);
    assert_eq!(gist(&doctor("rootless, 64 KiB")), by_verbs);
    // Alone, io_uring cannot pin read-only. With the whole chain, those steps go to verbs.
    assert_eq!(
        not_passed("io_uring"),
        ["read-only-pin", "read-only-pin-after-fork"]
    );
    assert_eq!(not_passed("both"), [] as [Value; 0]);
    // The children could read the pages, so the workaround had been undone.
    assert_eq!(gist(&doctor("RDMAV_FORK_SAFE")), by_verbs);
    assert_eq!(not_passed("RDMAV_FORK_SAFE"), ["hugetlb-page"]);
    assert!(
        doctor("link down")["reason"]
            .to_string()
            .contains("rxe0: no port is active")
    );

    assert!(results["mirror"].contains("1 passed"), "{output}");

    // Each of the 200 scattered registrations splits a mapping in three.
    assert!(
        results["UCX hears 0"]
            .trim()
            .ends_with(" gained 400 mappings"),
        "{output}"
    );
    assert!(
        results["UCX hears 1"]
            .trim()
            .ends_with(" gained 0 mappings"),
        "{output}"
    );
}

#[test]
fn a_kernel_before_5_12_is_not_confirmed_with_steps_left_out() {
    require!(Need::Program("setarch"));
    if !has_io_uring() {
        return;
    }
    let mut old = Command::new("setarch");
    let found = diagnose(
        old.args(["--uname-2.6", PINFORK]),
        &["--pin-sources", "io_uring"],
    );
    assert_eq!(
        gist(&found),
        json!(["unconfirmed", "io_uring_buffers2", []])
    );
    assert_eq!(found["steps"][1]["outcome"], "passed");
    assert!(
        found["next_steps"][0]
            .to_string()
            .contains("use Linux 5.12"),
        "{found:#}"
    );
}

fn a_mirror_that_requires_read_only_pins_gets_real_dma() {
    let sources = PinSources::default().require(Property::ReadOnly);
    let manager = Manager::new(Options::default()).unwrap();
    let space = manager.address_space(()).unwrap();
    let at = space.map(
        Placement::Anywhere,
        1 << 17,
        Protection::READ_WRITE,
        Mapping::Private,
    );
    let at = at.unwrap();
    let mirror = |access| Mirror::new(space.pin(at, 100_003, access).unwrap(), &sources).unwrap();
    let (mut reader, mut writer) = (mirror(Access::ReadOnly), mirror(Access::ReadWrite));
    assert_eq!(reader.provenance().source(), Some("verbs"));
    assert_eq!(reader.provenance().lost(), []);

    let _child = space.fork(()).unwrap();
    let bytes: Vec<u8> = (0..=250).cycle().take(100_000).collect();
    writer.write(3, &bytes).unwrap();
    let (mut by_device, mut by_guest) = (vec![0; 100_000], vec![0; 100_003]);
    reader.read(3, &mut by_device).unwrap();
    space.read(at, &mut by_guest).unwrap();
    assert!(by_device == bytes && by_guest[3..] == bytes);
}
