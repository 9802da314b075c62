//! A threaded program that forks with the provider, the manager and host pins inside it.

use std::process::{self, Command};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Barrier, Mutex};
use std::time::Duration;
use std::{env, fs, panic, thread};

use pinfork_mm::Access;
use pinfork_mm::Identity;
use pinfork_mm::host::{self, PinSources};
use pinfork_mm::manager::{
    Address, AddressSpace, Error, Manager, Mapping, Mirror, Options, Placement, Protection,
};
use pinfork_nldev::{AttributeId, Command as Request, Header, Messages, Writer};
use pinfork_provider::Sender;
use pinfork_provider::{Errno, Inventory, Provider};
use pinfork_testkit::run;

use crate::doctor::has_io_uring;

const FORKS: usize = 1000;

/// Everything that a sandbox kernel would hold.
struct Sandbox {
    sources: PinSources,
    manager: Manager,
    space: AddressSpace,
    provider: Provider,
}

impl Sandbox {
    fn new() -> Self {
        let manager = Manager::new(Options::default()).unwrap();
        Self {
            sources: PinSources::default(),
            space: manager.address_space(()).unwrap(),
            manager,
            provider: Provider::new(&Identity::HOST, Inventory::no_devices()),
        }
    }

    fn query(&self) -> Result<u8, Errno> {
        let mut socket = self.provider.socket(3)?;
        let (mut request, mut reply) = (Vec::new(), [0; 256]);
        Writer::message(
            &mut request,
            Header::request(Request::SYS_GET, 0, 1),
            |_| {},
        )
        .unwrap();
        socket.send(Sender::new(1, &Identity::HOST), &request, None, 0)?;
        let len = socket.receive(&mut reply, 0)?.copied();
        let attributes = Messages::new(&reply[..len]).next().unwrap().attributes();
        Ok(attributes
            .get(AttributeId::SYS_COPY_ON_FORK)
            .and_then(|a| a.as_u8())
            .unwrap())
    }

    fn register(&self) -> Result<(Address, Mirror), Error> {
        let space = &self.space;
        let at = space.map(
            Placement::Anywhere,
            8192,
            Protection::READ_WRITE,
            Mapping::Private,
        )?;
        Ok((
            at,
            Mirror::new(space.pin(at, 8192, Access::ReadWrite)?, &self.sources)?,
        ))
    }

    /// Checks that device and guest share the buffer's frames, in both directions.
    fn exchange(&self, (at, mirror): &mut (Address, Mirror), number: usize) {
        let mut found = [0; size_of::<usize>()];
        self.space.write(*at, &number.to_ne_bytes()).unwrap();
        mirror.read(0, &mut found).unwrap();
        assert_eq!(found, number.to_ne_bytes());
        mirror.write(0, &(!number).to_ne_bytes()).unwrap();
        self.space.read(*at, &mut found).unwrap();
        assert_eq!(found, (!number).to_ne_bytes());
    }

    fn pin_and_fork_a_guest(&self, number: usize) {
        let mut buffer = self.register().unwrap();
        let _guest = self.space.fork(()).unwrap();
        self.exchange(&mut buffer, number);
        self.space.unmap(buffer.0, 8192).unwrap();
    }
}

/// What each child does. A panic fails it.
fn misuse_and_start_afresh(inherited: &Sandbox, mut mirror: Mirror) {
    assert!(matches!(
        mirror.write(0, b"from the child"),
        Err(Error::Inherited)
    ));
    assert!(matches!(inherited.register(), Err(Error::Inherited)));
    assert!(matches!(
        inherited.manager.counters(),
        Err(Error::Inherited)
    ));
    let verdict = host::confirm(&inherited.sources).verdict().to_string();
    assert!(verdict.contains("start afresh"), "{verdict}");
    // The provider is plain memory, so its copy may serve or refuse, but must return.
    let _ = inherited.query();
    drop(mirror);

    let fresh = Sandbox::new();
    fresh.pin_and_fork_a_guest(7);
    assert_eq!(fresh.query(), Ok(0));
}

