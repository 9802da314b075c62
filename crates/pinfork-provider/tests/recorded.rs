//! Replays what Linux answered on the library. See `tests/recordings/linux-nldev/README.md`.
//!
//! `NLDEV_CASES=path/to/cases.jsonl` replays that file, with the `devices.json` beside it.

use std::env;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use pinfork_mm::{Evidence, Identity};
use pinfork_provider::syscall::{Arch, Call, Outcome};
use pinfork_provider::{Errno, Inventory, Provider, Sender, Socket};

use pinfork_testkit_netlink::arena::Arena;
use pinfork_testkit_netlink::recorded::raw;
use pinfork_testkit_netlink::recorded::replay::{self, replay};

static EVIDENCE: LazyLock<Evidence> =
    LazyLock::new(|| pinfork_testkit_toy::evidence(&Identity::unique()));

struct Layer(Provider);

impl raw::SystemCalls for Layer {
    type Socket = Socket;

    fn open(&self, number: u64, arguments: [u64; 6]) -> Result<(Socket, bool), Errno> {
        let call = Call::decode(Arch::NATIVE, number, arguments).unwrap();
        Ok((self.0.open(&call)?, call.closes_on_exec()))
    }

    fn poll(socket: &Socket) -> i16 {
        socket.poll()
    }

    fn call(
        socket: &mut Socket,
        pid: u32,
        number: u64,
        arguments: [u64; 6],
        memory: &Arena,
    ) -> Result<u64, Errno> {
        // As an embedder with no network interfaces would answer.
        let mut call = Call::decode(Arch::NATIVE, number, arguments).ok_or(Errno::ENOTTY)?;
        loop {
            match socket.call(&mut call, Sender::new(pid, EVIDENCE.subject()), memory) {
                Outcome::Done { result, .. } => return result,
                Outcome::Wait { timeout, .. } => call.waited(timeout.expect("a timeout")),
            }
        }
    }
}

/// Replays the cases, and returns the line that sums up.
fn replay_on_library(cases: &Path) -> (String, bool) {
    let provider = Provider::new(
        EVIDENCE.subject(),
        Inventory::from_json(replay::devices(cases).as_bytes()).unwrap(),
    );
    provider.set_evidence(EVIDENCE.clone()).unwrap();
    replay(cases, &Layer(provider))
}

#[test]
fn every_case_gets_the_answer_that_linux_gave() {
    // Cargo runs tests in the crate's folder, and the shell's is the one that people mean.
    let cases = env::var_os("NLDEV_CASES").map_or_else(replay::main_cases, |path| {
        let from_shell = PathBuf::from(env::var_os("PWD").unwrap_or_default()).join(&path);
        if from_shell.exists() {
            from_shell
        } else {
            path.into()
        }
    });
    let (summary, all_passed) = replay_on_library(&cases);
    // The test harness captures `println!`, but not a direct write.
    writeln!(io::stdout(), "\n{summary}").unwrap();
    assert!(all_passed, "{summary}");
}

#[test]
fn every_random_case_gets_the_answer_that_linux_gave() {
    for cases in replay::random_cases() {
        let (summary, all_passed) = replay_on_library(&cases);
        assert!(all_passed, "{}: {summary}", cases.display());
    }
}
