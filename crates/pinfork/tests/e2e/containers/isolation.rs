//! Guests and peers that misbehave cost only themselves.

use std::io::{self, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use pinfork_testkit::available;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::{Value, json};

use super::node::{Container, Node};
use super::{RUNC, wait_until};

/// The bystander still gets answers, and so do a process that joins it and a new container.
#[track_caller]
fn assert_unharmed(node: &Node, bystander: &mut Container<'_>) {
    assert_eq!(bystander.ask("fork-status"), "UNNEEDED");
    assert_eq!(bystander.exec("fork-status"), "UNNEEDED");
    assert_eq!(
        node.start(&node.profile(&[])).ask("fork-status"),
        "UNNEEDED"
    );
}

#[test]
fn a_misbehaving_container_costs_only_itself() {
    if !available(&RUNC) {
        return;
    }
    let node = Node::new();
    let (profile, _agent) = (node.profile(&[]), node.agent(&[]));
    let (mut bystander, mut rogue) = (node.start(&profile), node.start(&profile));
    let deeds = [
        ("hoard", "ENFILE after 4096"),
        ("read-late", "all answered"),
        ("bad-pointers", "EFAULT"),
        ("die-mid-call", "killed"),
        ("flood", "flooding"),
    ];
    for (deed, outcome) in deeds {
        assert_eq!(rogue.ask(deed), outcome);
        assert_unharmed(&node, &mut bystander);
    }
    // Both come in the middle of the flood's calls.
    rogue.runc("pause", &[]);
    assert_unharmed(&node, &mut bystander);
    rogue.runc("resume", &[]);
    assert_eq!(rogue.ask("fork-status"), "UNNEEDED");
    rogue.runc("kill", &["KILL"]);
    assert_unharmed(&node, &mut bystander);

    let id: String = rogue.id.clone();
    drop(rogue);
    wait_until("only the bystander is served", || node.servers().len() == 1);
    let log: String = node.log();
    assert!(log.lines().all(|line| line.contains(&id)) && log.contains("sockets are open"));
}

#[test]
fn the_log_names_the_container_and_a_guest_cannot_flood_it() {
    if !available(&RUNC) {
        return;
    }
    let node = Node::new();
    let _agent = node.agent(&["-vvv", "--log-format", "json"]);
    let mut rogue = node.start(&node.profile(&[]));
    assert!(rogue.ask("hoard").starts_with("ENFILE"));
    let id: String = rogue.id.clone();
    drop(rogue);
    wait_until("its process has ended", || node.servers().is_empty());

    let log: String = node.log();
    let lines: Vec<Value> = log
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let about_it = |line: &&Value| line["span"]["container"] == *id;
    assert!(lines.len() < 400, "{} lines", lines.len());
    assert!(lines.iter().filter(about_it).count() >= 100);
    let says_so = |line: &Value| line["message"].as_str().unwrap().contains("log lines");
    assert!(lines.iter().filter(about_it).any(says_so));
}

/// Waits until the agent has hung up.
#[track_caller]
fn assert_dropped(mut peer: &UnixStream) {
    match peer.read(&mut [0]) {
        Ok(count) => assert_eq!(count, 0),
        Err(error) => assert_eq!(error.kind(), io::ErrorKind::ConnectionReset),
    }
}

#[test]
fn a_broken_or_endless_handshake_costs_only_its_peer() {
    if !available(&RUNC) {
        return;
    }
    let node = Node::new();
    let _agent = node.agent(&[]);
    let mut bystander = node.start(&node.profile(&[]));
    assert_eq!(bystander.ask("fork-status"), "UNNEEDED");
    let peer = |text: &str| {
        let mut peer = UnixStream::connect(node.socket()).unwrap();
        peer.write_all(text.as_bytes()).unwrap();
        peer
    };

    assert_dropped(&peer("hello"));
    let forged = json!({"pid": "\npinfork: error: forged\u{1b}[2J"});
    assert_dropped(&peer(&forged.to_string()));

    let (mut pipe, no_listener) = io::pipe().unwrap();
    let text = json!({"fds": ["seccompFd"], "pid": 1, "state": {"id": bystander.id}}).to_string();
    let (impostor, descriptors) = (peer(""), [no_listener.as_fd()]);
    let mut space = [MaybeUninit::uninit(); 64];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    sendmsg(
        &impostor,
        &[IoSlice::new(text.as_bytes())],
        &mut control,
        SendFlags::empty(),
    )
    .unwrap();
    drop(no_listener);
    assert_eq!(pipe.read(&mut [0]).unwrap(), 0);

    let mut endless = io::repeat(b'{').take(64 << 20);
    assert!(io::copy(&mut endless, &mut peer("")).is_err());

    // More than the agent keeps, so the first is pushed out and the last runs out of time.
    let silent: Vec<UnixStream> = (0..300).map(|_| peer("{")).collect();
    assert_unharmed(&node, &mut bystander);
    silent.iter().for_each(assert_dropped);

    let log: String = node.log();
    let causes = [
        "not a JSON object",
        "not a seccomp listener",
        "1 MiB",
        "make room",
        "in 10s",
    ];
    assert!(causes.iter().all(|cause| log.contains(cause)));
    assert!(!log.contains("\npinfork: error") && !log.contains('\u{1b}'));
    assert!(log.lines().count() < 130);
    wait_until("only the bystander is served", || node.servers().len() == 1);
}
