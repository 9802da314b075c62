//! The program that `docs/embedding.md` builds, step by step.

use std::error::Error;

use pinfork_sandbox::manager::{self, Manager, Mapping, Placement, Protection};
use pinfork_sandbox::{Arch, Call, Devices, Errno, Guest, Interpreter, Managed, Outcome};
use pinfork_sandbox::{Sandbox, SimpleTask, Task};

type MyKernel = Managed<Interpreter>;

fn make_sandbox() -> Result<Sandbox<MyKernel>, Box<dyn Error>> {
    let manager = Manager::new(manager::Options::default())?;
    let sandbox = Sandbox::new(Managed::new(manager, Interpreter), Devices::host()?)?;
    if let Some(reason) = sandbox.copy_on_fork().why_not() {
        eprintln!("guests will hear 0, because {reason}");
    }
    Ok(sandbox)
}

struct Process {
    guest: Guest<MyKernel>,
    task: SimpleTask,
}

impl Process {
    fn first(sandbox: &Sandbox<MyKernel>) -> Result<Self, Errno> {
        let guest = sandbox.spawn(())?;
        let task = SimpleTask::new(1);
        Ok(Self { guest, task })
    }

    fn fork(&self, pid: u32) -> Result<Self, Errno> {
        let guest = self.guest.fork(())?;
        let task = self.task.fork(pid);
        Ok(Self { guest, task })
    }
}

impl Process {
    fn syscall(&mut self, number: u64, arguments: [u64; 6]) -> Result<u64, Errno> {
        let mut call = Call::new(Arch::X86_64, number, arguments);
        loop {
            match self.guest.syscall(&mut call, &mut self.task) {
                Outcome::Done(result) => return result,
                Outcome::Wait { file, timeout } => {
                    if file.wait(timeout).is_err() {
                        return call.interrupted();
                    }
                }
                // The rest of your kernel goes here.
                Outcome::NotOurs => return Err(Errno::ENOSYS),
            }
        }
    }
}

fn ask_about_fork(process: &mut Process) -> Result<u8, Box<dyn Error>> {
    const SYS_READ: u64 = 0;
    const SYS_WRITE: u64 = 1;
    const SYS_SOCKET: u64 = 41;
    const AF_NETLINK: u64 = 16;
    const SOCK_RAW: u64 = 3;
    const NETLINK_RDMA: u64 = 20;
    // The request `RDMA_NLDEV_CMD_SYS_GET`, and the header of the attribute that answers it.
    const SYS_GET: [u8; 16] = [16, 0, 0, 0, 6, 20, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0];
    const COPY_ON_FORK: [u8; 4] = [5, 0, 93, 0];

    let (memory, writable) = (process.guest.space(), Protection::READ_WRITE);
    let buffer = memory.map(Placement::Anywhere, 4096, writable, Mapping::Private)?;
    memory.write(buffer, &SYS_GET)?;

    let socket = process.syscall(SYS_SOCKET, [AF_NETLINK, SOCK_RAW, NETLINK_RDMA, 0, 0, 0])?;
    process.syscall(SYS_WRITE, [socket, buffer.get(), 16, 0, 0, 0])?;
    process.syscall(SYS_READ, [socket, buffer.get(), 4096, 0, 0, 0])?;

    let mut reply = [0; 256];
    process.guest.space().read(buffer, &mut reply)?;
    let found = reply.windows(5).find(|it| it.starts_with(&COPY_ON_FORK));
    Ok(found.ok_or("there was no answer")?[4])
}

impl Process {
    fn open(&mut self, path: &str, flags: i32) -> Result<i32, Errno> {
        match path.strip_prefix("/dev/infiniband/") {
            Some(name) => self.guest.open_device(name, flags, &mut self.task),
            // The rest of your file system goes here.
            None => Err(Errno::ENOENT),
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    const O_RDWR: i32 = 2;

    let sandbox = make_sandbox()?;
    let parent = Process::first(&sandbox)?;
    let mut child = parent.fork(2)?;
    println!("COPY_ON_FORK={}", ask_about_fork(&mut child)?);

    for node in sandbox.nodes() {
        let path = format!("/dev/infiniband/{}", node.name());
        let descriptor = child.open(&path, O_RDWR)?;
        println!("{path} is open");
        child.task.close(descriptor);
    }
    Ok(())
}
