//! Unmodified rdma-core, libfabric and iproute2 hear 1 under `run`, and only on evidence.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use pinfork_testkit::{
    Need, Ran, TempDir, compile, conda, deny_in, fixture, require, run, scratch,
};

use crate::{PINFORK, pinfork};

const VERBS: Need = Need::Package("libibverbs-dev");
const SIGABRT: i32 = 134;

/// The three hosts that each client is tried on, as prefixes to its command line.
struct Hosts {
    folder: TempDir,
    deny: String,
}

impl Hosts {
    fn new() -> Self {
        let folder = scratch();
        let deny = deny_in(&folder);
        Self { folder, deny }
    }

    /// Nothing answers, even if this kernel has RDMA.
    fn silent(&self) -> Vec<&str> {
        vec![&self.deny, "netlink-rdma", "--"]
    }

    fn served(&self) -> Vec<&str> {
        vec![PINFORK, "run", "--always-serve", "--"]
    }

    /// io_uring is denied, and verbs is left out in case this machine has a card.
    fn without_pins(&self) -> Vec<&str> {
        vec![
            &self.deny,
            "io_uring",
            "--",
            PINFORK,
            "run",
            "--always-serve",
            "--pin-sources=io_uring",
            "--",
        ]
    }

    fn build(&self, flags: &[&str]) -> PathBuf {
        compile(
            "clients/fork_state.c",
            self.folder.path().join("client"),
            flags,
        )
    }

    fn assert_hears_only_on_evidence(&self, client: impl AsRef<OsStr>) {
        let heard = |host: Vec<&str>| run(Command::new(host[0]).args(&host[1..]).arg(&client));
        assert_eq!(heard(self.silent()).success(), "IBV_FORK_DISABLED\n");
        let served = heard(self.served());
        assert_eq!(served.stderr, "");
        assert_eq!(served.success(), "IBV_FORK_UNNEEDED\n");
        assert_eq!(heard(self.without_pins()).success(), "IBV_FORK_DISABLED\n");
    }

    fn assert_job_survives_only_on_evidence(&self, variables: &[(&str, &OsStr)]) {
        let job = |host: Vec<&str>| -> Ran {
            let mut job = Command::new(fixture("clients/efa/run"));
            run(job.args(host).envs(variables.iter().copied()))
        };
        for aborted in [job(self.silent()), job(self.without_pins())] {
            assert_eq!(aborted.status, SIGABRT, "{aborted:?}");
            assert!(aborted.stderr.contains("fork()"), "{aborted:?}");
        }
        assert_eq!(job(self.served()).success(), "fork survived\n");
    }
}

#[test]
fn the_efa_job_survives() {
    require!(VERBS, Need::Package("libfabric-dev"), Need::UserNamespaces);
    Hosts::new().assert_job_survives_only_on_evidence(&[]);
}

#[test]
fn the_efa_job_survives_on_current_libraries() {
    require!(
        VERBS,
        Need::Package("libfabric-dev"),
        Need::UserNamespaces,
        Need::Conda
    );
    Hosts::new().assert_job_survives_only_on_evidence(&[("LIBS", conda().join("lib").as_ref())]);
}

#[test]
fn the_efa_job_survives_python_multiprocessing() {
    require!(
        VERBS,
        Need::Package("libfabric-dev"),
        Need::UserNamespaces,
        Need::Package("python3")
    );
    Hosts::new().assert_job_survives_only_on_evidence(&[("PYTHON", "/usr/bin/python3".as_ref())]);
}

#[test]
fn debians_libibverbs_needs_no_workaround() {
    require!(VERBS);
    let hosts = Hosts::new();
    hosts.assert_hears_only_on_evidence(hosts.build(&["-libverbs"]));
}

#[test]
fn conda_forges_libibverbs_needs_no_workaround() {
    require!(VERBS, Need::Conda);
    let (hosts, lib) = (Hosts::new(), conda().join("lib").display().to_string());
    let client = hosts.build(&["-L", &lib, &format!("-Wl,-rpath,{lib}"), "-libverbs"]);
    let loaded = run(Command::new("ldd").arg(&client)).success();
    assert!(loaded.contains(&format!("{lib}/libibverbs")), "{loaded}");
    hosts.assert_hears_only_on_evidence(client);
}

#[test]
fn static_libibverbs_needs_no_workaround() {
    require!(VERBS);
    let hosts = Hosts::new();
    let client = hosts.build(&["-static", "-libverbs", "-lnl-route-3", "-lnl-3"]);
    hosts.assert_hears_only_on_evidence(client);
}

#[test]
fn iproute2_prints_copy_on_fork() {
    require!(Need::Program("rdma"));
    let hosts = Hosts::new();
    let system = |host: Vec<&str>| {
        run(Command::new(host[0])
            .args(&host[1..])
            .args(["rdma", "system"]))
    };
    assert_ne!(system(hosts.silent()).status, 0);
    assert!(system(hosts.served()).success().contains("copy-on-fork on"));
    assert!(
        system(hosts.without_pins())
            .success()
            .contains("copy-on-fork off")
    );
}

#[test]
fn with_no_command_it_prints_what_a_guest_hears() {
    let ran = run(&mut pinfork(&["run"]));
    assert_eq!(ran.stderr, "");
    assert!(ran.success().contains("COPY_ON_FORK=1"));
}

#[test]
fn no_evidence_means_one_warning_or_a_refusal() {
    let hosts = Hosts::new();
    let unconfirmed = [
        "io_uring",
        "--",
        PINFORK,
        "run",
        "--always-serve",
        "--pin-sources=io_uring",
    ];
    let refuted = ["--", PINFORK, "run", "--pin-sources=vmsplice"];
    for (args, cause) in [(&unconfirmed[..], "io_uring"), (&refuted[..], "refuted")] {
        let warned = run(Command::new(&hosts.deny).args(args));
        assert_eq!(warned.stderr.lines().count(), 1, "{warned:?}");
        assert!(warned.stderr.starts_with("pinfork: warning:") && warned.stderr.contains(cause));
        assert!(warned.success().contains("COPY_ON_FORK=0"));

        let refused = run(Command::new(&hosts.deny)
            .args(args)
            .arg("--require-copy-on-fork"));
        assert_eq!((refused.status, refused.stdout.as_str()), (125, ""));
        assert!(refused.stderr.contains(cause), "{refused:?}");
    }
}
