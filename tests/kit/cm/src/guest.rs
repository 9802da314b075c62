//! A process that sends commands as librdmacm does, and checks each answer.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use pinfork_provider::{Errno, GuestMemory};
use pinfork_uverbs::{Addresses, CmFile, Proxy, RdmaCm};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::wire::{self, event, get_u32, put, route};
use crate::{Linux, network};

const PID: u64 = 7;

/// Where a command and its response lie in the guest's memory.
const COMMAND: usize = 1024;
const RESPONSE: usize = 2048;
const MEMORY_LEN: usize = 4096;

/// A process with two open files, whose descriptors are their places in `files`.
pub struct Guest {
    pub linux: Linux,
    pub proxy: Proxy,
    pub rdma_cm: RdmaCm,
    pub files: Vec<CmFile>,
    /// The file that its commands go to.
    pub current: usize,
    /// Whether its commands have their responses sent to an address that is not mapped.
    pub has_bad_pointers: bool,
    pub pid: u64,
    memory: Memory,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    pub uid: u64,
    pub id: u32,
    pub kind: u32,
    pub status: i32,
}

impl Default for Guest {
    fn default() -> Self {
        Self::new(Proxy::new(), network::addresses())
    }
}

impl Guest {
    pub fn new(proxy: Proxy, addresses: Addresses) -> Self {
        let mut guest = Self {
            linux: Linux::default(),
            rdma_cm: RdmaCm::new(&proxy, addresses, network::inventory),
            proxy,
            files: Vec::new(),
            current: 0,
            has_bad_pointers: false,
            pid: PID,
            memory: Memory(RefCell::new([0; MEMORY_LEN])),
        };
        guest.files = vec![guest.open().unwrap(), guest.open().unwrap()];
        guest
    }

    pub fn open(&self) -> Result<CmFile, Errno> {
        self.rdma_cm.open_on(self.linux.open(), PID)
    }

    /// Writes a header with these fields and `body`, and gives what lies where responses go.
    pub fn write(
        &self,
        command: u32,
        (in_len, out_len): (usize, usize),
        body: &[u8],
    ) -> Result<Vec<u8>, Errno> {
        let lengths = [in_len, out_len].map(|len| u16::try_from(len).unwrap().to_ne_bytes());
        let message = [&command.to_ne_bytes(), lengths.as_flattened(), body].concat();
        self.memory.0.borrow_mut().fill(0);
        self.memory.write(COMMAND as u64, &message)?;
        let file_at = |descriptor| {
            let file = usize::try_from(descriptor)
                .ok()
                .and_then(|d| self.files.get(d));
            file.cloned().ok_or(Errno::ENOENT)
        };
        let len = message.len() as u64;
        let file = &self.files[self.current];
        let written = file.write(&self.memory, self.pid, file_at, COMMAND as u64, len)?;
        assert_eq!(written, len);
        let response = self.memory.0.borrow()[RESPONSE..].to_vec();
        check(command, &response);
        Ok(response)
    }

    /// A well-formed body of `command` about `id`, whose other fields are 0.
    pub fn body(&self, command: u32, id: u32) -> Vec<u8> {
        let layout = wire::layout(command).unwrap();
        let mut body = vec![0; layout.len];
        if let Some(offset) = layout.id {
            put(&mut body, offset, &id.to_ne_bytes());
        }
        if let Some(offset) = layout.pointer {
            let address = if self.has_bad_pointers {
                MEMORY_LEN
            } else {
                RESPONSE
            };
            put(&mut body, offset, &(address as u64).to_ne_bytes());
        }
        body
    }

