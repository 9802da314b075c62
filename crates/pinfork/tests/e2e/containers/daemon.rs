//! The agent as a node's daemon: its socket, its restarts, and what it leaves behind.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};

use pinfork_testkit::{available, run};
use serde_json::{Value, json};

use super::node::{Agent, Container, Node, signal};
use super::{RUNC, wait_until};
use crate::{PINFORK, pinfork};

#[track_caller]
fn assert_refuses(node: &Node, why: &str) {
    let ran = run(&mut node.pinfork("agent"));
    assert!(ran.status == 1 && ran.stderr.contains(why), "{ran:?}");
}

#[test]
fn the_agents_socket_is_private_and_only_a_stale_one_is_replaced() {
    let node = Node::new();
    let first: Agent = node.agent(&[]);
    assert_eq!(fs::metadata(node.socket()).unwrap().mode() & 0o777, 0o600);
    assert_refuses(&node, "already running");
    UnixStream::connect(node.socket()).unwrap();

    drop(first);
    assert!(node.socket().exists());
    let mut second: Agent = node.agent(&[]);
    signal("TERM", second.0.id());
    assert!(second.0.wait().unwrap().success() && !node.socket().exists());

    let _stranger = UnixListener::bind(node.socket()).unwrap();
    assert_refuses(&node, "is in use");
    fs::remove_file(node.socket()).unwrap();
    fs::write(node.socket(), "precious").unwrap();
    assert_refuses(&node, "is not a socket");
    assert_eq!(fs::read_to_string(node.socket()).unwrap(), "precious");
    let everyone = fs::Permissions::from_mode(0o777);
    fs::set_permissions(node.path("run/agent.sock.d"), everyone).unwrap();
    assert_refuses(&node, "not private");
}

#[test]
fn what_no_container_could_use_is_refused_at_the_start() {
    let node = Node::new();
    for subcommand in ["agent", "profile"] {
        let ran = run(pinfork(&[subcommand, "--socket"]).arg(node.path("folder/")));
        assert!(ran.status == 1 && ran.stderr.contains("folder;"), "{ran:?}");
    }

    let ports = vec![json!({"counters": {"n".repeat(63): 0}, "umad": {}, "issm": {}}); 255];
    let device = |n: u32| json!({"name": format!("d{n}"), "ports": ports});
    let devices: Value = json!({"devices": Vec::from_iter((0..160).map(device))});
    fs::write(node.path("many.json"), devices.to_string()).unwrap();
    // An agent that took them would run for ever.
    let mut agent = std::process::Command::new("timeout");
    agent
        .args(["120", PINFORK, "agent", "--socket"])
        .arg(node.socket());
    let ran = run(agent.arg("--devices").arg(node.path("many.json")));
    assert!(
        ran.status == 1 && ran.stderr.contains("spelled out"),
        "{ran:?}"
    );
}

#[test]
fn only_adds_up_in_a_profile_as_it_does_for_run() {
    let profile: Value = Node::new().profile(&["--only", "a,b", "--only", "c"]);
    assert_eq!(profile["listenerMetadata"], "format=3;only=a,b,c");
}

#[test]
fn containers_outlive_the_agent_and_keep_their_ports_under_the_next() {
    if !available(&RUNC) {
        return;
    }
    let node = Node::new();
    let profile: Value = node.profile(&[]);
    let agent: Agent = node.agent(&[]);
    let mut old = node.start(&profile);
    assert_eq!(old.ask("hold-port"), "ok");
    assert_eq!(old.exec("hold-port"), "EADDRINUSE");

    drop(agent);
    assert_eq!(old.ask("fork-status"), "UNNEEDED");
    assert_ne!(node.run(&profile, &["/guest", "fork-status"]).status, 0);

    let _agent: Agent = node.agent(&[]);
    let mut new = node.start(&profile);
    assert_eq!(new.ask("fork-status"), "UNNEEDED");
    assert_eq!(new.ask("hold-port"), "ok");
    assert_eq!(old.exec("hold-port"), "EADDRINUSE");
    assert_eq!(node.servers().len(), 2);

    drop((old, new));
    wait_until("both are cleared away", || {
        node.servers().is_empty() && node.server_files() == 0
    });
}

#[test]
fn a_reused_id_gets_a_process_of_its_own_and_a_killed_one_is_reported() {
    if !available(&RUNC) {
        return;
    }
    let node = Node::new();
    let (profile, _agent) = (node.profile(&[]), node.agent(&[]));
    let mut first = node.start(&profile);
    assert_eq!(first.ask("hold-port"), "ok");
    let (id, lingering) = (first.id.clone(), node.servers().remove(0));
    signal("STOP", &lingering);
    drop(first);

    let mut second = node.start_as(id.clone(), &profile);
    let answer: String = second.ask("hold-port");
    signal("CONT", &lingering);
    assert_eq!(answer, "ok");
    wait_until("the first process has ended", || node.servers().len() == 1);
    assert_eq!(second.exec("hold-port"), "EADDRINUSE");

    signal("KILL", node.servers().remove(0));
    wait_until("that is logged", || {
        node.log().contains("restart the container")
    });
    assert!(node.log().contains(&id));
    assert_eq!(node.server_sockets(), 0);
    assert_eq!(second.ask("fork-status"), "DISABLED");
    assert_eq!(second.ask("loopback"), "ok");
    assert_eq!(second.exec("fork-status"), "UNNEEDED");
}

