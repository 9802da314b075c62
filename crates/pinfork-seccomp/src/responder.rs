//! The provider, and what else all channels need in order to answer.

use nix::errno::Errno;
use nix::unistd::Pid;
use pinfork_mm::Evidence;
use pinfork_provider::{Provider, Socket};

use crate::Error;
use crate::pair::Charges;
use crate::procfs::Procfs;

pub(crate) type Hook = Box<dyn FnMut(&Provider, &[u8])>;

pub(crate) struct Responder {
    pub(crate) provider: Provider,
    pub(crate) procfs: Procfs,
    pub(crate) charges: Charges,
    pub(crate) before_request: Hook,
}

impl Responder {
    pub(crate) fn new(provider: Provider) -> Result<Self, Error> {
        if foreign_evidence(&provider).is_some() {
            return Err(Error::WrongSubject);
        }
        Ok(Self {
            provider,
            procfs: Procfs::open()?,
            charges: Charges::default(),
            before_request: Box::new(|_, _| {}),
        })
    }

    pub(crate) fn send(&mut self, socket: &mut Socket, by: Pid, request: &[u8]) -> nix::Result<()> {
        (self.before_request)(&self.provider, request);
        // Whoever holds a clone of the provider can have given it other evidence since.
        if let Some(evidence) = foreign_evidence(&self.provider) {
            evidence.withdraw();
            tracing::warn!("answering COPY_ON_FORK=0: {}", Error::WrongSubject);
        }
        let pid: u32 = self.pid_for_autobind(socket, by);
        socket.send(pid, request, None, 0).map(drop).map_err(errno)
    }

    /// Looking it up is slow, so a socket that has its port gets 0. So does a thread that is gone.
    pub(crate) fn pid_for_autobind(&self, socket: &Socket, thread: Pid) -> u32 {
        match socket.port() {
            None => self.procfs.process_id(thread).unwrap_or(0),
            Some(_) => 0,
        }
    }
}

fn foreign_evidence(provider: &Provider) -> Option<Evidence> {
    let evidence: Evidence = provider.evidence().ok()??;
    (evidence.stands() && !evidence.is_about_host()).then_some(evidence)
}

pub(crate) fn errno(errno: pinfork_provider::Errno) -> Errno {
    Errno::from_raw(errno.raw())
}
