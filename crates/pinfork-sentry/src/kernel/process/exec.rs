//! `execve`, and the start of the first process.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;

use super::limits::Limits;
use super::loader::{Invocation, LoadError, load};
use super::{INIT, NAME_LEN, Place, Process, Resources, Seed};
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::file::{Descriptors, OpenFile};
use crate::kernel::fs::View;
use crate::kernel::signal::{AlternateStack, Mask};
use crate::kernel::{Kernel, Task};
use crate::stub::NewCpu;

/// Of one argument or variable, as on Linux.
const MAX_STRING_LEN: usize = 128 << 10;
/// Of all arguments, or all variables, with their pointers.
const MAX_LIST_LEN: usize = 2 << 20;
const DEFAULT_UMASK: u32 = 0o022;

/// What the first process runs.
pub(crate) struct Launch {
    pub(crate) program: Arc<OpenFile>,
    pub(crate) path: PathBuf,
    pub(crate) arguments: Vec<OsString>,
    pub(crate) environment: Vec<OsString>,
    /// Its descriptors, from 0.
    pub(crate) files: Vec<Arc<OpenFile>>,
    pub(crate) umask: Option<u32>,
    /// Whether its pins reach a driver, so that the host charges them to the sentry.
    pub(crate) pins_on_host: bool,
}

/// A thread's name after it has started the program at `path`.
fn name_of(path: &Path) -> [u8; NAME_LEN] {
    let mut name = [0; NAME_LEN];
    let file_name = path.file_name().unwrap_or_default().as_bytes();
    for (to, from) in name[..NAME_LEN - 1].iter_mut().zip(file_name) {
        *to = *from;
    }
    name
}

impl Kernel {
    /// Starts the first process. The error is a [`LoadError`] if its program is at fault.
    pub(crate) fn launch(self: &Arc<Self>, launch: Launch) -> anyhow::Result<()> {
        let mut view = View::new(self, INIT, "/".into());
        if let Ok(folder) = std::env::current_dir()
            && view.is_folder(&folder)
        {
            view.working_folder = folder;
        }
        let (name, limits) = (name_of(&launch.path), Limits::first(launch.pins_on_host));
        let invocation = Invocation {
            path: launch.path,
            arguments: launch.arguments,
            environment: launch.environment,
        };
        let (memory, registers) = load(&view, launch.program, invocation, &limits)?;
        let place = Place {
            working_folder: view.working_folder,
            umask: launch.umask.unwrap_or(DEFAULT_UMASK),
        };
        let resources = Resources {
            memory: Arc::new(memory),
            descriptors: Arc::new(Descriptors::of(launch.files)),
            place: Arc::new(Mutex::new(place)),
        };
        let mut seed =
            Seed::new(self, resources, registers).context("cannot start a host thread")?;

        let mut table = self.table.lock();
        seed.tid = table.new_id();
        seed.pid = seed.tid;
        table.processes.insert(seed.pid, Process::new(INIT, limits));
        table
            .threads
            .insert(seed.tid, seed.thread(name, Mask::EMPTY));
        drop(table);
        seed.start().context("cannot start a thread")
    }
}

impl Task {
    /// Reads an `argv` or an `envp`.
    fn read_strings(&self, mut address: u64) -> Result<Vec<OsString>> {
        let (mut strings, mut total) = (Vec::new(), 0);
        while let Some(pointer @ 1..) = self.read_if_given::<u64>(address)? {
            let string = self
                .read_string(pointer, MAX_STRING_LEN)?
                .ok_or(Errno::E2BIG)?;
            total += string.len() + 1 + size_of::<u64>();
            require(total <= MAX_LIST_LEN, Errno::E2BIG)?;
            strings.push(string);
            address += size_of::<u64>() as u64;
        }
        Ok(strings)
    }

    /// `execveat`. The new program is loaded beside the old, so a failure leaves that as it was.
    pub(in crate::kernel) fn execve(
        &mut self,
        folder: i32,
        [path, arguments, environment]: [u64; 3],
        flags: i32,
    ) -> Result {
        let path = self.read_path(path)?;
        let view = self.view();
        let program = view.open_executable(&self.find(folder, &path, flags)?)?;
        let name = name_of(&path);
        let invocation = Invocation {
            path,
            arguments: self.read_strings(arguments)?,
            environment: self.read_strings(environment)?,
        };
        let limits = self.with_process(|process| process.limits);
        let (memory, registers) =
            load(&view, program, invocation, &limits).map_err(|error: LoadError| error.errno)?;
        let cpu = NewCpu::new(&memory.stub).map_err(|_| Errno::EAGAIN)?;
        let affinity = self.cpu.affinity(self.cpu.host)?;
        self.cpu.set_affinity(cpu.host, &affinity)?;

        self.end_other_threads()?;
        if Arc::strong_count(&self.resources.memory) > 1 {
            self.clear_tid();
        }
        self.cpu = cpu.attach()?;
        self.resources.memory = Arc::new(memory);
        self.resources.descriptors = Arc::new(self.resources.descriptors.copy());
        self.close_on_exec();
        self.registers = registers;
        self.clear_tid_at = 0;
        self.alternate_stack = AlternateStack::DISABLED;
        self.store_guess = Default::default();

        let mut table = self.kernel.table.lock();
        if let Some(mut thread) = table.threads.remove(&self.tid) {
            (thread.name, thread.host) = (name, self.cpu.host);
            thread.resources = Arc::new(self.resources.downgrade());
            self.tid = self.pid;
            table.threads.insert(self.tid, thread);
        }
        let process = table.process(self.pid);
        process.signals.reset_handlers();
        process.timers.keep_only_the_alarm();
        process.exit_signal = libc::SIGCHLD;
        table.release_vfork_waiter(self.pid);
        Ok(0)
    }

    /// It fails only if this thread has to end itself.
    fn end_other_threads(&self) -> Result<()> {
        loop {
            let mut table = self.kernel.table.lock();
            require(!table.must_end(self.tid), Errno::EINTR)?;
            let mut is_alone = true;
            for (&tid, thread) in &mut table.threads {
                if thread.pid == self.pid && tid != self.tid {
                    thread.must_end = true;
                    thread.bell.interrupt();
                    is_alone = false;
                }
            }
            if is_alone {
                return Ok(());
            }
            drop(table);
            self.bell.listen(&[], None)?;
            self.bell.silence();
        }
    }
}
