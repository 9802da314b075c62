//! A sandbox kernel with a memory manager of its own, whose guests use the host's RDMA cards.
//!
//! ```console
//! $ cargo run -p pinfork-sandbox --example own_manager -- [--broken-pin] PROGRAM...
//! ```
//!
//! It runs each program in turn. With `--broken-pin` its fork overlooks pins, so they hear 0.
//!
//! | File | What it shows |
//! |---|---|
//! | `manager.rs` | Frames, page tables, copy-on-write, and a pin that fork respects |
//! | `kernel.rs` | That manager as a [`Kernel`](pinfork_sandbox::Kernel), with its experiment |
//! | `process.rs` | A guest's system calls, of which pinfork takes some |
//! | `machine.rs`, `tracee.rs` | ptrace, which stands for whatever runs your guests |
//!
//! It is a lesson, and confines nothing. It runs static programs on x86-64, with one thread and no
//! signals. The manager has all that they `mmap` or `malloc`. Their stack and static data are the
//! host's, and cannot be registered.

mod kernel;
mod machine;
mod manager;
mod process;
mod sys;
mod tracee;

use std::env;
use std::error::Error;
use std::process::Command;

use pinfork_sandbox::{Devices, Sandbox};

use self::kernel::OwnKernel;
use self::machine::Machine;
use self::manager::Manager;

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = env::args_os().skip(1).peekable();
    let has_broken_pin = arguments.next_if_eq("--broken-pin").is_some();

    let manager = Manager::new(has_broken_pin)?;
    let sandbox = Sandbox::new(OwnKernel { manager }, Devices::host()?)?;
    eprintln!("own_manager: {}", sandbox.copy_on_fork());

    for program in arguments {
        let status = Machine::start(&sandbox, Command::new(&program))?.run()?;
        if status != 0 {
            return Err(format!("{} exited with {status}", program.display()).into());
        }
    }
    Ok(())
}
