//! `pinfork doctor --pid`.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use pinfork_testkit::{Need, compile, conda, copy_program, deny_in, require, run, scratch, vm};
use serde_json::{Value, json};

use super::diagnose;
use super::libraries::{DEBIAN, libfabric_that_never_asks};
use crate::{PINFORK, pinfork};

/// A running `idle_job`, which must still be well when this is dropped.
struct Job {
    child: Child,
    pid: String,
}

fn build(folder: &Path, flags: &[&str]) -> PathBuf {
    compile("clients/idle_job.c", folder.join("job"), flags)
}

impl Job {
    fn start(command: &mut Command) -> Self {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut pid = String::new();
        BufReader::new(child.stdout.as_mut().unwrap())
            .read_line(&mut pid)
            .unwrap();
        pid.pop().expect("the job starts");
        Self { child, pid }
    }

    fn diagnose(&self) -> Value {
        diagnose(&mut pinfork(&[]), &["--pid", &self.pid])
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let is_alive = self.child.stdin.take().unwrap().write_all(b"alive").is_ok();
        let ended_well = self.child.wait().unwrap().success();
        assert!(is_alive && ended_well || std::thread::panicking());
    }
}

#[test]
fn libraries_are_known_whatever_their_names_and_wherever_they_are() {
    require!(Need::Root, Need::Package("libfabric1"), Need::Conda);
    let folder = scratch();
    // They exist only in the job's own mounts, and one is deleted once it is loaded.
    let script = "mount -t tmpfs own /mnt && cp \"$1\" /mnt/a && cp \"$2\" '/mnt/b c' && exec \"$0\" '/mnt/b c' /mnt/a";
    let mut command = Command::new("unshare");
    command
        .args(["-mnpf", "sh", "-c", script])
        .arg(build(folder.path(), &[]));
    command
        .arg(conda().join("lib/libibverbs.so.1"))
        .arg(format!("{DEBIAN}/libfabric.so.1"));
    let job = Job::start(&mut command);
    fs::remove_file(format!("/proc/{}/root/mnt/a", job.pid)).unwrap();
    let found = job.diagnose();
    let verbs =
        json!({"path": "/mnt/a", "version": null, "asks_kernel": true, "drops_dontfork": true});
    assert_eq!(found["libibverbs"][0], verbs);
    assert_eq!(found["libibverbs"][1]["version"], 44);
    let fabric = json!({"path": "/mnt/b c", "version": "1.17.0", "asks_kernel": true, "aborts_at_fork": true});
    assert_eq!(found["libfabric"], json!([fabric]));
    assert_eq!(found["job"]["hears"]["inferred"], false);
}

#[test]
fn a_user_examines_a_rootless_container_with_a_static_libibverbs() {
    require!(
        Need::Root,
        Need::UserNamespaces,
        Need::Package("libibverbs-dev")
    );
    let folder = scratch();
    let flags = [
        "-Wl,-u,ibv_get_sysfs_path,-u,ibv_fork_init",
        "-l:libibverbs.a",
        "-lnl-route-3",
        "-lnl-3",
    ];
    let program = build(folder.path(), &flags);
    let doctor = folder.path().join("pinfork");
    copy_program(PINFORK, &doctor);
    let as_nobody = || {
        let mut command = Command::new("setpriv");
        command.args(["--reuid=65534", "--regid=65534", "--clear-groups"]);
        command
    };
    let job = Job::start(as_nobody().args(["unshare", "-rmn"]).arg(&program));
    let found = diagnose(as_nobody().arg(&doctor), &["--pid", &job.pid]);
    assert_eq!(found["rdma_core"]["path"], json!(program));
    assert_eq!(found["rdma_core"]["asks_kernel"], true);
    assert_eq!(found["job"]["hears"]["inferred"], true);

    let ran = run(as_nobody().arg(&doctor).args(["doctor", "--pid", "1"]));
    assert!(
        ran.status == 1 && ran.stderr.contains("Run this as its user"),
        "{ran:#?}"
    );
}

#[test]
fn limits_and_fork_variables_are_shown_and_no_other_variable() {
    let folder = scratch();
    let most = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
    let most = most.trim().parse::<u64>().unwrap();
    let mut command = Command::new("prlimit");
    command
        .arg("--memlock=65536")
        .arg(build(folder.path(), &[]));
    command.env("MAPPINGS", (most / 10 * 9).to_string());
    let job = Job::start(command.envs([("IBV_FORK_SAFE", "1"), ("IBV_FORK_SAFE_KEY", "s3cret")]));
    let found = job.diagnose();
    assert_eq!(found["environment"], json!({"IBV_FORK_SAFE": "1"}));
    assert_eq!(found["job"]["memlock"], json!({"used": 0, "limit": 65536}));
    assert_eq!(found["job"]["mappings"]["limit"], most);
    assert!(
        found["next_steps"]
            .to_string()
            .contains("Raise vm.max_map_count")
    );
    let text = run(&mut pinfork(&["doctor", "-vvv", "--pid", &job.pid]));
    assert!(text.stdout.contains("64 KiB") && !format!("{text:?}{found}").contains("s3cret"));
}

