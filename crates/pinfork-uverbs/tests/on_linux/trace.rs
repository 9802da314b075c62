//! The kernel's pins, seen by kprobes, and the proxy's, marked in the same trace and so in order.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use pinfork_mm::Access;
use pinfork_mm::manager::{
    Address, AddressSpace, Manager, Mapping, Options, Placement, Protection,
};
use pinfork_provider::{Errno, GuestMemory};
use pinfork_testkit::run;
use pinfork_uverbs::{PinMemory, Pinned};

const TRACING: &str = "/sys/kernel/tracing";

fn write(file: &str, text: &str) -> std::io::Result<()> {
    fs::write(Path::new(TRACING).join(file), text)
}

/// Starts an empty trace.
pub(crate) fn start() {
    if !Path::new(TRACING).join("trace").exists() {
        run(Command::new("mount").args(["-t", "tracefs", "tracing", TRACING])).success();
        let probe = |function| {
            let probes = format!(
                "p:kernel_pins {function} address=%si:u64 len=%dx:u64\n\
                 r:kernel_pinned {function} umem=$retval:u64\n\
                 p:kernel_unpins ib_umem_release umem=%di:u64\n"
            );
            write("kprobe_events", &probes)
        };
        // Linux 7.2 has the second.
        (probe("ib_umem_get").or_else(|_| probe("__ib_umem_get_va"))).unwrap();
        write("events/kprobes/enable", "1").unwrap();
    }
    write("trace", "").unwrap();
}

/// Panics unless the trace passes [`replay`]. Returns how many pins the kernel took.
pub(crate) fn check() -> usize {
    let trace = fs::read_to_string(Path::new(TRACING).join("trace")).unwrap();
    replay(&trace).unwrap_or_else(|fault| panic!("{fault}\n{trace}"))
}

/// Each of the kernel's pins must lie under one of the proxy's, of the same address and length,
/// from its start to its end. Neither side may have any left. Returns how many the kernel took.
fn replay(trace: &str) -> Result<usize, String> {
    let (mut proxys, mut kernels) = (Vec::new(), BTreeMap::new());
    let (mut asked, mut count) = ((0, 0), 0);
    for line in trace.lines() {
        let field = |name: &str| -> u64 {
            let value = line.split(' ').find_map(|word| word.strip_prefix(name));
            value.unwrap().parse().unwrap()
        };
        let extent = || (field("address="), field("len="));
        if line.contains("proxy_pins:") {
            proxys.push(extent());
        } else if line.contains("proxy_unpins:") {
            let index = proxys.iter().position(|&pin| pin == extent());
            proxys.swap_remove(index.unwrap());
        } else if line.contains("kernel_pins:") {
            asked = extent();
        } else if line.contains("kernel_pinned:") {
            kernels.insert(field("umem="), asked);
            count += 1;
        } else if line.contains("kernel_unpins:") {
            kernels.remove(&field("umem="));
        }
        if let Some(pin) = kernels.values().find(|pin| !proxys.contains(pin)) {
            return Err(format!("only the kernel has {pin:?}, after {line}"));
        }
    }
    if !proxys.is_empty() {
        return Err(format!("the proxy is left with {proxys:?}"));
    }
    Ok(count)
}

#[test]
fn replay_rejects_a_pin_that_is_short_released_early_or_leaked() {
    let pins = "proxy_pins: address=4096 len=64\n";
    let unpins = "proxy_unpins: address=4096 len=64\n";
    let kernel_pins = "kernel_pins: address=4096 len=64\nkernel_pinned: umem=7\n";
    let kernel_unpins = "kernel_unpins: umem=7\n";
    let longer = &*kernel_pins.replace("64", "65");
    assert_eq!(
        replay(&[pins, kernel_pins, kernel_unpins, unpins].concat()),
        Ok(1)
    );
    for trace in [
        [pins, longer, kernel_unpins, unpins],
        [pins, kernel_pins, unpins, kernel_unpins],
        [pins, kernel_pins, kernel_unpins, ""],
    ] {
        assert!(replay(&trace.concat()).is_err(), "{trace:?}");
    }
}

/// A guest on pinfork's manager, whose pins are marked in the trace.
pub(crate) struct TracedMemory(AddressSpace);

impl TracedMemory {
    pub(crate) fn new() -> Self {
        Self(
            Manager::new(Options::default())
                .unwrap()
                .address_space(())
                .unwrap(),
        )
    }

    pub(crate) fn allocate(&self, len: u64) -> u64 {
        let mapped = self.0.map(
            Placement::Anywhere,
            len,
            Protection::READ_WRITE,
            Mapping::Private,
        );
        mapped.unwrap().get()
    }
}

impl GuestMemory for TracedMemory {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Errno> {
        GuestMemory::read(&self.0, address, bytes)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        GuestMemory::write(&self.0, address, bytes)
    }
}

impl PinMemory for TracedMemory {
    fn pin(&self, address: u64, len: u64, access: Access) -> Result<Pinned, Errno> {
        let pin = self.0.pin(Address::new(address), len, access)?;
        let extent = format!("address={} len={len}", pin.host_address()?.addr());
        write("trace_marker", &format!("proxy_pins: {extent}")).unwrap();
        Ok(crate::sys::pinned(pin, len, access, MarkOnRelease(extent)))
    }
}

struct MarkOnRelease(String);

impl Drop for MarkOnRelease {
    fn drop(&mut self) {
        write("trace_marker", &format!("proxy_unpins: {}", self.0)).unwrap();
    }
}
