//! `run` behaves as `env` does, whether it becomes the command or stays in between.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use pinfork_testkit::{
    Need, compile, copy_program, deny_in, fixture, require, run, scratch, unpack, vm,
};

use crate::{PINFORK, pinfork};

/// Makes itself a subreaper, under which `run` has to stay between its caller and the command.
const AS_SUBREAPER: &str = "import ctypes, os, signal, sys
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
signal.signal(signal.SIGPIPE, signal.SIG_IGN if os.getenv('NO_SIGPIPE') else signal.SIG_DFL)
os.execv(sys.argv[1], sys.argv[1:])";

const PYTHON: Need = Need::Package("python3");
const IN_PLACE: &[&str] = &[PINFORK, "run", "--always-serve", "--"];
const RELAYED: &[&str] = &[
    "/usr/bin/python3",
    "-c",
    AS_SUBREAPER,
    PINFORK,
    "run",
    "--always-serve",
    "--",
];

fn under(wrapper: &[&str], command: &[&str]) -> Command {
    let mut whole = Command::new(wrapper[0]);
    whole.args(&wrapper[1..]).args(command);
    whole
}

#[test]
fn a_script_cannot_tell_it_from_env() {
    require!(PYTHON);
    let scripts = [
        r#""$@" sh -c 'echo out; echo err >&2; exit 42'"#,
        r#"echo in | "$@" cat"#,
        r#""$@" printf '[%s]' '' -- --help "$(printf '\377')" | od -c"#,
        r#""$@" sh -c 'ls /proc/$$/fd' 7</dev/null"#,
        r#""$@" sh -c 'echo $MARK; pwd; umask; cat /proc/self/limits'"#,
        r#""$@" grep -E '^Sig(Blk|Ign)|Pnd' /proc/self/status"#,
        r#"NO_SIGPIPE=1 env --ignore-signal=PIPE,CHLD,HUP --block-signal=CHLD,USR1 \
           "$@" grep -E '^Sig(Blk|Ign)|Pnd' /proc/self/status"#,
        r#"{ "$@" yes; echo $? >&2; } | head -1"#,
        r#""$@" sh -c 'test -e /proc/$$/fd/0; echo $?' <&-"#,
        r#""$@" perl -e 'print wait'"#,
    ];
    for script in scripts {
        let with = |wrapper| {
            let script = format!("ulimit -Sn 777; {script}");
            run(under(&["sh", "-c", &script, "sh"], wrapper).env("MARK", "kept"))
        };
        let expected = with(&["env"]);
        assert!(!expected.stdout.is_empty(), "{script}: {expected:?}");
        assert_eq!(with(IN_PLACE), expected, "{script}");
        assert_eq!(with(RELAYED), expected, "{script}");
    }
}

#[test]
fn a_command_killed_by_a_signal_is_seen_so() {
    require!(PYTHON);
    for wrapper in [IN_PLACE, RELAYED] {
        for signal in [9, 11, 13, 15, 40] {
            let script = format!("ulimit -c 0; kill -{signal} $$");
            let status = under(wrapper, &["sh", "-c", &script]).status().unwrap();
            assert_eq!(status.signal(), Some(signal));
        }
    }
}

#[test]
fn signals_reach_the_command() {
    require!(PYTHON);
    let script = "trap 'echo caught; exit 3' TERM; echo ready; while :; do sleep 0.05; done";
    for wrapper in [IN_PLACE, RELAYED] {
        for (signal, rest, code) in [
            (Signal::SIGTERM, "caught\n", Some(3)),
            (Signal::SIGKILL, "", None),
        ] {
            let mut command = under(wrapper, &["sh", "-c", script]);
            let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
            let mut output = BufReader::new(child.stdout.take().unwrap());
            output.read_line(&mut String::new()).unwrap();
            kill(Pid::from_raw(child.id().cast_signed()), signal).unwrap();
            // The pipe ends only when the command itself is gone.
            let mut text = String::new();
            output.read_to_string(&mut text).unwrap();
            assert_eq!((text.as_str(), child.wait().unwrap().code()), (rest, code));
        }
    }
}

#[test]
fn a_terminal_stops_resumes_and_interrupts_the_command() {
    require!(PYTHON);
    let expected = "ready True\nstopped by SIGTSTP\nread typed\ninterrupted\nended by SIGUSR1\n";
    for wrapper in [&["env"], IN_PLACE, RELAYED] {
        let mut driver = Command::new("/usr/bin/python3");
        let driver = driver.arg(fixture("clients/terminal.py")).args(wrapper);
        assert_eq!(run(driver).success(), expected);
    }
}

#[test]
fn a_stopped_job_resumes_and_one_that_leads_its_own_group_is_interrupted() {
    require!(PYTHON);
    let expected = "\
group SIGSTOP resumed 0
command SIGSTOP resumed 0
group SIGTSTP resumed 0
command SIGTSTP resumed 0
Ctrl-C 130
";
    for wrapper in [&["env"], IN_PLACE, RELAYED] {
        let mut driver = Command::new("/usr/bin/python3");
        let driver = driver.arg(fixture("clients/job_control.py")).args(wrapper);
        assert_eq!(run(driver).success(), expected, "{wrapper:?}");
    }
}

