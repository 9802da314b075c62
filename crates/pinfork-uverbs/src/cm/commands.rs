//! Carrying out each allowed command, with the guest's numbers and pointers replaced.

use pinfork_provider::{Errno, GuestMemory};
use zerocopy::IntoBytes;

use super::CmHost;
use super::abi::{self, command};
use super::allowlist::{Command, allows_id, option_len};
use super::state::{Channel, Group, Id, Subject, host_uid_of, number_of, take_events};
use crate::Limit;

/// The other file of a `MIGRATE_ID`.
pub(super) struct Source<'a> {
    pub(super) host: &'a dyn CmHost,
    pub(super) file: usize,
}

impl Channel<'_> {
    pub(super) fn run(
        &mut self,
        command: Command,
        source: Option<Source>,
        memory: &impl GuestMemory,
    ) -> Result<(), Errno> {
        match command {
            Command::CreateId(request) => self.create_id(&request, memory),
            Command::DestroyId(request) => {
                let id = self.destroy(self.find(request.id)?)?;
                memory.write(request.response, id.events_read.as_bytes())
            }
            Command::BindIp(request) => {
                let address = request.address.parse()?;
                self.bind(self.find(request.id)?, address)
            }
            Command::ResolveIp(request) => {
                let source = request.source.parse_optional()?;
                let peer = request.peer.parse()?;
                self.resolve(self.find(request.id)?, source, peer, request.timeout_ms)
            }
            Command::ResolveRoute(request) => self.resolve_route(request),
            Command::QueryRoute(request, len) => {
                let route = self.locate(self.find(request.id)?)?;
                memory.write(request.response, &route.as_bytes()[..len])
            }
            Command::Connect(mut request) => {
                request.id = self.translate(request.id)?;
                self.host.send(command::CONNECT, request)
            }
            Command::Listen(request) => self.listen(self.find(request.id)?, request.backlog),
            Command::Accept(request) => self.accept(&request),
            Command::Reject(mut request) => {
                request.id = self.translate(request.id)?;
                self.host.send(command::REJECT, request)
            }
            Command::Disconnect(mut request) => {
                request.id = self.translate(request.id)?;
                self.host.send(command::DISCONNECT, request)
            }
            Command::InitQpAttr(request) => {
                let on_host = self.on_device(self.find(request.id)?)?;
                let attributes = self.host.qp_attr(on_host, request.qp_state)?;
                memory.write(request.response, attributes.as_bytes())
            }
            Command::GetEvent(request, len) => self.deliver_event(memory, request.response, len),
            Command::SetOption(request) => self.set_option(&request, memory),
            Command::Notify(mut request) => {
                request.id = self.translate(request.id)?;
                self.host.send(command::NOTIFY, request)
            }
            Command::JoinIpMcast(request) => self.join(&request, memory),
            Command::LeaveMcast(request) => {
                let group = self.leave(request.id as usize)?;
                memory.write(request.response, group.events_read.as_bytes())
            }
            Command::MigrateId(request) => {
                let key = self.migrate(request.id, &source.ok_or(Errno::EINVAL)?)?;
                memory.write(request.response, self.state.ids[key].events_read.as_bytes())
            }
        }
    }

    /// The host's number for the guest's id `number`, which must be on a visible device.
    fn translate(&mut self, number: u32) -> Result<u32, Errno> {
        Ok(self.on_device(self.find(number)?)?.0)
    }

    fn create_id(
        &mut self,
        request: &abi::CreateId,
        memory: &impl GuestMemory,
    ) -> Result<(), Errno> {
        if !allows_id(request) {
            return Err(Errno::EINVAL);
        }
        let charge = self.shared.budget.charge(Limit::ConnectionIds, 1)?;
        let host_uid = host_uid_of(self.state.ids.vacant_key());
        let on_host = self
            .host
            .create(host_uid, request.port_space, request.qp_type)?;
        let id = Id::new(self.file, on_host, request.uid, charge);
        let key = self.state.ids.insert(id);
        // As on Linux, what the guest cannot be told of is undone.
        if let Err(error) = memory.write(request.response, number_of(key).as_bytes()) {
            self.destroy(key)?;
            return Err(error);
        }
        Ok(())
    }

    fn resolve_route(&mut self, mut request: abi::ResolveRoute) -> Result<(), Errno> {
        let key = self.find(request.id)?;
        request.id = self.on_device(key)?.0;
        self.check_unread_resolutions(key)?;
        self.host.send(command::RESOLVE_ROUTE, request)?;
        self.state.ids[key].unread_resolutions += 1;
        Ok(())
    }

    fn accept(&mut self, request: &abi::Accept) -> Result<(), Errno> {
        let key = self.find(request.id)?;
        let body = abi::Accept {
            uid: host_uid_of(key),
            id: self.on_device(key)?.0,
            ..*request
        };
        self.host.send(command::ACCEPT, body)?;
        // Without parameters it is the connecting end's last step, and that has its user id.
        if request.parameters.is_valid != 0 {
            self.state.ids[key].uid = request.uid;
        }
        Ok(())
    }

    fn set_option(&self, request: &abi::SetOption, memory: &impl GuestMemory) -> Result<(), Errno> {
        let on_host = self.on_host(self.find(request.id)?)?;
        let len = option_len(request).ok_or(Errno::ENOSYS)?;
        if request.len as usize != len {
            return Err(Errno::EINVAL);
        }
        let mut value = vec![0; len];
        memory.read(request.value, &mut value)?;
        self.host.set_option(on_host, request, &mut value)
    }

    fn join(&mut self, request: &abi::JoinIpMcast, memory: &impl GuestMemory) -> Result<(), Errno> {
        let address = request.group.parse()?;
        let id = self.find(request.id)?;
        let on_host = self.on_device(id)?;
        self.check_group(address)?;
        let charge = self.shared.budget.charge(Limit::ConnectionIds, 1)?;
        let host_uid = host_uid_of(self.state.groups.vacant_key());
        let key = self.state.groups.insert(Group {
            id,
            on_host: self.host.join(on_host, host_uid, address)?,
            uid: request.uid,
            events_read: 0,
            _charge: charge,
        });
        if let Err(error) = memory.write(request.response, number_of(key).as_bytes()) {
            self.leave(key)?;
            return Err(error);
        }
        Ok(())
    }

    fn leave(&mut self, key: usize) -> Result<Group, Errno> {
        let group = self.state.groups.get(key).ok_or(Errno::ENOENT)?;
        if self.state.ids[group.id].file != self.file {
            return Err(Errno::EINVAL);
        }
        self.host.leave(group.on_host)?;
        self.waiting()
            .retain(|event| event.subject != Subject::Group(key));
        Ok(self.state.groups.remove(key))
    }

    fn migrate(&mut self, number: u32, source: &Source) -> Result<usize, Errno> {
        let key = self.find_in(source.file, number)?;
        let id = &mut self.state.ids[key];
        // Linux would move a listener's unread requests, and leave their ids behind in the old
        // file, where nothing counts them.
        if id.backlog.is_some() {
            return Err(Errno::EBUSY);
        }
        if let Some(on_host) = id.on_host {
            self.host.take(on_host, source.host)?;
        }
        id.file = self.file;
        let unread = take_events(&mut self.state.files[source.file], key);
        self.waiting().extend(unread);
        Ok(key)
    }
}
