//! As much of `ucma.c` and `cma.c` as confinement depends on.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pinfork_provider::Errno;
use pinfork_uverbs::{CmHost, CmPointer};
use rustix::event::{EventfdFlags, eventfd};

use crate::network::{self, HIDDEN, VISIBLE};
use crate::wire::{self, event, get_u32, put, route};

/// Far from the guest's numbers, so that one that is passed through names nothing.
const FIRST_ID: u32 = 1_000_000;
const EPHEMERAL_PORT: u16 = 40_000;

/// The host's kernel. A clone is the same one.
#[derive(Clone, Default)]
pub struct Linux(Arc<Mutex<Kernel>>);

#[derive(Default)]
struct Kernel {
    files: BTreeMap<RawFd, Arc<OwnedFd>>,
    ids: BTreeMap<u32, Id>,
    /// The id of each group.
    groups: BTreeMap<u32, u32>,
    events: VecDeque<Pending>,
    numbers_given: u32,
    commands: usize,
}

#[derive(Default)]
struct Id {
    file: RawFd,
    uid: u64,
    local: Option<SocketAddr>,
    peer: Option<SocketAddr>,
    device: Option<u32>,
    is_resolving: bool,
    /// What is left of it, if the id listens.
    backlog: Option<u32>,
}

struct Pending {
    owner: u32,
    /// The id, the group or the new id that it names.
    subject: u32,
    uid: u64,
    kind: u32,
    device: Option<u32>,
}

impl Linux {
    fn lock(&self) -> MutexGuard<'_, Kernel> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn open(&self) -> impl CmHost {
        let bell = Arc::new(eventfd(0, EventfdFlags::NONBLOCK).unwrap());
        self.lock().files.insert(bell.as_raw_fd(), bell.clone());
        File(self.clone(), bell)
    }

    /// A peer's request, which is true if a listener had room for it.
    pub fn request(&self, local: SocketAddr, peer: SocketAddr) -> bool {
        let mut kernel = self.lock();
        let Ok(device) = network::device_of(local.ip()) else {
            return false;
        };
        let hears = |id: &Id| {
            let covers = |bound: SocketAddr| bound.ip().is_unspecified() || bound == local;
            id.backlog.is_some_and(|left| left > 0)
                && id
                    .local
                    .is_some_and(|l| l.port() == local.port() && covers(l))
        };
        let Some((&owner, listener)) = kernel.ids.iter_mut().find(|(_, id)| hears(id)) else {
            return false;
        };
        listener.backlog = listener.backlog.map(|left| left - 1);
        let (file, uid) = (listener.file, listener.uid);
        let subject = kernel.add(Id {
            file,
            local: Some(local),
            peer: Some(peer),
            device: Some(device),
            ..Id::default()
        });
        kernel.events.push_back(Pending {
            owner,
            subject,
            uid,
            kind: wire::CONNECT_REQUEST,
            device: Some(device),
        });
        kernel.ring();
        true
    }

    /// Ends every resolution. An id that has no device yet lands on `device`, as the routes have
    /// come to say. With `None` they all fail.
    pub fn finish_resolutions(&self, device: Option<u32>) {
        let mut kernel = self.lock();
        let resolving = kernel.ids.iter().filter(|(_, id)| id.is_resolving);
        for number in resolving.map(|(&number, _)| number).collect::<Vec<_>>() {
            let id = kernel.ids.get_mut(&number).unwrap();
            id.is_resolving = false;
            id.device = id.device.or(device);
            let kind = device.map_or(wire::ADDR_ERROR, |_| wire::ADDR_RESOLVED);
            kernel.raise(number, kind);
        }
        kernel.ring();
    }

    /// Tells each id on `device` that it is being removed.
    pub fn announce_removal(&self, device: u32) {
        let mut kernel = self.lock();
        let on_it = kernel
            .ids
            .iter()
            .filter(|(_, id)| id.device == Some(device));
        for number in on_it.map(|(&number, _)| number).collect::<Vec<_>>() {
            kernel.raise(number, wire::DEVICE_REMOVAL);
        }
        kernel.ring();
    }

    /// The ids and groups that exist, those of unread requests included.
    pub fn objects(&self) -> usize {
        let kernel = self.lock();
        kernel.ids.len() + kernel.groups.len()
    }

    pub fn unread_events(&self) -> usize {
        self.lock().events.len()
    }

    /// How many commands have reached it, but for `GET_EVENT`.
    pub fn commands(&self) -> usize {
        self.lock().commands
    }
}