    /// Sends [`body`](Self::body), after `fill` has changed it.
    pub fn send_with(
        &self,
        command: u32,
        id: u32,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Vec<u8>, Errno> {
        let mut body = self.body(command, id);
        fill(&mut body);
        let out_len = wire::layout(command).unwrap().response_len;
        self.write(command, (body.len(), out_len), &body)
    }

    /// Sends a command that needs only an id, and gives the first four bytes of its response.
    pub fn send(&self, command: u32, id: u32) -> Result<u32, Errno> {
        self.ask(command, id, |_| {})
    }

    fn ask(&self, command: u32, id: u32, fill: impl FnOnce(&mut [u8])) -> Result<u32, Errno> {
        Ok(get_u32(&self.send_with(command, id, fill)?, 0))
    }

    pub fn create(&self, uid: u64) -> Result<u32, Errno> {
        self.ask(wire::CREATE_ID, 0, |body| {
            put_uid(wire::CREATE_ID, body, uid);
            put(body, wire::PORT_SPACE, &wire::PORT_SPACE_TCP.to_ne_bytes());
        })
    }

    pub fn bind(&self, id: u32, local: &str) -> Result<(), Errno> {
        let fill = |body: &mut [u8]| put_address(wire::BIND_IP, body, local);
        self.ask(wire::BIND_IP, id, fill).map(drop)
    }

    pub fn listen(&self, id: u32, backlog: u32) -> Result<(), Errno> {
        let fill = |body: &mut [u8]| put(body, wire::BACKLOG, &backlog.to_ne_bytes());
        self.ask(wire::LISTEN, id, fill).map(drop)
    }

    pub fn resolve(&self, id: u32, source: Option<&str>, peer: &str) -> Result<(), Errno> {
        let fill = |body: &mut [u8]| {
            put_address(wire::RESOLVE_IP, body, peer);
            if let Some(source) = source {
                wire::put_address(body, 0, source.parse().unwrap());
            }
        };
        self.ask(wire::RESOLVE_IP, id, fill).map(drop)
    }

    pub fn accept(&self, id: u32, uid: u64) -> Result<(), Errno> {
        let fill = |body: &mut [u8]| {
            put_uid(wire::ACCEPT, body, uid);
            body[wire::HAS_PARAMETERS] = 1;
        };
        self.ask(wire::ACCEPT, id, fill).map(drop)
    }

    pub fn join(&self, id: u32, uid: u64, group: &str) -> Result<u32, Errno> {
        self.ask(wire::JOIN_IP_MCAST, id, |body| {
            put_uid(wire::JOIN_IP_MCAST, body, uid);
            put_address(wire::JOIN_IP_MCAST, body, group);
        })
    }

    /// Moves `id` to the current file, and gives how many of its events were read.
    pub fn migrate(&self, id: u32, from: u32) -> Result<u32, Errno> {
        let fill = |body: &mut [u8]| put(body, wire::MIGRATE_FROM, &from.to_ne_bytes());
        self.ask(wire::MIGRATE_ID, id, fill)
    }

    pub fn set_option(&self, id: u32, level: u32, name: u32, len: u32) -> Result<(), Errno> {
        let fill = |body: &mut [u8]| {
            put(body, wire::OPTION_LEVEL, &level.to_ne_bytes());
            put(body, wire::OPTION_NAME, &name.to_ne_bytes());
            put(body, wire::OPTION_LEN, &len.to_ne_bytes());
        };
        self.ask(wire::SET_OPTION, id, fill).map(drop)
    }

    /// The id's local address and its peer's.
    pub fn addresses(&self, id: u32) -> Result<[Option<SocketAddr>; 2], Errno> {
        let response = self.send_with(wire::QUERY_ROUTE, id, |_| {})?;
        Ok([route::LOCAL, route::PEER].map(|offset| wire::get_address(&response, offset)))
    }

    pub fn next_event(&self) -> Result<Event, Errno> {
        let response = self.send_with(wire::GET_EVENT, 0, |_| {})?;
        Ok(Event {
            uid: wire::get_u64(&response, 0),
            id: get_u32(&response, event::ID),
            kind: get_u32(&response, event::KIND),
            status: get_u32(&response, event::STATUS).cast_signed(),
        })
    }

    /// Whether a sandbox kernel that sleeps on the current file would wake.
    pub fn would_wake(&self) -> bool {
        let file = self.files[self.current].as_fd();
        let mut polled = [PollFd::new(&file, PollFlags::IN)];
        rustix::event::poll(&mut polled, Some(&Timespec::default())).unwrap() == 1
    }

    /// Whether the guest's `poll` finds the current file readable.
    pub fn is_readable(&self) -> bool {
        self.files[self.current].poll() != 0
    }
}

/// No response, however it was asked for, tells of the hidden device.
fn check(command: u32, response: &[u8]) {
    match command {
        wire::GET_EVENT => assert_eq!(response[event::IS_OF_HIDDEN_DEVICE], 0),
        wire::QUERY_ROUTE if response[route::PORT] != 0 => {
            let local = wire::get_address(response, route::LOCAL).map(|local| local.ip());
            assert_ne!(local.map(network::device_of), Some(Ok(network::HIDDEN)));
        }
        _ => {}
    }
}

fn put_uid(command: u32, body: &mut [u8], uid: u64) {
    let offset = wire::layout(command).unwrap().uid.unwrap();
    put(body, offset, &uid.to_ne_bytes());
}

fn put_address(command: u32, body: &mut [u8], address: &str) {
    let offset = wire::layout(command).unwrap().address.unwrap();
    wire::put_address(body, offset, address.parse().unwrap());
}

struct Memory(RefCell<[u8; MEMORY_LEN]>);

fn range(address: u64, len: usize) -> Result<std::ops::Range<usize>, Errno> {
    let start = usize::try_from(address).or(Err(Errno::EFAULT))?;
    let end = start.checked_add(len).filter(|&end| end <= MEMORY_LEN);
    Ok(start..end.ok_or(Errno::EFAULT)?)
}

impl GuestMemory for Memory {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Errno> {
        bytes.copy_from_slice(&self.0.borrow()[range(address, bytes.len())?]);
        Ok(())
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        self.0.borrow_mut()[range(address, bytes.len())?].copy_from_slice(bytes);
        Ok(())
    }
}
