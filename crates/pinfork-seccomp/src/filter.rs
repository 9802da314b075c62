//! Compiles the table of traps to classic BPF, and installs it.

use std::mem::offset_of;
use std::os::fd::{AsFd, OwnedFd};
use std::thread;

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
use libc::{seccomp_data, sock_filter};
use nix::errno::Errno;
use nix::sys::prctl;
use rustix::process::{Resource, getrlimit};

use crate::trap::{Condition, IN_WINDOW, TRAPS, Trap, WRITE, is, trap};
use crate::window::Window;
use crate::{Error, procfs, sys};

/// `AUDIT_ARCH_*` for the calls that are served. Others, such as i386's, reach the real kernel.
#[cfg(target_arch = "x86_64")]
pub(crate) const NATIVE_ARCH: u32 = 0xc000_003e;
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
pub(crate) const NATIVE_ARCH: u32 = 0xc000_00b7;

/// Calls in the window that our own filter lets through. libnl makes both for each query, and they
/// would be a fifth of its cost. The supervisor reads the sizes off the pair when it needs them.
const EXCEPTIONS: [Trap; 2] = [
    trap("setsockopt", libc::SYS_setsockopt, SEND_BUFFER),
    trap("setsockopt", libc::SYS_setsockopt, RECEIVE_BUFFER),
];
const SOCKET_LEVEL: Condition = is(1, libc::SOL_SOCKET);
const SEND_BUFFER: &[Condition] = &[IN_WINDOW[0], SOCKET_LEVEL, is(2, libc::SO_SNDBUF)];
const RECEIVE_BUFFER: &[Condition] = &[IN_WINDOW[0], SOCKET_LEVEL, is(2, libc::SO_RCVBUF)];

/// Puts the calling thread, and all that it starts from now on, under pinfork's filter.
///
/// Returns the listener, which is close-on-exec, for [`Supervisor::add_listener`]. The supervisor
/// must run in a thread or process that is not under the filter. Until it does, calls for
/// NETLINK_RDMA sockets wait, and once it is gone they fail with ENOSYS. `sendmsg` on any other
/// socket is never trapped, so it can always carry the listener to another process.
///
/// The filter also traps socket calls on the last 32 descriptor numbers of the hard RLIMIT_NOFILE
/// that the process has now, unless that is below 2,048.
///
/// Without CAP_SYS_ADMIN this sets `no_new_privs`, as Linux demands.
///
/// [`Supervisor::add_listener`]: crate::Supervisor::add_listener
pub fn install() -> Result<OwnedFd, Error> {
    let window = Window::below(getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX));
    let program = compile(window);
    // The filter is no security boundary, so it should not switch on speculation mitigations.
    let basic = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    let attempt = || {
        // From Linux 5.19, a signal can be kept from interrupting a call that is being served.
        let flags = basic | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        match sys::install_filter(&program, flags) {
            Err(Errno::EINVAL) => sys::install_filter(&program, basic),
            result => result,
        }
    };
    let listener = match attempt() {
        Err(Errno::EACCES) => prctl::set_no_new_privs().and_then(|()| attempt()),
        result => result,
    }
    .map_err(refusal)?;

    // Linux 5.0 to 5.8 have listeners but no ADDFD. Later ones fault this request's descriptor.
    let impossible = libc::seccomp_notif_addfd {
        id: 0,
        flags: 0,
        srcfd: u32::MAX,
        newfd: 0,
        newfd_flags: 0,
    };
    if let Err(Errno::EINVAL | Errno::ENOTTY) = sys::add_fd(listener.as_fd(), &impossible) {
        return Err(Error::Unsupported);
    }
    (window.mark(listener.as_fd())).map_err(Error::doing("mark the listener"))?;
    Ok(listener)
}

/// Why the `seccomp` call failed.
pub(crate) fn refusal(errno: Errno) -> Error {
    match errno {
        Errno::EBUSY => Error::ListenerInUse,
        Errno::EINVAL | Errno::ENOSYS | Errno::EOPNOTSUPP => Error::Unsupported,
        _ => Error::doing("install a seccomp filter; an outer one may forbid it")(errno),
    }
}

/// Finds out whether guests can be served here, by installing the filter on a throwaway thread.
pub fn probe() -> Result<(), Error> {
    let failed = |source| Error::System {
        action: "try the filter on a thread",
        source,
    };
    let trial = thread::Builder::new().spawn(install).map_err(failed)?;
    trial
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    procfs::Procfs::open().map(drop)
}