#[test]
fn a_container_that_starts_as_the_agent_is_killed_is_served() {
    if !available(&RUNC) {
        return;
    }
    let node = Node::new();
    let (profile, agent) = (node.profile(&[]), node.agent(&[]));
    // With these stopped, the handshake is sent and not yet read.
    let acceptor = node.acceptor();
    signal("STOP", &acceptor);
    signal("STOP", agent.0.id());
    let mut container = node.start(&profile);
    let started = container.ask("nothing");
    drop(agent);
    signal("CONT", &acceptor);
    assert_eq!(started, "unknown command");
    assert_eq!(container.ask("fork-status"), "UNNEEDED");

    wait_until("the acceptor has ended", || {
        node.processes("pinfork-accept").is_empty()
    });
    assert_ne!(node.run(&profile, &["/guest", "fork-status"]).status, 0);
}

#[test]
fn a_killed_acceptor_is_replaced_and_no_container_is_refused_meanwhile() {
    if !available(&RUNC) {
        return;
    }
    let node = Node::new();
    let (profile, _agent) = (node.profile(&[]), node.agent(&[]));
    node.image();
    signal("KILL", node.acceptor());
    assert_eq!(node.start(&profile).ask("fork-status"), "UNNEEDED");
    assert!(node.log().contains("is started again"));
}

#[test]
fn what_is_sent_to_everything_called_pinfork_ends_only_the_agent() {
    if !available(&RUNC) {
        return;
    }
    let node = Node::new();
    let (profile, mut agent) = (node.profile(&[]), node.agent(&[]));
    let mut container = node.start(&profile);
    assert_eq!(container.ask("hold-port"), "ok");
    for name in ["pinfork-serve", "pinfork-accept"] {
        let [pid] = &node.processes(name)[..] else {
            panic!("there is not one {name}")
        };
        assert_eq!(
            fs::read_to_string(format!("/proc/{pid}/comm"))
                .unwrap()
                .trim(),
            name
        );
        ["TERM", "INT", "HUP", "QUIT"]
            .iter()
            .for_each(|name| signal(name, pid));
    }
    assert_eq!(container.exec("hold-port"), "EADDRINUSE");
    signal("TERM", agent.0.id());
    assert!(agent.0.wait().unwrap().success());
    assert_eq!(container.ask("fork-status"), "UNNEEDED");
    assert_eq!(node.log(), "");
}

/// A process's children, its descriptors, and its heap and stacks in KiB.
fn holdings(pid: &str) -> (String, usize, u64) {
    let status: String = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let memory = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:"));
    (
        run(std::process::Command::new("ps").args(["-o", "pid=", "--ppid", pid])).stdout,
        fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count(),
        memory
            .unwrap()
            .trim_end_matches("kB")
            .trim()
            .parse()
            .unwrap(),
    )
}

#[test]
fn fifty_containers_at_once_are_all_right_and_leave_nothing() {
    if !available(&RUNC) || !available(&[pinfork_testkit::Need::Program("ps")]) {
        return;
    }
    let node = Node::new();
    let (profile, _agent) = (node.profile(&[]), node.agent(&[]));
    let acceptor = node.acceptor();
    assert_eq!(
        node.run(&profile, &["/guest", "fork-status"]).success(),
        "UNNEEDED\n"
    );
    wait_until("that has ended", || holdings(&acceptor).0.is_empty());
    let (_, idle_descriptors, _) = holdings(&acceptor);
    let round = || -> u64 {
        let mut containers: Vec<Container<'_>> = (0..50).map(|_| node.start(&profile)).collect();
        for (command, answer) in [("hold-port", "ok"), ("fork-status", "UNNEEDED")] {
            containers
                .iter_mut()
                .for_each(|container| container.tell(command));
            containers
                .iter_mut()
                .for_each(|container| assert_eq!(container.answer(), answer));
        }
        assert_eq!((node.servers().len(), node.server_sockets()), (50, 50));
        drop(containers);
        wait_until("the agent holds nothing of theirs", || {
            let (children, descriptors, _) = holdings(&acceptor);
            children.is_empty() && descriptors <= idle_descriptors
        });
        assert_eq!((node.servers().len(), node.server_files()), (0, 0));
        holdings(&acceptor).2
    };
    // The allocator keeps what the first round made it fetch.
    let (first, second) = (round(), round());
    println!("the acceptor's memory: {first} KiB, then {second} KiB");
    assert!(second <= first + 128, "{first} KiB grew to {second} KiB");
    assert_eq!(node.log(), "");
}
