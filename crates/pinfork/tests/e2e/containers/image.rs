//! A root file system made of the host's programs, and the configuration that runs one of them.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use pinfork_testkit::{compile, copy_program, run};
use serde_json::{Value, json};

/// A libfabric job that aborts at its fork unless it has heard 1. It needs [`Image::add_efa_job`].
/// It is below a shell, because a container's first process is immune to its own SIGABRT.
pub(super) const EFA_JOB: [&str; 4] = [
    "busybox",
    "sh",
    "-c",
    "IPATH_NO_BACKTRACE=1 HFI_NO_BACKTRACE=1 SYSFS_PATH=/card FI_PROVIDER=efa \
     LD_PRELOAD=/efa_card.so /job; exit $?",
];

pub(super) struct Image(pub(super) PathBuf);

impl Image {
    /// With `/guest`, which links the real libibverbs, and `/bin/busybox`.
    pub(super) fn new(root: PathBuf) -> Self {
        for folder in ["proc", "dev", "sys"] {
            fs::create_dir_all(root.join(folder)).unwrap();
        }
        let image = Self(root);
        image.compile("clients/container_guest.c", "guest", &["-libverbs"]);
        image.copy("/bin/busybox");
        image
    }

    pub(super) fn compile(&self, source: &str, name: &str, flags: &[&str]) {
        self.copy_libraries(&compile(source, self.0.join(name), flags));
    }

    /// With a stand-in for the card, and that card's sysfs.
    pub(super) fn add_efa_job(&self) {
        self.compile(
            "clients/efa/efa_card.c",
            "efa_card.so",
            &["-shared", "-fPIC"],
        );
        self.compile("clients/efa/job.c", "job", &["-lfabric"]);
        let card = |path: &str| self.0.join("card").join(path);
        let (device, driver) = ("devices/0000:00:06.0", "drivers/efa");
        for folder in [
            "class/infiniband/efa_0",
            "class/infiniband_verbs",
            device,
            driver,
        ] {
            fs::create_dir_all(card(folder)).unwrap();
        }
        fs::write(card("class/infiniband_verbs/abi_version"), "6\n").unwrap();
        symlink(
            format!("/card/{device}"),
            card("class/infiniband/efa_0/device"),
        )
        .unwrap();
        symlink(format!("/card/{driver}"), card(device).join("driver")).unwrap();
    }

    /// Copies a file of the host to the same path, with the libraries that it needs.
    pub(super) fn install(&self, path: &str) {
        self.copy(path);
        self.copy_libraries(Path::new(path));
    }

    fn copy_libraries(&self, program: &Path) {
        let list: String = run(Command::new("ldd").arg(program)).stdout;
        let libraries = list.split_whitespace().filter(|word| word.starts_with('/'));
        libraries.for_each(|library| self.copy(library));
    }

    fn copy(&self, path: &str) {
        let target: PathBuf = self.0.join(path.trim_start_matches('/'));
        fs::create_dir_all(target.parent().unwrap()).unwrap();
        copy_program(path, target);
    }

    /// A `config.json` for an unprivileged process with namespaces of its own.
    pub(super) fn config(&self, seccomp: &Value, command: &[&str]) -> Value {
        let namespaces = ["pid", "mount", "network", "ipc"].map(|kind| json!({"type": kind}));
        let mut config = json!({
            "ociVersion": "1.0.2",
            "root": {"path": self.0},
            "process": {
                "args": command, "cwd": "/", "env": ["PATH=/bin:/usr/bin"],
                "user": {"uid": 1000, "gid": 1000}, "noNewPrivileges": true,
                "rlimits": [{"type": "RLIMIT_NOFILE", "soft": 8192, "hard": 8192}],
            },
            "mounts": [
                {"destination": "/proc", "type": "proc", "source": "proc"},
                {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
                {"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["ro"]},
            ],
            "linux": {"namespaces": namespaces},
        });
        if !seccomp.is_null() {
            config["linux"]["seccomp"] = seccomp.clone();
        }
        config
    }
}

pub(super) fn write_bundle(folder: &Path, config: &Value) {
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
}