/// Calls with no row are allowed on their number alone, so that Linux caches the verdict and
/// never runs the program for them.
fn compile(window: Window) -> Vec<sock_filter> {
    let traps = [&[WRITE], TRAPS].concat();
    let allow = statement(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW);
    let mut program = vec![
        load(offset_of!(seccomp_data, arch)),
        branch(NATIVE_ARCH, 1, 0),
        allow,
        load(offset_of!(seccomp_data, nr)),
    ];
    for rows in traps.chunk_by(|a, b| a.number == b.number) {
        let exceptions = EXCEPTIONS.iter().filter(|row| row.number == rows[0].number);
        let exceptions = exceptions.map(|row| compile_row(row, window, libc::SECCOMP_RET_ALLOW));
        let notify = |row| compile_row(row, window, libc::SECCOMP_RET_USER_NOTIF);
        let mut block: Vec<_> = exceptions
            .chain(rows.iter().map(notify))
            .flatten()
            .collect();
        block.push(allow);
        program.push(branch(narrow(rows[0].number), 0, block.len()));
        program.append(&mut block);
    }
    program.push(allow);
    program
}

/// Returns `action` if every condition holds, and otherwise falls off its end.
fn compile_row(trap: &Trap, window: Window, action: u32) -> Vec<sock_filter> {
    let mut code = Vec::new();
    for (done, condition) in trap.when.iter().enumerate() {
        let left = trap.when.len() - done - 1;
        code.extend([
            // Both architectures are little-endian, so this is the argument's lower half.
            load(offset_of!(seccomp_data, args) + 8 * usize::from(condition.argument)),
            statement(BPF_ALU | BPF_AND | BPF_K, condition.mask),
            branch(value(condition, window), 0, 3 * left + 1),
        ]);
    }
    code.push(statement(BPF_RET | BPF_K, action));
    code
}

/// The table is written for a profile's window.
fn value(condition: &Condition, window: Window) -> u32 {
    match IN_WINDOW.contains(condition) {
        true => window.numbers().start.cast_unsigned(),
        false => condition.value,
    }
}

fn load(offset: usize) -> sock_filter {
    statement(BPF_LD | BPF_W | BPF_ABS, narrow(offset))
}

fn branch(value: u32, skip_if_equal: usize, skip_otherwise: usize) -> sock_filter {
    sock_filter {
        jt: narrow(skip_if_equal),
        jf: narrow(skip_otherwise),
        ..statement(BPF_JMP | BPF_JEQ | BPF_K, value)
    }
}

fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter {
        code: narrow(code),
        jt: 0,
        jf: 0,
        k,
    }
}

fn narrow<T: TryInto<U>, U>(value: T) -> U {
    let narrowed: Option<U> = value.try_into().ok();
    narrowed.expect("the table of traps is constant, and small enough for BPF's fields")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn interpret(program: &[sock_filter], arch: u32, number: u32, args: [u64; 6]) -> u32 {
        let mut data = [number.to_le_bytes(), arch.to_le_bytes(), [0; 4], [0; 4]].concat();
        data.extend(args.iter().flat_map(|arg| arg.to_le_bytes()));
        let (mut at, mut register) = (0, 0);
        loop {
            let sock_filter { code, jt, jf, k } = program[at];
            at += 1;
            match u32::from(code) & 7 {
                BPF_LD => register = u32::from_le_bytes(*data[k as usize..].first_chunk().unwrap()),
                BPF_ALU => register &= k,
                BPF_JMP => at += usize::from(if register == k { jt } else { jf }),
                _ => return k,
            }
        }
    }

    fn argument() -> impl Strategy<Value = u64> {
        let low = proptest::sample::select(&[
            0,
            1,
            7,
            8,
            3,
            16,
            20,
            992,
            4063,
            4064,
            4095,
            4096,
            0xf_ffff,
            0x3fff_ffff,
            1 << 30,
            0x7fff_ffff,
            0x8000_0000,
            0xffff_ffff,
        ]);
        (low, prop_oneof![Just(0), any::<u64>()]).prop_map(|(low, high)| high << 32 | low)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 4096,
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_program_traps_exactly_what_the_table_says(
            native in proptest::bool::weighted(0.9),
            number in prop_oneof![0..450i64, proptest::sample::select(TRAPS).prop_map(|t| t.number)],
            args in proptest::array::uniform6(argument()),
        ) {
            let rows = TRAPS.iter().chain([&WRITE]);
            let [fd, level, name, ..] = args.map(|argument| argument & 0xffff_ffff);
            let sizes_a_buffer = number == libc::SYS_setsockopt
                && matches!((fd, level, name), (4064..4096, 1, 7 | 8));
            let trapped = native && !sizes_a_buffer && rows.filter(|t| t.number == number).any(|t| {
                t.when.iter().all(|c| {
                    let argument = args[usize::from(c.argument)];
                    match t.when == IN_WINDOW {
                        true => (4064..4096).contains(&(argument & 0xffff_ffff)),
                        false => argument & u64::from(c.mask) == u64::from(c.value),
                    }
                })
            });
            let arch = if native { NATIVE_ARCH } else { 0x4000_0003 };
            let action = interpret(&compile(Window::below(4096)), arch, narrow(number), args);
            let expected = [libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_USER_NOTIF];
            prop_assert_eq!(action, expected[usize::from(trapped)]);
        }
    }
}