impl Kernel {
    fn next_number(&mut self) -> u32 {
        self.numbers_given += 1;
        FIRST_ID + self.numbers_given
    }

    fn add(&mut self, id: Id) -> u32 {
        let number = self.next_number();
        self.ids.insert(number, id);
        number
    }

    fn raise(&mut self, number: u32, kind: u32) {
        let id = &self.ids[&number];
        if id.uid != 0 {
            self.events.push_back(Pending {
                owner: number,
                subject: number,
                uid: id.uid,
                kind,
                device: id.device,
            });
        }
    }

    /// Makes each file readable if it has an event, and not otherwise.
    fn ring(&self) {
        for (&file, bell) in &self.files {
            let _ = rustix::io::read(bell, &mut [0; 8]);
            if self.events.iter().any(|e| self.ids[&e.owner].file == file) {
                rustix::io::write(bell, &1_u64.to_ne_bytes()).unwrap();
            }
        }
    }

    fn destroy(&mut self, number: u32) {
        self.ids.remove(&number);
        self.groups.retain(|_, id| *id != number);
        for unread in self.events.iter().filter(|event| event.owner == number) {
            if unread.kind == wire::CONNECT_REQUEST {
                self.ids.remove(&unread.subject);
            }
        }
        self.events.retain(|event| event.owner != number);
    }

    fn run(&mut self, file: RawFd, command: u32, body: &[u8], out: &mut [u8]) -> Result<(), Errno> {
        let layout = wire::layout(command).unwrap();
        let uid = layout.uid.map_or(0, |offset| wire::get_u64(body, offset));
        let number = layout.id.map_or(0, |offset| get_u32(body, offset));
        let address = layout.address.and_then(|at| wire::get_address(body, at));
        match command {
            wire::GET_EVENT => return self.get_event(file, out),
            wire::CREATE_ID => {
                let id = Id {
                    file,
                    uid,
                    ..Id::default()
                };
                put(out, 0, &self.add(id).to_ne_bytes());
                return Ok(());
            }
            wire::LEAVE_MCAST => {
                let id = self.groups.remove(&number).expect("a group that exists");
                assert_eq!(self.ids[&id].file, file);
                self.events.retain(|event| event.subject != number);
                return Ok(());
            }
            _ => {}
        }

        let id = self.ids.get_mut(&number).expect("an id that exists");
        if command == wire::MIGRATE_ID {
            assert_eq!(get_u32(body, wire::MIGRATE_FROM).cast_signed(), id.file);
            assert!(id.backlog.is_none(), "a listener's requests would be lost");
            id.file = file;
        }
        assert_eq!(id.file, file);
        match command {
            wire::MIGRATE_ID => {}
            wire::DESTROY_ID => self.destroy(number),
            wire::QUERY_ROUTE => id.describe(out),
            wire::SET_OPTION => {
                assert_eq!(get_u32(body, wire::OPTION_LEVEL), 0, "a path of its own");
                assert_eq!(get_u32(body, wire::OPTION_LEN) as usize, out.len());
            }
            wire::BIND_IP => id.bind(address.unwrap())?,
            wire::LISTEN => id.listen(get_u32(body, wire::BACKLOG))?,
            wire::RESOLVE_IP => {
                id.resolve(address.unwrap())?;
                if !id.is_resolving {
                    self.raise(number, wire::ADDR_RESOLVED);
                }
            }
            _ => {
                assert_eq!(id.device, Some(VISIBLE), "command {command}");
                self.run_on_device(command, number, uid, address, out);
            }
        }
        Ok(())
    }

    fn run_on_device(
        &mut self,
        command: u32,
        number: u32,
        uid: u64,
        address: Option<SocketAddr>,
        out: &mut [u8],
    ) {
        match command {
            wire::RESOLVE_ROUTE => self.raise(number, wire::ROUTE_RESOLVED),
            wire::ACCEPT if self.ids[&number].uid == 0 => {
                self.ids.get_mut(&number).unwrap().uid = uid;
                self.raise(number, wire::ESTABLISHED);
            }
            wire::JOIN_IP_MCAST => {
                assert!(network::is_allowed_peer((address.unwrap().ip(), 0).into()));
                let group = self.next_number();
                self.groups.insert(group, number);
                put(out, 0, &group.to_ne_bytes());
                self.events.push_back(Pending {
                    owner: number,
                    subject: group,
                    uid,
                    kind: wire::MULTICAST_JOIN,
                    device: Some(VISIBLE),
                });
            }
            _ => {}
        }
    }

