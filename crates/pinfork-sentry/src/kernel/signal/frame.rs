//! What a handler finds on its stack, as `arch/x86/kernel/signal_64.c` lays it out.

use std::mem::offset_of;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Action, Info, Mask};
use crate::kernel::Task;
use crate::kernel::errno::{Errno, Result, require};
use crate::stub::Registers;

const SS_AUTODISARM: i32 = 1 << 31;
const SA_RESTORER: i32 = 0x0400_0000;
/// What a function may use below its stack pointer.
const RED_ZONE: u64 = 128;
const XSAVE_ALIGNMENT: u64 = 64;
const UC_FP_XSTATE: u64 = 1;

/// Where the kernel describes the rest, in the bytes of an `XSAVE` area that are left to software.
const SOFTWARE_BYTES: usize = 464;
const FP_XSTATE_MAGIC1: u32 = 0x4650_5853;
const FP_XSTATE_MAGIC2: u32 = 0x4650_5845;

/// The trap, direction and resume flags, without which a handler starts.
const CLEARED_FLAGS: u64 = 1 << 8 | 1 << 10 | 1 << 16;

/// `stack_t`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(in crate::kernel) struct AlternateStack {
    start: u64,
    flags: i32,
    padding: i32,
    len: u64,
}

impl AlternateStack {
    pub(in crate::kernel) const DISABLED: Self = Self {
        start: 0,
        flags: 0,
        padding: 0,
        len: 0,
    };

    fn spans(&self, stack_pointer: u64) -> bool {
        stack_pointer > self.start && stack_pointer - self.start <= self.len
    }

    fn holds(&self, stack_pointer: u64) -> bool {
        self.flags & SS_AUTODISARM == 0 && self.spans(stack_pointer)
    }

    /// As a thread with this stack pointer is told of it.
    fn seen_from(self, stack_pointer: u64) -> Self {
        let state = match self.len {
            0 => libc::SS_DISABLE,
            _ if self.holds(stack_pointer) => libc::SS_ONSTACK,
            _ => 0,
        };
        Self {
            flags: self.flags | state,
            ..self
        }
    }
}

/// The general registers, in the order of `struct sigcontext`.
fn general(registers: &mut Registers) -> [&mut u64; 18] {
    #[rustfmt::skip]
    let Registers {
        r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp, rip, eflags, ..
    } = registers;
    [
        r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp, rip, eflags,
    ]
}

/// `struct ucontext`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Context {
    flags: u64,
    link: u64,
    stack: AlternateStack,
    general: [u64; 18],
    /// `cs`, `gs`, `fs` and `ss`.
    segments: u64,
    error: u64,
    trap: u64,
    old_mask: u64,
    fault_address: u64,
    vector_state_at: u64,
    reserved: [u64; 8],
    mask: Mask,
}

/// `struct rt_sigframe`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Frame {
    return_address: u64,
    context: Context,
    info: Info,
}

/// Marks what ptrace gave as a signal frame's `XSAVE` area.
fn describe(state: &mut Vec<u8>) {
    let len = u32::try_from(state.len()).unwrap_or_default();
    state.extend(FP_XSTATE_MAGIC2.as_bytes());
    if let Some(software) = state.get_mut(SOFTWARE_BYTES..SOFTWARE_BYTES + 20) {
        // ptrace has put the set of features first.
        software.copy_within(..8, 8);
        software[..8].copy_from_slice([FP_XSTATE_MAGIC1, len + 4].as_bytes());
        software[16..].copy_from_slice(len.as_bytes());
    }
}

