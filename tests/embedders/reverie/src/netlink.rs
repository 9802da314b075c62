//! All the glue between reverie's system calls and pinfork's sockets.

use std::cell::RefCell;

use pinfork_provider::syscall::{Arch, Call, Outcome};
use pinfork_provider::{Errno, GuestMemory};
use reverie::syscalls::{Addr, AddrMut, MemoryAccess, Syscall, SyscallInfo, Sysno};
use reverie::{Error, Guest, Subscription, Tool};

struct Memory<M>(RefCell<M>);

impl<M: MemoryAccess> GuestMemory for Memory<M> {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Errno> {
        let from = Addr::from_raw(address as usize).ok_or(Errno::EFAULT)?;
        (self.0.borrow().read_exact_with_user_access(from, bytes)).or(Err(Errno::EFAULT))
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        let to = AddrMut::from_raw(address as usize).ok_or(Errno::EFAULT)?;
        let all = self.0.borrow_mut().write_with_user_access(to, bytes) == Ok(bytes.len());
        all.then_some(()).ok_or(Errno::EFAULT)
    }
}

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

    async fn handle_syscall_event<G>(&self, guest: &mut G, syscall: Syscall) -> Result<i64, Error>
    where
        G: Guest<Self>,
    {
        let (provider, devices, sockets) = crate::SANDBOX.wait();
        let fail = |errno: Errno| reverie::Errno::new(errno.raw());
        let (number, a) = syscall.into_parts();
        let arguments = [a.arg0, a.arg1, a.arg2, a.arg3, a.arg4, a.arg5].map(|a| a as u64);
        let Some(mut call) = Call::decode(Arch::NATIVE, number as u64, arguments) else {
            guest.tail_inject(syscall).await
        };
        let Some(number) = call.descriptor() else {
            let socket = provider.open(&call).map_err(fail)?;
            let file = sockets.open(guest, socket, call.closes_on_exec()).await?;
            (file.lock().set_waker(file.waker())).map_err(|error| fail(error.into()))?;
            return Ok(file.number.into());
        };
        let Some(file) = sockets.get(guest.pid(), number) else {
            guest.tail_inject(syscall).await
        };
        let pid = guest.pid().as_raw().cast_unsigned();
        let refresh = |request: &[u8]| devices.lock().unwrap().refresh(provider, request);
        loop {
            let memory = Memory(guest.memory().into());
            let outcome = file.lock().call_with(&mut call, pid, &memory, refresh);
            file.show(|| file.lock().poll());
            match outcome {
                Outcome::Done { result, .. } => return Ok(result.map_err(fail)?.cast_signed()),
                Outcome::Wait { timeout, .. } => match file.sleep(guest, timeout).await {
                    Ok(elapsed) => call.waited(elapsed),
                    Err(signal) => return Ok(call.interrupted().or(Err(signal))?.cast_signed()),
                },
            }
        }
    }
}
