//! A guest process that makes system calls on a page of its memory.

use pinfork_nldev::{AttributeId, Command, Header, Messages, NETLINK_RDMA, Writer};
use pinfork_sandbox::manager::{self, AddressSpace, Manager, Mapping, Placement, Protection};
use pinfork_sandbox::{
    Arch, Call, Devices, Errno, File, Guest, GuestMemory, Interpreter, Inventory, Kernel, Managed,
    Outcome, Sandbox, SimpleTask, Task,
};

pub(crate) const PAGE: u64 = 4096;

pub(crate) fn no_devices() -> Devices {
    Devices::fixed(Inventory::no_devices())
}

pub(crate) fn managed(options: manager::Options) -> Managed<Interpreter> {
    Managed::new(Manager::new(options).unwrap(), Interpreter)
}

pub(crate) fn sound_sandbox() -> Sandbox<Managed<Interpreter>> {
    Sandbox::new(managed(manager::Options::default()), no_devices()).unwrap()
}

pub(crate) fn call(number: i64, arguments: &[u64]) -> Call {
    let mut registers = [0; 6];
    registers[..arguments.len()].copy_from_slice(arguments);
    Call::new(Arch::NATIVE, number.cast_unsigned(), registers)
}

pub(crate) struct Process<K: Kernel> {
    pub(crate) guest: Guest<K>,
    pub(crate) task: SimpleTask,
    pub(crate) page: u64,
}

impl<K: Kernel<Space = AddressSpace, Platform = ()>> Process<K> {
    pub(crate) fn spawn(sandbox: &Sandbox<K>) -> Self {
        let guest = sandbox.spawn(()).unwrap();
        let (space, writable) = (guest.space(), Protection::READ_WRITE);
        let page = space.map(Placement::Anywhere, PAGE, writable, Mapping::Private);
        Self {
            page: page.unwrap().get(),
            guest,
            task: SimpleTask::new(1),
        }
    }

    pub(crate) fn fork(&self) -> Self {
        Self {
            guest: self.guest.fork(()).unwrap(),
            task: self.task.fork(self.task.pid() + 1),
            page: self.page,
        }
    }
}

impl<K: Kernel> Process<K> {
    pub(crate) fn run(&mut self, call: &mut Call) -> Outcome {
        self.guest.syscall(call, &mut self.task)
    }

    /// Makes a call that is pinfork's, and does not wait.
    pub(crate) fn syscall(&mut self, number: i64, arguments: &[u64]) -> Result<u64, Errno> {
        match self.run(&mut call(number, arguments)) {
            Outcome::Done(result) => result,
            other => panic!("{other:?}"),
        }
    }

    pub(crate) fn try_socket(&mut self) -> Result<u64, Errno> {
        let arguments = [libc::AF_NETLINK, libc::SOCK_RAW, NETLINK_RDMA];
        let arguments = arguments.map(|argument| argument.try_into().unwrap());
        self.syscall(libc::SYS_socket, &arguments)
    }

    pub(crate) fn socket(&mut self) -> u64 {
        self.try_socket().unwrap()
    }

    pub(crate) fn file(&self, descriptor: u64) -> File {
        self.task.file(descriptor.try_into().unwrap()).unwrap()
    }

    pub(crate) fn send(&mut self, socket: u64, command: Command) {
        let mut request = Vec::new();
        Writer::message(&mut request, Header::request(command, 0, 1), |_| {}).unwrap();
        self.guest.write(self.page, &request).unwrap();
        let len = request.len() as u64;
        let sent = self.syscall(libc::SYS_write, &[socket, self.page, len]);
        assert_eq!(sent, Ok(len));
    }

    /// What it hears of copy-on-fork on `socket`.
    pub(crate) fn hears_on(&mut self, socket: u64) -> u8 {
        self.send(socket, Command::SYS_GET);
        let len = self.syscall(libc::SYS_read, &[socket, self.page, PAGE]);
        let mut reply = vec![0; len.unwrap().try_into().unwrap()];
        self.guest.read(self.page, &mut reply).unwrap();
        let attributes = Messages::new(&reply).next().unwrap().attributes();
        let answer = attributes.get(AttributeId::SYS_COPY_ON_FORK).unwrap();
        answer.as_u8().unwrap()
    }

    /// What it hears on a new socket, which must be what its sandbox tells the embedder.
    pub(crate) fn hears(&mut self) -> u8 {
        let socket = self.socket();
        let heard = self.hears_on(socket);
        let told = self.guest.sandbox().copy_on_fork().to_string();
        assert!(told.starts_with(&format!("COPY_ON_FORK={heard}")), "{told}");
        heard
    }
}