fn fork_while_serving_and_pinning() {
    let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
    let inheritable = || run(Command::new("ls").arg("/proc/self/fd")).success();
    let (inheritable_before, sandbox) = (inheritable(), Sandbox::new());
    let evidence = host::confirm(&sandbox.sources)
        .verdict()
        .evidence()
        .cloned()
        .unwrap();
    sandbox.provider.set_evidence(evidence).unwrap();
    let mut kept = Some(sandbox.register().unwrap());
    let descriptors_before = descriptors();
    assert_eq!(inheritable(), inheritable_before);

    let serve = |number: usize| {
        assert_eq!(sandbox.query(), Ok(1));
        if number.is_multiple_of(8) {
            sandbox
                .provider
                .set_inventory(Inventory::no_devices())
                .unwrap();
        }
    };
    let work: [&(dyn Fn(usize) + Sync); 2] = [&serve, &|n| sandbox.pin_and_fork_a_guest(n)];
    // The "before": each worker also holds a lock of the kind that hangs a library's children.
    let (plain_locks, mut would_have_hung) = ([(); 2].map(Mutex::new), [0; 2]);
    // Workers rest while a child runs, or they would take most of a small machine from it.
    let (forking, started) = (AtomicBool::new(false), Barrier::new(3));
    thread::scope(|scope| {
        for (work, lock) in work.iter().zip(&plain_locks) {
            scope.spawn(|| {
                let mut numbers = 0..;
                for _ in 0..FORKS {
                    started.wait();
                    while forking.load(Ordering::Relaxed) {
                        let _held = lock.lock().unwrap();
                        work(numbers.next().unwrap());
                    }
                    started.wait();
                }
            });
        }
        for number in 0..FORKS {
            forking.store(true, Ordering::Relaxed);
            started.wait();
            // Not a wait for anything: it moves the fork about within the workers' rounds.
            thread::sleep(Duration::from_micros(number as u64 % 500));
            let child = sys::fork(|| {
                misuse_and_start_afresh(&sandbox, kept.take().unwrap().1);
                let held = plain_locks.each_ref().map(|lock| lock.try_lock().is_err());
                i32::from(held[0]) | i32::from(held[1]) << 1
            });
            forking.store(false, Ordering::Relaxed);
            started.wait();
            let status = sys::wait(child);
            assert!(matches!(status, Some(0..4)), "child {number}: {status:?}");
            for (bit, count) in would_have_hung.iter_mut().enumerate() {
                *count += status.unwrap() >> bit & 1;
            }
            sandbox.exchange(kept.as_mut().unwrap(), number);
        }
    });
    println!("forks that caught each worker at work: {would_have_hung:?}");
    assert!(!would_have_hung.contains(&0), "{would_have_hung:?}");
    assert_eq!(descriptors(), descriptors_before);
    assert_eq!(sandbox.manager.counters().unwrap().pinned_bytes(), 8192);
}

#[test]
fn a_thousand_forks_hang_nothing_leak_nothing_and_leave_the_pins_intact() {
    // Descriptors can be counted only in a process where no other test runs.
    const MARK: &str = "PINFORK_TEST_IS_ALONE";
    if env::var_os(MARK).is_some() {
        // A panic on any thread ends the process, since the others would wait for it forever.
        panic::set_hook(Box::new(|panic| {
            eprintln!("{panic}");
            process::exit(101);
        }));
        fork_while_serving_and_pinning();
    } else if has_io_uring() {
        let mut again = Command::new(env::current_exe().unwrap());
        again.args(["--nocapture", "--exact", thread::current().name().unwrap()]);
        assert!(run(again.env(MARK, "1")).success().contains("1 passed"));
    }
}

#[allow(unsafe_code)]
mod sys {
    /// Forks a child that exits with the result of `work`, or is killed if it hangs.
    pub(super) fn fork(work: impl FnOnce() -> i32) -> libc::pid_t {
        // SAFETY: glibc keeps its allocator usable in the child, which never returns from here.
        let pid = unsafe { libc::fork() };
        assert!(pid >= 0);
        if pid == 0 {
            // SAFETY: neither call takes a pointer.
            unsafe {
                libc::alarm(60);
                libc::_exit(work());
            }
        }
        pid
    }

    /// The child's exit status, or `None` if it was killed.
    pub(super) fn wait(pid: libc::pid_t) -> Option<i32> {
        let mut status = 0;
        // SAFETY: `status` is valid for writing.
        assert_eq!(unsafe { libc::waitpid(pid, &mut status, 0) }, pid);
        libc::WIFEXITED(status).then(|| libc::WEXITSTATUS(status))
    }
}