impl Task {
    pub(super) fn enter_handler(
        &mut self,
        info: &Info,
        action: &Action,
        mut vector_state: Vec<u8>,
    ) -> Result<()> {
        require(action.has(SA_RESTORER), Errno::EFAULT)?;
        let (stack, stack_pointer) = (self.alternate_stack, self.registers.rsp);
        let switches =
            action.has(libc::SA_ONSTACK) && stack.len != 0 && !stack.holds(stack_pointer);
        let top = if switches {
            stack.start.wrapping_add(stack.len)
        } else {
            stack_pointer.wrapping_sub(RED_ZONE)
        };
        describe(&mut vector_state);
        let vector_state_at = top.wrapping_sub(vector_state.len() as u64) & !(XSAVE_ALIGNMENT - 1);
        // As after a call, the stack pointer is 8 bytes below a multiple of 16.
        let frame_at =
            (vector_state_at.wrapping_sub(size_of::<Frame>() as u64) & !15).wrapping_sub(8);
        let is_on_alternate_stack = switches || stack.holds(stack_pointer);
        require(
            stack.spans(frame_at) || !is_on_alternate_stack,
            Errno::EFAULT,
        )?;

        let current_mask = self.with_thread(|thread| thread.mask);
        let mask = self.saved_mask.take().unwrap_or(current_mask);
        let is_bad_access = [libc::SIGSEGV, libc::SIGBUS].contains(&info.signal);
        let context = Context {
            flags: UC_FP_XSTATE,
            link: 0,
            stack: stack.seen_from(stack_pointer),
            general: general(&mut self.registers).map(|register| *register),
            segments: self.registers.cs | self.registers.ss << 48,
            error: 0,
            trap: 0,
            old_mask: mask.0,
            fault_address: if is_bad_access { info.source } else { 0 },
            vector_state_at,
            reserved: [0; _],
            mask,
        };
        self.write(vector_state_at, &vector_state[..])?;
        self.write(
            frame_at,
            &Frame {
                return_address: action.restorer,
                context,
                info: *info,
            },
        )?;

        self.cpu
            .set_vector_state(self.resources.memory.stub.initial_vector_state())?;
        self.registers = Registers {
            rip: action.handler,
            rsp: frame_at,
            rdi: info.signal.unsigned_abs().into(),
            rsi: frame_at + offset_of!(Frame, info) as u64,
            rdx: frame_at + offset_of!(Frame, context) as u64,
            rax: 0,
            eflags: self.registers.eflags & !CLEARED_FLAGS,
            ..self.registers
        };
        if stack.flags & SS_AUTODISARM != 0 {
            self.alternate_stack = AlternateStack::DISABLED;
        }
        let itself = if action.has(libc::SA_NODEFER) {
            Mask::EMPTY
        } else {
            Mask::of(&[info.signal])
        };
        self.set_mask(current_mask | Mask(action.mask) | itself);
        Ok(())
    }

    /// `rt_sigreturn`. Its result is the `rax` that the signal interrupted.
    pub(in crate::kernel) fn sigreturn(&mut self) -> Result {
        if self.leave_handler().is_err() {
            self.die_of(libc::SIGSEGV);
        }
        Ok(self.registers.rax)
    }

    fn leave_handler(&mut self) -> Result<()> {
        let context: Context = self.read(self.registers.rsp)?;
        let initial = self.resources.memory.stub.initial_vector_state();
        match context.vector_state_at {
            0 => self.cpu.set_vector_state(initial)?,
            address => self
                .cpu
                .set_vector_state(&self.read_bytes(address, initial.len())?)?,
        }
        // The host keeps the flags that are not the guest's to change.
        for (register, saved) in general(&mut self.registers)
            .into_iter()
            .zip(context.general)
        {
            *register = saved;
        }
        self.set_mask(context.mask);
        // Linux too ignores a stack that it cannot set here.
        let _ = self.set_alternate_stack(context.stack);
        Ok(())
    }

    fn set_alternate_stack(&mut self, new: AlternateStack) -> Result<()> {
        require(
            !self.alternate_stack.holds(self.registers.rsp),
            Errno::EPERM,
        )?;
        self.alternate_stack = match new.flags & !SS_AUTODISARM {
            libc::SS_DISABLE => AlternateStack::DISABLED,
            0 | libc::SS_ONSTACK => {
                require(new.len >= libc::MINSIGSTKSZ as u64, Errno::ENOMEM)?;
                AlternateStack {
                    flags: new.flags & SS_AUTODISARM,
                    padding: 0,
                    ..new
                }
            }
            _ => return Err(Errno::EINVAL),
        };
        Ok(())
    }

    pub(in crate::kernel) fn sigaltstack(&mut self, new_at: u64, old_at: u64) -> Result {
        let old = self.alternate_stack.seen_from(self.registers.rsp);
        if let Some(new) = self.read_if_given(new_at)? {
            self.set_alternate_stack(new)?;
        }
        self.write_if_asked(old_at, &old)
    }
}
