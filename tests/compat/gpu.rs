//! A user of `pinfork-gpu`, which must cope with a machine that has no GPU.

use pinfork_gpu::{
    AfterFork, Buffer, ChildGets, Gpu, MemoryKind, PinError, PinErrorKind, Property, Provenance,
};

fn describe(found: AfterFork) -> (bool, bool) {
    let is_safe_to_save = found.child_gets() == ChildGets::Snapshot;
    (found.parent_and_gpu_agree(), is_safe_to_save)
}

fn use_gpu() -> Result<(), PinError> {
    let gpu: Gpu = Gpu::open(0u32)?.or_host_memory();
    let mut buffer: Buffer = gpu.buffer(4096usize)?;
    let mut found = [0; 5];
    buffer.write(1usize, b"ready")?;
    buffer.read(1usize, &mut found)?;
    assert_eq!((&found, buffer.size()), (b"ready", 4096));
    let (address, provenance): (u64, &Provenance) = (buffer.device_address()?, buffer.provenance());
    assert!(address != 0 && !gpu.name().is_empty());
    assert_eq!(
        provenance.is_degraded(),
        provenance.lost().contains(&Property::DeviceMemory)
    );
    for &kind in MemoryKind::ALL {
        println!("{kind}: {:?}", gpu.examine_fork(kind).map(describe));
    }
    gpu.require(Property::ForcePcie).buffer(1).map(drop)
}

#[test]
fn a_gpu_is_used_or_the_reason_is_given() {
    fn is_shareable<T: Send + Sync + std::fmt::Debug>() {}
    is_shareable::<(Gpu, Buffer, AfterFork)>();
    if let Err(error) = use_gpu() {
        assert!([PinErrorKind::Unavailable, PinErrorKind::Refused].contains(&error.kind()));
    }
    let kinds = [
        MemoryKind::Registered,
        MemoryKind::Allocated,
        MemoryKind::Gdrcopy,
    ];
    assert_eq!(
        kinds.map(MemoryKind::name),
        ["registered", "allocated", "gdrcopy"]
    );
    let outcomes = [ChildGets::Snapshot, ChildGets::Shared, ChildGets::Nothing];
    assert_eq!(
        outcomes.map(ChildGets::name),
        ["snapshot", "shared", "none"]
    );
}
