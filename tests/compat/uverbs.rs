//! `pinfork_uverbs`, as an outside program uses it. Leave this file unchanged.

use std::io::{Stdin, stdin};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use pinfork_mm::Access;
use pinfork_mm::manager::{Manager, Options};
use pinfork_provider::{CharDevice, Errno, GuestMemory};
use pinfork_uverbs::{
    DeviceFile, EventFile, Host, Limit, PinMemory, Pinned, Process, Proxy, Unsupported,
};

const VERBS_IOCTL: u32 = 0xc018_1b01;

/// A driver whose device is gone.
struct Gone(Stdin);

impl AsFd for Gone {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[allow(unsafe_code)]
mod sys {
    use super::{Access, Errno, Gone, Host, NonNull, Pinned};

    // SAFETY: it touches nothing, and always fails.
    unsafe impl Host for Gone {
        unsafe fn ioctl(&self, _request: &mut [u8]) -> Result<(), Errno> {
            Err(Errno::EIO)
        }
    }

    pub(super) fn leaked_page() -> Pinned {
        let bytes: NonNull<[u8]> = NonNull::from(vec![0u8; 4096].leak());
        // SAFETY: the bytes are never freed or referred to again.
        unsafe { Pinned::new(bytes, Access::ReadOnly, ()) }
    }
}

/// An embedder's own memory, which holds a REG_MR command at address 0.
struct OwnMemory(Vec<u8>);

impl GuestMemory for OwnMemory {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Errno> {
        let start = usize::try_from(address).or(Err(Errno::EFAULT))?;
        bytes.copy_from_slice(
            self.0
                .get(start..start + bytes.len())
                .ok_or(Errno::EFAULT)?,
        );
        Ok(())
    }

    fn write(&self, _: u64, _: &[u8]) -> Result<(), Errno> {
        Err(Errno::EFAULT)
    }
}

impl PinMemory for OwnMemory {
    fn pin(&self, address: u64, len: u64, access: Access) -> Result<Pinned, Errno> {
        assert_eq!((address, len, access), (4096, 100, Access::ReadOnly));
        Ok(sys::leaked_page())
    }
}

struct Descriptors(Option<EventFile>);

impl Process for Descriptors {
    fn id(&self) -> u64 {
        1
    }

    fn install(&mut self, file: EventFile) -> Result<i32, Errno> {
        self.0 = Some(file);
        Ok(3)
    }

    fn event_file(&self, descriptor: i32) -> Option<EventFile> {
        self.0.clone().filter(|_| descriptor == 3)
    }

    fn close(&mut self, _descriptor: i32) {
        self.0 = None;
    }
}

fn shareable<T: Send + Sync + std::fmt::Debug>(value: T) -> T {
    value
}

fn read_event(file: &EventFile, memory: &OwnMemory) -> Result<(i16, u64), Errno> {
    let _to_wait_on: BorrowedFd<'_> = shareable(file).as_fd();
    Ok((file.poll()?, file.read(memory, 0, 16)?))
}

#[test]
fn an_embedder_serves_a_device() -> Result<(), Box<dyn std::error::Error>> {
    use Limit::{Files, Objects, PinnedBytes, RequestBytes};
    let mut proxy: Proxy = shareable(Proxy::new().with_efa());
    for limit in [Files, Objects, PinnedBytes, RequestBytes] {
        proxy = proxy.with_limit(limit, 4096);
    }
    let mut process = Descriptors(None);

    let other = CharDevice::new("uverbs0", 231, 192, 1).with_driver_id(4);
    let why: Unsupported = shareable(Proxy::default().supports(&other).unwrap_err());
    assert!(why.to_string().contains("cxgb4"));
    assert_eq!(proxy.open(&other, &process).err(), Some(Errno::EOPNOTSUPP));

    let rxe = CharDevice::new("uverbs0", 231, 192, 2).with_driver_id(14);
    proxy.supports(&rxe)?;
    let file: DeviceFile = shareable(proxy.open_on(Gone(stdin()), &rxe, &process)?).clone();

    let words: [u64; 6] = [9 | 12 << 32 | 3 << 48, 0, 4096, 100, 4096, 0];
    let memory = OwnMemory(words.map(u64::to_le_bytes).concat());
    let written: Result<u64, Errno> = file.write(&memory, &mut process, 0, 48);
    assert_eq!((written, proxy.used(PinnedBytes)), (Err(Errno::EIO), 0));

    let space = Manager::new(Options::default())?.address_space(())?;
    let done: Result<(), Errno> = file.ioctl(&space, &mut process, VERBS_IOCTL, 0);
    assert_eq!(done, Err(Errno::EFAULT));
    assert_eq!((file.read(), file.poll() & 1i16), (Errno::EINVAL, 1));
    assert!(process.0.map(|file| read_event(&file, &memory)).is_none());

    const MAP_SHARED: i32 = 1;
    let queue: Arc<dyn AsFd + Send + Sync> = file.mmap(MAP_SHARED)?;
    drop(file);
    assert_eq!(proxy.used(Files), 1);
    drop(queue);
    assert_eq!(proxy.used(Files), 0);
    Ok(())
}
