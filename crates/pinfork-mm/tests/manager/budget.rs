//! The default limit on memory, under real limits of the host's.

use std::process::Command;
use std::{env, fs, thread};

use pinfork_mm::Access;
use pinfork_mm::manager::{Advice, Error, Fault, Limit, Manager, Options, PAGE_SIZE};
use pinfork_testkit::{Need, require, run, vm};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::sys::in_child;
use crate::{byte, process, resident_bytes};

const MIB: u64 = 1 << 20;
/// Set for a test that runs itself in the VM.
const IN_VM: &str = "PINFORK_TEST_IN_VM";

#[test]
fn the_default_fits_the_rlimits_and_a_limit_that_does_not_is_told_which() {
    for (resource, name) in [
        (Resource::As, "RLIMIT_AS"),
        (Resource::Fsize, "RLIMIT_FSIZE"),
    ] {
        in_child((), |()| {
            // Other tests' managers are not mapped in a child, but their threads' heaps are.
            let status = fs::read_to_string("/proc/self/statm").unwrap();
            let mapped: u64 = status.split(' ').next().unwrap().parse().unwrap();
            let bytes = 2 * mapped * PAGE_SIZE + 1024 * MIB;
            let (current, maximum) = (Some(bytes), Some(bytes));
            setrlimit(resource, Rlimit { current, maximum }).unwrap();
            let refusal = Manager::new(Options::default().limit(Limit::Memory, bytes + MIB));
            assert!(refusal.unwrap_err().to_string().contains(name));
            let (manager, space, base) = process(Options::default(), 1);
            space.write(base, &[1]).unwrap();
            assert!(manager.limit(Limit::Memory).unwrap() < bytes);
        });
    }
}

#[test]
fn a_real_host_that_is_short_or_eager_with_huge_pages_costs_nobody_their_life() {
    if env::var_os(IN_VM).is_some() {
        sparse_stores_take_small_pages_where_shmem_is_always_huge();
        return what_does_not_fit_the_cgroup_is_refused();
    }
    require!(Need::Vm);
    let mut boot = vm();
    boot.args(["-n", "0", "env", &format!("{IN_VM}=1")]);
    boot.arg(env::current_exe().unwrap());
    boot.args(["--exact", thread::current().name().unwrap()]);
    assert!(run(&mut boot).success().contains("1 passed"));
}

fn sparse_stores_take_small_pages_where_shmem_is_always_huge() {
    let setting = "/sys/kernel/mm/transparent_hugepage/shmem_enabled";
    fs::write(setting, "always").unwrap();
    let (manager, space, base) = process(Options::default(), 201 * 512);
    let store_all = || {
        for block in 0..200 {
            space.write(base + block * 2 * MIB, &[1]).unwrap();
        }
    };
    store_all();
    let _child = space.fork(()).unwrap();
    store_all();
    assert_eq!(resident_bytes(&manager), 400 * PAGE_SIZE);
    fs::write(setting, "never").unwrap();
}

fn what_does_not_fit_the_cgroup_is_refused() {
    let mount = ["-t", "cgroup2", "none", "/sys/fs/cgroup"];
    if !fs::exists("/sys/fs/cgroup/cgroup.procs").unwrap() {
        run(Command::new("mount").args(mount)).success();
    }
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory").unwrap();
    fs::create_dir("/sys/fs/cgroup/job").unwrap();
    fs::write("/sys/fs/cgroup/job/memory.max", "48M").unwrap();
    fs::write("/sys/fs/cgroup/job/cgroup.procs", "0").unwrap();

    let (manager, space, base) = process(Options::default(), 64 * MIB / PAGE_SIZE);
    assert!(manager.limit(Limit::Memory).unwrap() < 48 * MIB);
    let pin = |len| space.pin(base, len, Access::ReadWrite);
    let fill = |len| {
        for offset in (0..len).step_by(4096) {
            space.write(base + offset, &[1]).unwrap();
        }
    };
    assert_eq!(pin(64 * MIB).unwrap_err().errno(), libc::ENOMEM);
    let held = pin(32 * MIB).unwrap();
    fill(32 * MIB);
    assert_eq!(space.fork(()).unwrap_err().errno(), libc::ENOMEM);
    drop(held);
    (space.advise(base + 16 * MIB, 16 * MIB, Advice::DontNeed)).unwrap();

    // This fork would fit, but for the embedder's own heap.
    let (held, heap) = (pin(16 * MIB).unwrap(), vec![1_u8; 20 << 20]);
    assert!(matches!(space.fork(()), Err(Error::HostMemory)));
    let mut stores = (0..64 * MIB).step_by(4096);
    let refused = stores.find_map(|offset| space.fault(base + offset, Fault::Write).err());
    assert!(matches!(refused, Some(Error::HostMemory)));
    (space.advise(base + 16 * MIB, 48 * MIB, Advice::DontNeed)).unwrap();
    drop(std::hint::black_box(heap));
    assert_eq!(byte(&space.fork(()).unwrap(), base), 1);

    // A child's copy of pages that are still zeros must be there when it stores to them.
    drop(held);
    (space.advise(base, 16 * MIB, Advice::DontNeed)).unwrap();
    let (_held, heap) = (pin(6 * MIB).unwrap(), vec![1_u8; 20 << 20]);
    let children: Vec<_> = std::iter::from_fn(|| space.fork(()).ok()).collect();
    assert!((1..=3).contains(&children.len()), "{}", children.len());
    for child in &children {
        for offset in (0..6 * MIB).step_by(4096) {
            child.write(base + offset, &[1]).unwrap();
        }
    }
    drop(std::hint::black_box(heap));
}