#[test]
fn a_job_is_advised_on_its_own_libraries() {
    require!(Need::Package("libfabric1"));
    let folder = scratch();
    let program = build(folder.path(), &[]);
    let deaf = libfabric_that_never_asks(folder.path());
    // The renamed call is nowhere, so it needs a stand-in in order to load.
    let spoon = folder.path().join("spoon.so");
    fs::write(
        folder.path().join("spoon.map"),
        "IBVERBS_1.13 { global: *; };",
    )
    .unwrap();
    fs::write(
        folder.path().join("spoon.c"),
        "int ibv_is_spoon_available_(void) { return 0; }",
    )
    .unwrap();
    let cc = [
        "-shared",
        "-o",
        "spoon.so",
        "spoon.c",
        "-Wl,--version-script=spoon.map",
    ];
    run(Command::new("cc").args(cc).current_dir(folder.path())).success();
    for (library, step) in [
        (deaf, "Keep RDMAV_FORK_SAFE"),
        ("libfabric.so.1".into(), "unset RDMAV_FORK_SAFE"),
    ] {
        let mut command = pinfork(&["run", "--always-serve", "--"]);
        command.arg(&program).arg(library).env("LD_PRELOAD", &spoon);
        let found = Job::start(command.env("RDMAV_FORK_SAFE", "1")).diagnose();
        assert!(
            found["next_steps"][0].to_string().contains(step),
            "{found:#}"
        );
    }
}

#[test]
fn a_variable_stays_unless_the_job_is_sure_to_hear_1_and_all_its_code_was_read() {
    require!(Need::Package("libibverbs1"));
    let folder = scratch();
    let (program, deny) = (build(folder.path(), &[]), deny_in(&folder));
    let served = [PINFORK, "run", "--always-serve", "--"];
    let start = |wrapper: &[&str], libraries: &[&Path]| {
        let mut command = Command::new("env");
        command.arg("RDMAV_FORK_SAFE=1").args(wrapper).arg(&program);
        Job::start(command.arg("libibverbs.so.1").args(libraries))
    };
    let advises_unsetting = |found: &Value| found["next_steps"].to_string().contains("unset");
    assert!(advises_unsetting(&start(&served, &[]).diagnose()));

    // The doctor hears its own server, and these jobs hear nothing.
    for (wrapper, answer) in [
        (&[][..], Value::Null),
        (&[&deny, "netlink-rdma", "--"], json!(1)),
    ] {
        let job = start(wrapper, &[]);
        let found = diagnose(pinfork(&served[1..]).arg(PINFORK), &["--pid", &job.pid]);
        let hears = &found["job"]["hears"];
        assert_eq!(
            (&hears["answer"], &hears["inferred"]),
            (&answer, &json!(!answer.is_null()))
        );
        assert!(!advises_unsetting(&found), "{found:#}");
    }

    // The loader needs no section headers, which these fields describe.
    let mut library = fs::read(format!("{DEBIAN}/libm.so.6")).unwrap();
    library[40..48].fill(0);
    library[60..64].fill(0);
    let bare = folder.path().join("bare.so");
    fs::write(&bare, library).unwrap();
    let found = start(&served, &[&bare]).diagnose();
    assert_eq!(found["has_unread_code"], true);
    assert!(
        found["next_steps"]
            .to_string()
            .contains("could not be read")
    );
    assert!(!advises_unsetting(&found), "{found:#}");
}

#[test]
fn a_jobs_own_coredump_filter_neither_invents_nor_hides_a_server() {
    let folder = scratch();
    let (program, deny) = (build(folder.path(), &[]), deny_in(&folder));
    let server = |wrapper: &[&str], script: &str| {
        let mut command = Command::new("env");
        command
            .args(wrapper)
            .args(["sh", "-c", script])
            .arg(&program);
        Job::start(&mut command).diagnose()["job"]["server"].take()
    };
    let all = "echo 0xff >/proc/self/coredump_filter; exec \"$0\"";
    assert_eq!(server(&[&deny, "io_uring", "--"], all), Value::Null);
    let in_a_child = format!("({all}); exit");
    let served = [PINFORK, "run", "--always-serve", "--"];
    assert_eq!(server(&served, &in_a_child), "serving");
}

