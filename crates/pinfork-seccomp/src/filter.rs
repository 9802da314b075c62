//! Compiles the table of traps to classic BPF, and installs it.

use std::mem::offset_of;
use std::os::fd::{AsFd, OwnedFd};
use std::thread;

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
use libc::{seccomp_data, sock_filter};
use nix::errno::Errno;
use nix::sys::prctl;

use crate::trap::{Condition, TRAPS};
use crate::{Error, procfs, sys};

/// `AUDIT_ARCH_*` for the calls that are served. Others, such as i386's, reach the real kernel.
#[cfg(target_arch = "x86_64")]
pub(crate) const NATIVE_ARCH: u32 = 0xc000_003e;
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
pub(crate) const NATIVE_ARCH: u32 = 0xc000_00b7;

/// Puts the calling thread, and all that it starts from now on, under pinfork's filter.
///
/// Returns the listener, which is close-on-exec, for [`Supervisor::add_listener`]. The supervisor
/// must run in a thread or process that is not under the filter. Until it does, calls for
/// NETLINK_RDMA sockets wait, and once it is gone they fail with ENOSYS. So do a few calls on the
/// guest's own sockets that have a [trapped number](crate#descriptors). `sendmsg` is never trapped,
/// so it can always carry the listener to another process.
///
/// Without CAP_SYS_ADMIN this sets `no_new_privs`, as Linux demands.
///
/// [`Supervisor::add_listener`]: crate::Supervisor::add_listener
pub fn install() -> Result<OwnedFd, Error> {
    let program = compile();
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
fn compile() -> Vec<sock_filter> {
    let allow = statement(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW);
    let mut program = vec![
        load(offset_of!(seccomp_data, arch)),
        branch(NATIVE_ARCH, 1, 0),
        allow,
        load(offset_of!(seccomp_data, nr)),
    ];
    for trap in TRAPS {
        let mut block: Vec<_> = trap.rows().into_iter().flat_map(compile_row).collect();
        block.push(allow);
        program.push(branch(narrow(trap.number), 0, block.len()));
        program.append(&mut block);
    }
    program.push(allow);
    program
}

/// Notifies if every condition holds, and otherwise falls off its end.
fn compile_row(row: Vec<Condition>) -> Vec<sock_filter> {
    // Both architectures are little-endian.
    let lower_half = |argument: u8| offset_of!(seccomp_data, args) + 8 * usize::from(argument);
    let mut code = vec![statement(BPF_RET | BPF_K, libc::SECCOMP_RET_USER_NOTIF)];
    // Backwards, so that the distance to the end is known.
    for condition in row.into_iter().rev() {
        let test = match condition {
            Condition::Bits {
                argument,
                mask,
                value,
            } => vec![
                load(lower_half(argument)),
                statement(BPF_ALU | BPF_AND | BPF_K, mask),
                branch(value, 0, code.len()),
            ],
            Condition::NotNull { argument } => vec![
                load(lower_half(argument)),
                branch(0, 0, 2),
                load(lower_half(argument) + 4),
                branch(0, code.len(), 0),
            ],
        };
        code = [test, code].concat();
    }
    code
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
        let edges = &[
            0, 12, 16, 20, 64, 247, 248, 255, 256, 270, 959, 960, 1023, 1984,
        ];
        let high = prop_oneof![Just(0), any::<u64>()];
        (proptest::sample::select(edges), high).prop_map(|(low, high)| high << 32 | low)
    }

    fn should_trap(number: i64, arguments: [u64; 6]) -> bool {
        let [first, second, third, ..] = arguments.map(|argument| argument & 0xffff_ffff);
        let has_trapped_number = first % 256 >= 248 || (960..1024).contains(&first);
        match number {
            libc::SYS_socket | libc::SYS_socketpair => (first, third) == (16, 20),
            libc::SYS_getsockname => has_trapped_number,
            libc::SYS_bind | libc::SYS_connect => has_trapped_number && third == 12,
            libc::SYS_setsockopt | libc::SYS_getsockopt => has_trapped_number && second == 270,
            libc::SYS_recvfrom => has_trapped_number && arguments[5] != 0,
            libc::SYS_recvmsg => has_trapped_number && third & 64 != 0,
            _ => false,
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 8192,
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_program_traps_exactly_what_the_manual_says(
            native in proptest::bool::weighted(0.9),
            number in prop_oneof![0..450i64, proptest::sample::select(TRAPS).prop_map(|t| t.number)],
            args in proptest::array::uniform6(argument()),
        ) {
            const AUDIT_ARCH_I386: u32 = 0x4000_0003;
            let arch = if native { NATIVE_ARCH } else { AUDIT_ARCH_I386 };
            let expected = match native && should_trap(number, args) {
                true => libc::SECCOMP_RET_USER_NOTIF,
                false => libc::SECCOMP_RET_ALLOW,
            };
            prop_assert_eq!(interpret(&compile(), arch, narrow(number), args), expected);
        }
    }
}
