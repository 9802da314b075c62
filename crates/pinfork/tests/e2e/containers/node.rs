//! One test's machine: an agent and runc's containers, all in a scratch folder and ended with it.

use std::cell::{Cell, OnceCell};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use pinfork_testkit::{Ran, TempDir, run, scratch};
use serde_json::Value;

use super::image::{Image, write_bundle};
use super::wait_until;
use crate::PINFORK;

pub(super) struct Node {
    folder: TempDir,
    image: OnceCell<Image>,
    containers: Cell<usize>,
}

pub(super) struct Agent(pub(super) Child);

/// A container that runs `/guest` and ends when this is dropped.
pub(super) struct Container<'a> {
    node: &'a Node,
    pub(super) id: String,
    runc: Child,
    answers: BufReader<ChildStdout>,
}

impl Node {
    pub(super) fn new() -> Self {
        Self {
            folder: scratch(),
            image: OnceCell::new(),
            containers: Cell::new(0),
        }
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(super) fn socket(&self) -> PathBuf {
        self.path("run/agent.sock")
    }

    pub(super) fn image(&self) -> &Image {
        self.image.get_or_init(|| Image::new(self.path("root")))
    }

    /// `pinfork SUBCOMMAND --socket` ours.
    pub(super) fn pinfork(&self, subcommand: &str) -> Command {
        let mut command = Command::new(PINFORK);
        command.args([subcommand, "--socket"]).arg(self.socket());
        command
    }

    pub(super) fn profile(&self, options: &[&str]) -> Value {
        serde_json::from_str(&run(self.pinfork("profile").args(options)).success()).unwrap()
    }

    pub(super) fn agent(&self, options: &[&str]) -> Agent {
        self.start_agent(self.pinfork("agent").args(options))
    }

    /// Waits until it tells systemd that it is ready.
    pub(super) fn start_agent(&self, command: &mut Command) -> Agent {
        let address: PathBuf = self.path("notify");
        let _ = fs::remove_file(&address);
        let systemd = UnixDatagram::bind(&address).unwrap();
        systemd
            .set_read_timeout(Some(Duration::from_millis(10)))
            .unwrap();
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.path("log"));
        command.env("NOTIFY_SOCKET", address).stderr(log.unwrap());
        let mut agent = Agent(command.stdout(Stdio::null()).spawn().unwrap());
        let mut message = [0; 7];
        wait_until("the agent is ready", || {
            assert_eq!(agent.0.try_wait().unwrap(), None, "{}", self.log());
            systemd.recv(&mut message).is_ok()
        });
        assert_eq!(&message, b"READY=1");
        agent
    }

    /// What all agents and serving processes have logged.
    pub(super) fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    /// The process ids of the serving processes.
    pub(super) fn servers(&self) -> Vec<String> {
        self.processes("pinfork-serve")
    }

    /// The process ids of those that an agent of ours has started under this name.
    pub(super) fn processes(&self, name: &str) -> Vec<String> {
        let socket: String = self.socket().display().to_string();
        let processes = fs::read_dir("/proc").unwrap().flatten();
        let serves = |process: &fs::DirEntry| {
            let line = fs::read_to_string(process.path().join("cmdline")).unwrap_or_default();
            line.contains(&socket) && line.split('\0').next() == Some(name)
        };
        let pid = |process: fs::DirEntry| process.file_name().into_string().unwrap();
        processes.filter(serves).map(pid).collect()
    }

    /// The agent is ready a moment before this process shows its command line.
    pub(super) fn acceptor(&self) -> String {
        let mut found = Vec::new();
        super::wait_until("the acceptor has started", || {
            found = self.processes("pinfork-accept");
            found.len() == 1
        });
        found.remove(0)
    }

    /// What the agent's folder holds for containers: a socket and a record each.
    pub(super) fn server_files(&self) -> usize {
        fs::read_dir(self.path("run/agent.sock.d")).unwrap().count()
    }

    pub(super) fn server_sockets(&self) -> usize {
        use std::os::unix::fs::FileTypeExt;
        let entries = fs::read_dir(self.path("run/agent.sock.d"))
            .unwrap()
            .flatten();
        entries
            .filter(|e| e.file_type().is_ok_and(|t| t.is_socket()))
            .count()
    }

    pub(super) fn runc(&self) -> Command {
        let mut command = Command::new("runc");
        command.arg("--root").arg(self.path("runc"));
        command
    }

    /// A container id that is unique on this machine, as it also names a cgroup.
    pub(super) fn new_id(&self) -> String {
        let number: usize = self.containers.replace(self.containers.get() + 1);
        format!(
            "{}-{number}",
            self.folder.path().file_name().unwrap().display()
        )
    }

    pub(super) fn runc_run(&self, id: &str, config: &Value) -> Command {
        write_bundle(&self.path(id), config);
        let mut command: Command = self.runc();
        command.args(["run", "--bundle"]).arg(self.path(id)).arg(id);
        command
    }

    /// Runs `command` in a new container, to its end.
    pub(super) fn run(&self, seccomp: &Value, command: &[&str]) -> Ran {
        run(&mut self.runc_run(&self.new_id(), &self.image().config(seccomp, command)))
    }

    pub(super) fn start(&self, seccomp: &Value) -> Container<'_> {
        self.start_as(self.new_id(), seccomp)
    }

    pub(super) fn start_as(&self, id: String, seccomp: &Value) -> Container<'_> {
        let mut command: Command = self.runc_run(&id, &self.image().config(seccomp, &["/guest"]));
        let mut runc = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let answers = BufReader::new(runc.stdout.take().unwrap());
        Container {
            node: self,
            id,
            runc,
            answers,
        }
    }
}

impl Container<'_> {
    pub(super) fn tell(&mut self, command: &str) {
        writeln!(self.runc.stdin.as_mut().unwrap(), "{command}").unwrap();
    }

    pub(super) fn answer(&mut self) -> String {
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        line.trim_end().into()
    }

    pub(super) fn ask(&mut self, command: &str) -> String {
        self.tell(command);
        self.answer()
    }

    /// `runc SUBCOMMAND ID ARGUMENTS`.
    pub(super) fn runc(&self, subcommand: &str, arguments: &[&str]) -> String {
        run(self
            .node
            .runc()
            .args([subcommand, &self.id])
            .args(arguments))
        .success()
    }

    /// As [`ask`](Self::ask), of a new process that `runc exec` starts.
    pub(super) fn exec(&self, command: &str) -> String {
        self.runc("exec", &["/guest", command]).trim_end().into()
    }
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        // The guest ends with its input, unless a failed test left it frozen or stuck.
        drop(self.runc.stdin.take());
        if std::thread::panicking() {
            run(self.node.runc().args(["delete", "--force", &self.id]));
        }
        let _ = self.runc.wait();
    }
}

impl Drop for Agent {
    /// With SIGKILL.
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The agent's log:\n{}", self.log());
        }
    }
}

pub(super) fn signal(name: &str, pid: impl ToString) {
    let script = ["-c", "kill -s \"$0\" \"$1\"", name, &pid.to_string()];
    run(Command::new("sh").args(script)).success();
}