#[test]
fn a_libfabric_hidden_in_a_stripped_plugin_keeps_its_variable() {
    require!(Need::Package("libibverbs-dev"));
    let folder = scratch();
    let source = "void *ibv_alloc_pd(void *); \
        const char *start(void) { ibv_alloc_pd(0); return \"to the fork() system call\"; }";
    fs::write(folder.path().join("plugin.c"), source).unwrap();
    let cc = [
        "-shared",
        "-fPIC",
        "-s",
        "-o",
        "plugin.so",
        "plugin.c",
        "-libverbs",
    ];
    run(Command::new("cc").args(cc).current_dir(folder.path())).success();
    let mut command = pinfork(&["run", "--always-serve", "--"]);
    command
        .arg(build(folder.path(), &[]))
        .arg(folder.path().join("plugin.so"));
    let steps =
        Job::start(command.env("RDMAV_FORK_SAFE", "1")).diagnose()["next_steps"].to_string();
    assert!(
        steps.contains("Keep RDMAV_FORK_SAFE") && !steps.contains("unset"),
        "{steps}"
    );
}

#[test]
fn hidden_memory_is_blamed_only_on_a_libibverbs_that_hides_it_after_a_1() {
    require!(Need::Package("libibverbs1"), Need::Conda, Need::Root);
    let folder = scratch();
    let program = build(folder.path(), &[]);
    let served = [PINFORK, "run", "--always-serve", "--"];
    let diagnose = |wrapper: &[&str], library: &Path| {
        let mut command = Command::new("env");
        command.arg("HIDE=65536").args(wrapper).arg(&program);
        let found = Job::start(command.arg(library)).diagnose();
        assert_eq!(found["job"]["hidden_from_children"], 65536);
        found
    };
    let (old, new) = (
        Path::new("libibverbs.so.1"),
        conda().join("lib/libibverbs.so.1"),
    );
    let found = diagnose(&served, old);
    assert!(
        found["conclusion"]
            .to_string()
            .contains("64 KiB of its memory is hidden")
    );
    assert!(
        found["next_steps"][0]
            .to_string()
            .contains("Upgrade rdma-core to 51")
    );
    let found = diagnose(&served, &new);
    let conclusion = found["conclusion"].to_string();
    assert!(conclusion.contains("hears 1, but 64 KiB of its memory is hidden"));
    assert!(!found["next_steps"].to_string().contains("rdma-core"));

    // A job that does not hear 1 needs both, so the first step has both.
    let zero = [PINFORK, "run", "--pin-sources=vmsplice", "--"];
    let step = diagnose(&zero, old)["next_steps"][0].to_string();
    assert!(
        step.contains("The 0 seems to come") && step.contains("Upgrade rdma-core"),
        "{step}"
    );
}

#[test]
fn a_served_job_with_no_descriptor_for_its_socket_is_told_to_raise_its_limit() {
    let folder = scratch();
    let mut command = pinfork(&["run", "--always-serve", "--", "prlimit", "--nofile=128"]);
    let found = Job::start(command.arg(build(folder.path(), &[]))).diagnose();
    let steps = found["next_steps"].to_string();
    assert!(steps.contains("open files to at least 256"), "{found:#}");
    assert!(!found["conclusion"].to_string().contains("nothing needs"));
}

#[test]
fn a_gpu_job_that_has_registered_nothing_is_warned_of_nccl_and_not_of_cudas_memory() {
    require!(Need::Package("libibverbs1"));
    let folder = scratch();
    let source = "void ncclCommInitRank(void) {} void cuMemHostAlloc(void) {}";
    fs::write(folder.path().join("gpu.c"), source).unwrap();
    let cc = ["-shared", "-o", "gpu.so", "gpu.c"];
    run(Command::new("cc").args(cc).current_dir(folder.path())).success();
    let mut command = pinfork(&["run", "--always-serve", "--"]);
    command
        .arg(build(folder.path(), &[]))
        .arg("libibverbs.so.1");
    command
        .arg(folder.path().join("gpu.so"))
        .env("HIDE", "65536");
    let found = Job::start(&mut command).diagnose();
    let (conclusion, steps) = (
        found["conclusion"].to_string(),
        found["next_steps"].to_string(),
    );
    assert!(
        !conclusion.contains("nothing needs doing") && !conclusion.contains("64 KiB"),
        "{conclusion}"
    );
    assert!(steps.contains("gpu.so can call ibv_fork_init"), "{steps}");
}