#[test]
fn a_stream_that_the_command_closes_is_closed() {
    require!(PYTHON);
    for wrapper in [IN_PLACE, RELAYED] {
        let mut command = under(wrapper, &["sh", "-c", "exec sleep 60 <&- >&-"]);
        let command = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (mut input, mut output) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
        assert_eq!(output.read(&mut [0]).unwrap(), 0);
        while input.write(&[0; 4096]).is_ok() {}
        child.kill().unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(9));
    }
}

#[test]
fn the_supervisor_has_left_the_group_before_the_command_can_signal_it() {
    require!(Need::Program("setsid"));
    let script = r#"trap '' TERM; kill 0; exec "$0" query"#;
    for _ in 0..50 {
        let mut command = under(&["setsid", "-w"], IN_PLACE);
        let heard = run(command.args(["sh", "-c", script, PINFORK])).success();
        assert!(heard.starts_with("copy-on-fork"), "{heard}");
    }
}

#[test]
fn runs_own_failures_have_their_own_statuses() {
    require!(PYTHON);
    let folder = scratch();
    let data = folder.path().join("data");
    fs::write(&data, "").unwrap();
    for wrapper in [IN_PLACE, RELAYED] {
        let absent = run(&mut under(wrapper, &["absent\n\x1b[2J"]));
        assert_eq!(absent.status, 127);
        assert_eq!(absent.stderr.lines().count(), 1);
        assert!(absent.stderr.contains("No such file") && !absent.stderr.contains('\x1b'));
        assert_eq!(run(under(wrapper, &[]).arg(&data)).status, 126);
    }
    for wrong in [
        "--bogus",
        "--devices=/absent",
        "--pin-sources=mlock",
        "--only",
    ] {
        let ran = run(&mut pinfork(&["-v", "run", wrong, "--", "echo", "started"]));
        assert_eq!((ran.status, ran.stdout.as_str()), (125, ""), "{ran:?}");
    }
}

#[test]
fn where_listeners_cannot_work_it_says_why() {
    require!(Need::UserNamespaces);
    let folder = scratch();
    let deny = &deny_in(&folder);
    for (outer, why) in [
        (IN_PLACE, "inside another `pinfork run`"),
        (&[deny, "listener", "--"], "gVisor"),
        (&[deny, "guest-memory", "--"], "process_vm_readv"),
        (&["unshare", "-rpf"], "--mount-proc"),
    ] {
        let ran = run(&mut under(
            outer,
            &[PINFORK, "run", "--always-serve", "--", "echo", "started"],
        ));
        assert_eq!((ran.status, ran.stdout.as_str()), (125, ""), "{ran:?}");
        assert!(ran.stderr.contains(why), "{ran:?}");
    }
}

fn assert_the_cause_is_named(sandbox: &mut Command, cause: &str) {
    let ran = run(sandbox.args([PINFORK, "run", "--", "echo", "started"]));
    assert_eq!((ran.status, ran.stdout.as_str()), (125, ""), "{ran:?}");
    assert!(
        ran.stderr.contains(cause) && !ran.stderr.contains("yama"),
        "{ran:?}"
    );
}

#[test]
fn qemu_user_is_named_as_the_cause() {
    require!(Need::Package("qemu-user"));
    let mut qemu = Command::new(format!("qemu-{}", std::env::consts::ARCH));
    assert_the_cause_is_named(&mut qemu, "qemu-user");
}

#[test]
#[ignore = "needs another Debian suite: tests/run outside"]
fn gvisor_is_named_as_the_cause() {
    require!(Need::Root);
    let mut runsc = Command::new(unpack("trixie", &["runsc"]).join("usr/bin/runsc"));
    runsc.args(["--network=none", "--ignore-cgroups", "do"]);
    assert_the_cause_is_named(&mut runsc, "this is gVisor");
}

#[test]
fn run_can_be_a_containers_init() {
    require!(Need::UserNamespaces);
    let init = ["unshare", "-rpf", "--mount-proc", PINFORK, "run"];
    assert!(
        run(&mut under(&init, &[]))
            .success()
            .contains("COPY_ON_FORK=1")
    );
    assert_eq!(run(&mut under(&init, &["sh", "-c", "kill $$"])).status, 143);
}

#[test]
fn under_yama_a_rootless_daemon_is_still_served() {
    require!(Need::Vm, Need::Package("libibverbs-dev"));
    let folder = scratch();
    compile(
        "clients/hard_guest.c",
        folder.path().join("guest"),
        &["-libverbs"],
    );
    copy_program(PINFORK, folder.path());
    // This kernel says 1 by itself. Listing no devices shows that pinfork is what answers.
    let script = r#"
        mkfifo -m 666 go answer
        as_nobody() { setpriv --reuid 65534 --regid 65534 --clear-groups "$@"; }
        echo 1 > /proc/sys/kernel/yama/ptrace_scope
        as_nobody ./pinfork run --devices none -- sh -c "./pinfork query | tail -1; ./guest daemon $PWD/go $PWD/answer"
        : > go; cat answer
        as_nobody ./pinfork run --always-serve -- ./guest storm 16 100 | tail -1
        echo 2 > /proc/sys/kernel/yama/ptrace_scope
        as_nobody ./pinfork run --always-serve -- true 2>&1 | grep -o ptrace_scope"#;
    assert_eq!(
        run(vm().arg(script).current_dir(&folder)).success(),
        "no RDMA devices\nheard 1 in 100 of 100\nheard 1 in 1600 of 1600\nptrace_scope\n"
    );
}
