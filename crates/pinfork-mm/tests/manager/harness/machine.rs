//! Plays scenarios on the manager, through its public API.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, Weak};

use pinfork_mm::Access;
use pinfork_mm::manager::{
    Address, AddressSpace, Advice, Error, Fault, Limit, Manager, Mapping, MemoryFile, Options, Pin,
    Placement, Protection, Remap,
};

use super::cpu::{Cpu, queue};
use super::op::{BASE, Hint, Kind, Op, Outcome, PAGE, Player, Prot, file_contents};

/// The outcome of a pin that could have no host address, which the model cannot foresee.
pub(crate) const TOO_SCATTERED: &str = "too scattered";

/// How a `read` or a `write` reaches memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// As the guest's own instructions do: through page tables, with faults.
    Cpu,
    /// As a system call's copy in or out does.
    Kernel,
}

pub(crate) struct Process {
    pub(crate) space: AddressSpace,
    cpu: Cpu,
    /// `setrlimit` is the embedder's, and does not let a process raise its hard limit.
    hard_limit: u64,
}

pub(crate) struct Machine {
    pub(crate) manager: Manager,
    pub(crate) route: Route,
    pub(crate) processes: BTreeMap<u32, Process>,
    pins: BTreeMap<u32, Pin>,
    file: MemoryFile,
    frames: File,
    queues: Vec<Weak<File>>,
}

impl Machine {
    pub(crate) fn new(options: Options, route: Route, platform_fails_every: Option<u32>) -> Self {
        let manager = Manager::new(options).unwrap();
        let file = manager.file().unwrap();
        file.write(0, &file_contents()).unwrap();
        let cpu = Cpu::new(platform_fails_every);
        let first = Process {
            space: manager.address_space(cpu.clone()).unwrap(),
            cpu,
            hard_limit: u64::MAX,
        };
        Self {
            frames: manager
                .frames()
                .unwrap()
                .try_clone_to_owned()
                .unwrap()
                .into(),
            manager,
            route,
            processes: BTreeMap::from([(0, first)]),
            pins: BTreeMap::new(),
            file,
            queues: Vec::new(),
        }
    }

    /// How many drivers' files the manager keeps.
    pub(crate) fn live_queues(&self) -> usize {
        self.queues.iter().filter_map(Weak::upgrade).count()
    }

    fn process(&self, proc: u32) -> Result<&Process, Failure> {
        self.processes
            .get(&proc)
            .ok_or(Failure("no such process".into()))
    }

    fn space(&self, proc: u32) -> Result<&AddressSpace, Failure> {
        Ok(&self.process(proc)?.space)
    }

    fn pin(&self, pin: u32) -> Result<&Pin, Failure> {
        self.pins.get(&pin).ok_or(Failure("no such pin".into()))
    }

    fn access(&self, proc: u32, addr: u64, bytes: &mut [u8], fault: Fault) -> Result<(), Failure> {
        let Process { space, cpu, .. } = self.process(proc)?;
        let done = match (self.route, fault) {
            (Route::Cpu, _) => cpu.access(&self.frames, space, at(addr), bytes, fault),
            (Route::Kernel, Fault::Write) => space.write(at(addr), bytes),
            (Route::Kernel, _) => space.read(at(addr), bytes),
        };
        done.map_err(|error| match error.signal() {
            Some((libc::SIGBUS, address)) => {
                Failure(format!("SIGBUS@{}", address.get().wrapping_sub(BASE)))
            }
            Some((_, address)) => Failure(format!("SIGSEGV@{}", address.get().wrapping_sub(BASE))),
            None => error.into(),
        })
    }