#[test]
fn a_process_whose_main_thread_has_exited_is_examined() {
    require!(Need::Package("libibverbs1"));
    let folder = scratch();
    let mut command = pinfork(&["run", "--always-serve", "--"]);
    command
        .arg(build(folder.path(), &[]))
        .arg("libibverbs.so.1");
    let found = Job::start(command.envs([("MAIN_EXITS", "1"), ("IBV_FORK_SAFE", "1")])).diagnose();
    assert_eq!(
        json!([
            found["rdma_core"]["version"],
            found["environment"],
            found["job"]["server"]
        ]),
        json!([44, {"IBV_FORK_SAFE": "1"}, "serving"])
    );
}

#[test]
fn libfabrics_variable_is_not_taken_to_protect_a_job_without_libfabric() {
    let folder = scratch();
    let mut command = pinfork(&["run", "--pin-sources=vmsplice", "--"]);
    command
        .arg(build(folder.path(), &[]))
        .env("FI_EFA_FORK_SAFE", "1");
    let steps = Job::start(&mut command).diagnose()["next_steps"].to_string();
    assert!(steps.contains("set RDMAV_FORK_SAFE=1"), "{steps}");
}

#[test]
fn a_dead_server_is_the_headline() {
    let folder = scratch();
    let program = build(folder.path(), &[]);
    let zero = Job::start(pinfork(&["run", "--pin-sources=vmsplice", "--"]).arg(&program));
    assert_eq!(zero.diagnose()["job"]["hears"]["answer"], 0);
    let job = Job::start(
        pinfork(&["run", "--always-serve", "--"])
            .arg(&program)
            .arg("libm.so.6"),
    );
    let found = job.diagnose();
    assert_eq!(
        (&found["job"]["server"], &found["job"]["hears"]["answer"]),
        (&json!("serving"), &json!(1))
    );
    assert_eq!(
        found["conclusion"],
        "This job hears 1, and nothing needs doing."
    );

    let is_its_server = |process: &PathBuf| {
        let read = |name| fs::read_to_string(process.join(name)).unwrap_or_default();
        read("comm") == "pinfork-serve\n"
            && read("cmdline").contains(&format!("{}\0libm", program.display()))
    };
    let mut processes = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .map(|entry| entry.path());
    let server = processes.find(is_its_server).unwrap();
    let kill =
        "kill -9 \"${0##*/}\"; while grep -qs '^State:.[^Z]' \"$0/status\"; do sleep 0.01; done";
    run(Command::new("sh").args(["-c", kill]).arg(server)).success();
    let found = job.diagnose();
    assert_eq!(found["job"]["server"], "dead");
    assert!(found["conclusion"].to_string().contains("server has died"));
    assert_eq!(zero.diagnose()["job"]["server"], "serving");
}

#[test]
fn an_orphan_under_a_subreaper_is_not_told_that_its_living_server_has_died() {
    let folder = scratch();
    // The subshell ends and leaves the job to the subreaper, while the command goes on.
    let command = "exec 3<&0; pid=$( (\"$0\" <&3 &) | head -n1); echo \"$pid\"; \
                   while [ -e \"/proc/$pid/exe\" ]; do sleep 0.1; done";
    let subreaper = "import ctypes, subprocess, sys; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0); \
                     sys.exit(subprocess.call(sys.argv[1:]))";
    let mut launcher = Command::new("python3");
    launcher.args(["-c", subreaper, PINFORK]);
    launcher.args(["run", "--always-serve", "--", "sh", "-c", command]);
    let job = Job::start(launcher.arg(build(folder.path(), &[])));
    assert_eq!(job.diagnose()["job"]["server"], "unknown");
}

#[test]
fn linux_is_asked_in_the_jobs_own_namespace() {
    require!(Need::Vm);
    let folder = scratch();
    let script = "sleep 1000 | unshare -n \"$1\" libibverbs.so.1 | { read -r pid; \"$0\" doctor --pid \"$pid\" --json; kill 0; }";
    let mut vm = vm();
    vm.args(["-n", "1", "setsid", "-w", "sh", "-c", script, PINFORK]);
    let ran = run(vm.arg(build(folder.path(), &[])));
    let found = serde_json::from_str::<Value>(&ran.stdout).unwrap_or_else(|_| panic!("{ran:#?}"));
    assert_eq!(
        found["job"]["hears"],
        json!({"answer": 1, "reason": null, "inferred": false})
    );
    assert_eq!(
        (&found["job"]["server"], &found["next_steps"]),
        (&Value::Null, &json!([]))
    );
}

#[test]
fn a_process_that_is_not_there_is_an_error_with_a_way_out() {
    let ran = run(&mut pinfork(&["doctor", "--pid", "2147483647"]));
    assert_eq!((ran.status, &*ran.stdout), (1, ""));
    assert!(
        ran.stderr.contains("there is no process 2147483647 here"),
        "{ran:#?}"
    );
    assert_eq!(run(&mut pinfork(&["doctor", "--pid", "0"])).status, 2);
}
