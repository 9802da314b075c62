//! Docker and a kubelet, by the recipes of `docs/containers.md`.

use std::fs;
use std::process::Command;

use pinfork_testkit::{Need, conda, fixture, require, run, unpack, vm};

use super::image::EFA_JOB;
use super::node::Node;
use crate::PINFORK;

const ENGINES: [&str; 6] = [
    "docker.io",
    "docker-cli",
    "containerd",
    "runc",
    "libc6",
    "libseccomp2",
];

#[test]
#[ignore = "needs another Debian suite: tests/run outside"]
fn docker_and_a_kubelet_are_served_and_start_nothing_while_the_agent_is_down() {
    require!(
        Need::Vm,
        Need::Program("micromamba"),
        Need::Package("libibverbs-dev"),
        Need::Package("libfabric-dev"),
    );
    let kubelet = conda().with_file_name("kubelet");
    if !kubelet.join("bin/kubelet").exists() {
        let mut create = Command::new("micromamba");
        create.args([
            "create",
            "-qy",
            "--override-channels",
            "-c",
            "conda-forge",
            "-p",
        ]);
        run(create.arg(&kubelet).arg("kubernetes-node")).success();
    }
    // Later releases of Docker keep this file in a repository that Debian does not package.
    let docker_profile = unpack("trixie", &["golang-github-docker-docker-dev"])
        .join("usr/share/gocode/src/github.com/docker/docker/profiles/seccomp/default.json");
    let node = Node::new();
    node.image().add_efa_job();
    fs::write(node.image().0.join("efa"), EFA_JOB[3]).unwrap();
    // For the health check.
    std::os::unix::fs::symlink("busybox", node.image().0.join("bin/sh")).unwrap();

    let mut command = vm();
    command.args(["-n", "1", "-m", "2048", "-t", "2400"]);
    command.arg(fixture("clients/engines-in-vm")).arg(PINFORK);
    let ran = run(command.args([
        &node.image().0,
        &unpack("sid", &ENGINES),
        &kubelet,
        &docker_profile,
    ]));
    println!("{}", ran.stderr);
    let expected = "\
docker, its own profile: DISABLED
docker, merged: UNNEEDED
docker, merged, unshare: fails
docker, the EFA job on its own profile: fails
docker, the EFA job: fork survived
docker, privileged: DISABLED
docker, privileged with the option: UNNEEDED
docker, exec: UNNEEDED
docker, agent down, run: fails
docker, agent down, exec: fails
docker, agent down, health: unhealthy
docker, agent down, running job: UNNEEDED
docker, agent back, health: healthy
kubelet, RuntimeDefault: DISABLED denied
kubelet, Localhost: UNNEEDED denied
kubelet, agent down, new pod: no sandbox
kubelet, agent down, exec probe: errored
kubelet, agent down, running job: UNNEEDED denied
kubelet, agent back, new pod: UNNEEDED denied
kubelet, containers started for the probed pod: 1
";
    assert_eq!((&*ran.stdout, ran.status), (expected, 0));
}