    fn try_play(&mut self, op: Op) -> Result<Outcome, Failure> {
        let filled = |byte, len: u64| vec![byte; len as usize];
        match op {
            Op::Map {
                proc,
                addr,
                len,
                kind,
                prot,
                offset,
            } => {
                let (placement, protection) = (Placement::Fixed(at(addr)), protection(prot));
                let mapping = match kind {
                    Kind::Device => {
                        let file = Arc::new(queue(offset + len + PAGE));
                        self.queues.push(Arc::downgrade(&file));
                        (self.space(proc)?).map_device(placement, len, protection, file, offset)?;
                        return Ok(Outcome::ok());
                    }
                    Kind::Private => Mapping::Private,
                    Kind::Shared => Mapping::Shared,
                    Kind::FilePrivate => Mapping::PrivateFile(&self.file, offset),
                    Kind::FileShared => Mapping::SharedFile(&self.file, offset),
                };
                // Like the flags, an anonymous mapping's offset is the embedder's to check.
                if offset % 4096 != 0 && matches!(kind, Kind::Private | Kind::Shared) {
                    return Ok(Outcome::word("EINVAL"));
                }
                let mapped = self.space(proc)?.map(placement, len, protection, mapping)?;
                assert_eq!(mapped, at(addr));
            }
            Op::Unmap { proc, addr, len } => self.space(proc)?.unmap(at(addr), len)?,
            Op::Protect {
                proc,
                addr,
                len,
                prot,
            } => self.space(proc)?.protect(at(addr), len, protection(prot))?,
            Op::Advise {
                proc,
                addr,
                len,
                advice: hint,
            } => self.space(proc)?.advise(at(addr), len, advice(hint))?,
            Op::Remap {
                proc,
                addr,
                len,
                to,
                new_len,
                keep_old,
            } => {
                let how = match keep_old {
                    _ if to == addr => Remap::InPlace,
                    true => Remap::KeepOld(Some(at(to))),
                    false => Remap::To(at(to)),
                };
                assert_eq!(
                    self.space(proc)?.remap(at(addr), len, new_len, how)?,
                    at(to)
                );
            }
            Op::Write {
                proc,
                addr,
                len,
                byte,
            } => self.access(proc, addr, &mut filled(byte, len), Fault::Write)?,
            Op::Read { proc, addr, len } => {
                let mut bytes = filled(0xee, len);
                self.access(proc, addr, &mut bytes, Fault::Read)?;
                return Ok(Outcome::bytes(&bytes));
            }
            Op::Fork { proc, child } => {
                let parent = self.process(proc)?;
                let cpu = parent.cpu.child();
                let process = Process {
                    space: parent.space.fork(cpu.clone())?,
                    cpu,
                    hard_limit: parent.hard_limit,
                };
                self.processes.insert(child, process);
            }
            Op::Exit { proc } => {
                let cpu = self.process(proc)?.cpu.clone();
                self.processes.remove(&proc);
                assert_eq!(cpu.mapped_pages(), 0, "an exit empties the page tables");
            }
            Op::Pin {
                proc,
                pin,
                addr,
                len,
                access,
            } => {
                let access = if access == Prot::Rw {
                    Access::ReadWrite
                } else {
                    Access::ReadOnly
                };
                let taken = self.space(proc)?.pin(at(addr), len, access)?;
                self.pins.insert(pin, taken);
            }
            Op::Unpin { pin } => drop(self.pins.remove(&pin)),
            Op::DmaWrite {
                pin,
                offset,
                len,
                byte,
            } => self.pin(pin)?.write(offset, &filled(byte, len))?,
            Op::DmaRead { pin, offset, len } => {
                let mut bytes = filled(0xee, len);
                self.pin(pin)?.read(offset, &mut bytes)?;
                assert_same_at_host_address(self.pin(pin)?, offset, &bytes);
                return Ok(Outcome::bytes(&bytes));
            }
            Op::FileWrite { offset, len, byte } => self.file.write(offset, &filled(byte, len))?,
            Op::FileRead { offset, len } => {
                let mut bytes = filled(0xee, len);
                let len = self.file.read(offset, &mut bytes)?;
                return Ok(Outcome::bytes(&bytes[..len]));
            }
            Op::FileResize { len } => self.file.resize(len)?,
            Op::Limit { proc, bytes } => {
                if bytes > self.process(proc)?.hard_limit {
                    return Ok(Outcome::word("EPERM"));
                }
                self.space(proc)?.set_memlock_limit(Some(bytes))?;
                self.processes
                    .entry(proc)
                    .and_modify(|process| process.hard_limit = bytes);
            }
        }
        Ok(Outcome::ok())
    }
}

impl Player for Machine {
    fn play(&mut self, op: Op) -> Outcome {
        self.try_play(op)
            .unwrap_or_else(|stop| Outcome::Word(stop.0))
    }

    fn finish(self) -> Result<(), String> {
        drop((self.processes, self.pins, self.file));
        self.manager.trim().unwrap();
        let (left, blocks) = (
            self.manager.counters().unwrap(),
            self.frames.metadata().unwrap().blocks(),
        );
        match left.allocated_bytes()
            + left.pinned_bytes()
            + left.shared_bytes()
            + left.extents()
            + blocks
        {
            0 => Ok(()),
            _ => Err(format!(
                "leaked: {left:?}, and {blocks} blocks of the memfd"
            )),
        }
    }
}

/// Why a step did not succeed, as a recording would say it.
struct Failure(String);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let name = match error.errno() {
            _ if matches!(error, Error::Limit(Limit::HostMappings)) => TOO_SCATTERED,
            _ if matches!(error, Error::Guard(_)) => panic!("{error}"),
            libc::EACCES => "EACCES",
            libc::EFAULT => "EFAULT",
            libc::EINVAL => "EINVAL",
            libc::ENODEV => "ENODEV",
            libc::ENOMEM => "ENOMEM",
            libc::EPERM => "EPERM",
            _ => return Self(error.to_string()),
        };
        Self(name.into())
    }
}

/// A real driver would read the same.
fn assert_same_at_host_address(pin: &Pin, offset: u64, bytes: &[u8]) {
    let address = pin.host_address().unwrap().addr().get() as u64;
    let (memory, mut found) = (File::open("/proc/self/mem").unwrap(), bytes.to_vec());
    memory.read_exact_at(&mut found, address + offset).unwrap();
    assert!(found == bytes, "the host address shows other bytes");
}

fn at(offset: u64) -> Address {
    Address::new(BASE) + offset
}

fn protection(prot: Prot) -> Protection {
    match prot {
        Prot::None => Protection::NONE,
        Prot::R => Protection::READ,
        Prot::Rw => Protection::READ_WRITE,
    }
}

fn advice(hint: Hint) -> Advice {
    match hint {
        Hint::DontNeed => Advice::DontNeed,
        Hint::Remove => Advice::Remove,
        Hint::DontFork => Advice::DontFork,
        Hint::DoFork => Advice::DoFork,
        Hint::WipeOnFork => Advice::WipeOnFork,
        Hint::KeepOnFork => Advice::KeepOnFork,
        Hint::HugePage => Advice::HugePage,
    }
}
