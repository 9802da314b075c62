//! Docker and a kubelet, by the recipes of `docs/containers.md`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use pinfork_testkit::{Need, available, conda, fixture, require, run, unpack, vm};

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

const NEEDS: [Need; 3] = [
    Need::Vm,
    Need::Package("libibverbs-dev"),
    Need::Package("libfabric-dev"),
];

#[track_caller]
fn assert_prints(engine: &str, input: &Path, expected: &str) {
    let node = Node::new();
    let image = node.image();
    image.add_efa_job();
    fs::write(image.0.join("efa"), EFA_JOB[3]).unwrap();
    // For Docker's health check.
    symlink("busybox", image.0.join("bin/sh")).unwrap();

    let mut command = vm();
    command.args(["-n", "1", "-m", "2048", "-t", "2400"]);
    command.arg(fixture("clients/engines-in-vm")).arg(PINFORK);
    command.arg(&image.0).arg(unpack("sid", &ENGINES));
    let ran = run(command.arg(engine).arg(input));
    assert_eq!((&*ran.stdout, ran.status), (expected, 0), "{}", ran.stderr);
}

#[test]
#[ignore = "needs another Debian suite: tests/run outside"]
fn docker_is_served_and_its_health_checks_fail_while_the_agent_is_down() {
    if !available(&NEEDS) {
        return;
    }
    // Later releases of Docker keep this file in a repository that Debian does not package.
    let base = unpack("trixie", &["golang-github-docker-docker-dev"])
        .join("usr/share/gocode/src/github.com/docker/docker/profiles/seccomp/default.json");
    let expected = "\
its own profile: DISABLED
merged: UNNEEDED
merged, unshare: fails
the EFA job on its own profile: fails
the EFA job: fork survived
privileged: DISABLED
privileged with the option: UNNEEDED
exec: UNNEEDED
agent down, run: fails
agent down, exec: fails
agent down, health: unhealthy
agent down, running job: UNNEEDED
agent back, health: healthy
";
    assert_prints("docker", &base, expected);
}

#[test]
#[ignore = "needs another Debian suite: tests/run outside"]
fn pods_are_served_and_new_ones_wait_while_the_agent_is_down() {
    if !available(&NEEDS) {
        return;
    }
    require!(Need::Program("micromamba"));
    let prefix = conda().with_file_name("kubelet");
    let kubelet = prefix.join("bin/kubelet");
    if !kubelet.exists() {
        let mut create = Command::new("micromamba");
        create.args(["create", "-qy", "--override-channels", "-c", "conda-forge"]);
        run(create.arg("-p").arg(&prefix).arg("kubernetes-node")).success();
    }
    let expected = "\
RuntimeDefault: DISABLED denied
Localhost: UNNEEDED denied
agent down, new pod: RunContainerError
agent down, exec probe: errored
agent down, running job: UNNEEDED denied
agent back, new pod: UNNEEDED denied
containers started for the probed pod: 1
";
    assert_prints("kubelet", &kubelet, expected);
}