    fn get_event(&mut self, file: RawFd, out: &mut [u8]) -> Result<(), Errno> {
        let is_here = |event: &Pending| self.ids[&event.owner].file == file;
        let at = self.events.iter().position(is_here).ok_or(Errno::EAGAIN)?;
        let next = self.events.remove(at).unwrap();
        if next.kind == wire::CONNECT_REQUEST {
            let listener = self.ids.get_mut(&next.owner).unwrap();
            listener.backlog = listener.backlog.map(|left| left + 1);
        }
        put(out, 0, &next.uid.to_ne_bytes());
        put(out, event::ID, &next.subject.to_ne_bytes());
        put(out, event::KIND, &next.kind.to_ne_bytes());
        out[event::IS_OF_HIDDEN_DEVICE] = (next.device == Some(HIDDEN)).into();
        Ok(())
    }
}

impl Id {
    fn describe(&self, out: &mut [u8]) {
        out.fill(0);
        for (offset, address) in [(route::LOCAL, self.local), (route::PEER, self.peer)] {
            if let Some(address) = address {
                wire::put_address(out, offset, address);
            }
        }
        if let Some(index) = self.device {
            out[route::PORT] = 1;
            put(out, route::DEVICE_INDEX, &index.to_ne_bytes());
        }
    }

    fn bind(&mut self, mut address: SocketAddr) -> Result<(), Errno> {
        assert!(network::is_allowed_local(address), "bound {address}");
        if self.local.is_some() {
            return Err(Errno::EINVAL);
        }
        if !network::names_no_device(address.ip()) {
            let device = network::device_of(address.ip())?;
            assert!(device == VISIBLE || address.port() == 0, "took {address}");
            self.device = Some(device);
        }
        if address.port() == 0 {
            address.set_port(EPHEMERAL_PORT);
        }
        self.local = Some(address);
        Ok(())
    }

    fn listen(&mut self, backlog: u32) -> Result<(), Errno> {
        assert!(self.backlog.is_none(), "the backlog would be filled again");
        assert!((1..=wire::MAX_BACKLOG).contains(&backlog));
        assert!(network::is_allowed_local(self.local.unwrap()));
        assert_ne!(self.device, Some(HIDDEN));
        if self.peer.is_some() {
            return Err(Errno::EINVAL);
        }
        self.backlog = Some(backlog);
        Ok(())
    }

    fn resolve(&mut self, peer: SocketAddr) -> Result<(), Errno> {
        assert!(network::is_allowed_peer(peer), "resolved {peer}");
        assert!(self.local.is_some(), "the kernel would choose the source");
        if self.is_resolving {
            return Err(Errno::EINVAL);
        }
        self.peer = Some(peer);
        if network::names_no_device(peer.ip()) {
            self.device.get_or_insert(HIDDEN);
            return Ok(());
        }
        let routed = || network::device_of(network::source_for(peer.ip())?);
        assert_eq!(self.device.map_or_else(routed, Ok), Ok(VISIBLE), "sent ARP");
        self.is_resolving = true;
        Ok(())
    }
}

struct File(Linux, Arc<OwnedFd>);

impl AsFd for File {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.1.as_fd()
    }
}

impl CmHost for File {
    fn write(&self, command: u32, body: &[u8], pointer: Option<CmPointer>) -> Result<(), Errno> {
        let layout = wire::layout(command).expect("an allowed command");
        assert_eq!(body.len(), layout.len);
        assert_eq!(pointer.as_ref().map(|p| p.offset), layout.pointer);
        if let Some(offset) = layout.pointer {
            assert_eq!(wire::get_u64(body, offset), 0, "a guest's pointer");
        }
        let out = pointer.map_or(&mut [][..], |pointer| pointer.buffer);
        assert!(out.len() >= layout.response_len);
        let mut kernel = self.0.lock();
        let result = kernel.run(self.1.as_raw_fd(), command, body, out);
        kernel.commands += usize::from(command != wire::GET_EVENT);
        // Linux too wakes nobody for the events that move with an id.
        if command != wire::MIGRATE_ID {
            kernel.ring();
        }
        result
    }

    fn source_for(&self, peer: SocketAddr) -> Result<SocketAddr, Errno> {
        Ok((network::source_for(peer.ip())?, EPHEMERAL_PORT).into())
    }
}

impl Drop for File {
    fn drop(&mut self) {
        let mut kernel = self.0.lock();
        let file = self.1.as_raw_fd();
        kernel.files.remove(&file);
        let own = kernel.ids.iter().filter(|(_, id)| id.file == file);
        for number in own.map(|(&number, _)| number).collect::<Vec<_>>() {
            kernel.destroy(number);
        }
    }
}
