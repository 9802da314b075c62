//! All the glue between reverie's system calls and pinfork's sandbox.

use pinfork_sandbox::{Arch, Call, Errno, Outcome};
use reverie::syscalls::{Syscall, SyscallInfo, Sysno};
use reverie::{Error, Guest, Subscription, Tool};

#[derive(Default)]
pub struct Netlink;

#[reverie::tool]
impl Tool for Netlink {
    type GlobalState = ();
    type ThreadState = ();

    fn subscriptions((): &()) -> Subscription {
        let numbers = Arch::NATIVE.numbers().iter();
        numbers.filter_map(|&n| Sysno::new(n as usize)).collect()
    }

    async fn handle_syscall_event<G>(&self, thread: &mut G, syscall: Syscall) -> Result<i64, Error>
    where
        G: Guest<Self>,
    {
        let (sandbox, descriptors) = crate::SHARED.wait();
        let fail = |errno: Errno| reverie::Errno::new(errno.raw());
        let (number, a) = syscall.into_parts();
        let arguments = [a.arg0, a.arg1, a.arg2, a.arg3, a.arg4, a.arg5].map(|a| a as u64);
        let mut call = Call::new(Arch::NATIVE, number as u64, arguments);

        // The host has the address space, so a guest is no more than a way to reach it.
        let guest = sandbox.spawn(thread.tid().as_raw().cast_unsigned());
        let guest = guest.map_err(fail)?;
        let mut task = descriptors.task(thread.pid());
        loop {
            let outcome = guest.syscall(&mut call, &mut task);
            task.show_readiness();
            match outcome {
                Outcome::NotOurs => thread.tail_inject(syscall).await,
                Outcome::Done(result) => return task.finish(thread, result.map_err(fail)?).await,
                Outcome::Wait { timeout, .. } => {
                    if let Err(signal) = task.sleep(thread, timeout).await {
                        return Ok(call.interrupted().or(Err(signal))?.cast_signed());
                    }
                }
            }
        }
    }
}
