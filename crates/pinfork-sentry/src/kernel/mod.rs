//! What any kernel has: processes, signals, memory calls, files and sockets. Nothing here is about
//! RDMA, so a reader who is after pinfork can skip this folder.
//!
//! Each guest thread is a [`Task`], which a thread of the sentry runs and serves. A call that has to
//! wait simply blocks that thread. Pipes, sockets and the like are the host's own, and the sentry
//! makes each call on them itself, with arguments that it has copied and checked.
//!
//! The lock of the process table is taken last: nothing else is locked, and no guest memory is
//! touched, while it is held.

pub(crate) mod abi;
mod calls;
mod clocks;
pub(crate) mod errno;
pub(crate) mod file;
pub(crate) mod fs;
pub(crate) mod memory;
mod net;
pub(crate) mod process;
mod signal;
mod supervise;
mod sys;
mod system;
mod task;
mod wait;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::embedding::Embedding;
pub(crate) use supervise::HostSignals;
pub(crate) use task::Task;

/// What the operator has chosen. By default a guest reaches nothing of the host.
#[derive(Clone, Default)]
pub(crate) struct Settings {
    pub(crate) shares_host: bool,
    /// The host's folders that a guest may change, without links.
    pub(crate) writable: Vec<PathBuf>,
    pub(crate) verbose: bool,
}

/// One sandbox's state.
pub(crate) struct Kernel {
    pub(crate) embedding: Embedding,
    pub(crate) settings: Settings,
    table: Mutex<process::Table>,
    futexes: memory::Futexes,
    segments: Mutex<memory::Segments>,
    copies: memory::Copies,
    files: fs::FileSystem,
    locks: file::Locks,
    unix: net::Unix,
    sleepers: wait::Sleepers,
}

impl Kernel {
    pub(crate) fn new(embedding: Embedding, settings: Settings) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            embedding,
            settings,
            table: Mutex::new(process::Table::new()?),
            futexes: memory::Futexes::default(),
            segments: Mutex::default(),
            copies: memory::Copies::default(),
            files: fs::FileSystem::new()?,
            locks: file::Locks::default(),
            unix: net::Unix::new()?,
            sleepers: wait::Sleepers::default(),
        }))
    }
}
