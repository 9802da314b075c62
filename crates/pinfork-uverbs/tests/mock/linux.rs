//! How Linux reads a request: which bytes are pointers, descriptors and handles.

use pinfork_provider::Errno;

use super::card::{CardFile, Extent, Seen, State};
use super::sys::{copy_from_user, copy_to_user};
use super::{EFA, RXE, u32_at, u64_at};

/// What the driver stores in each byte of an output that it has nothing else to say in.
pub(super) const FILLING: u8 = 0x5a;

const CQ: u16 = 3;
const QP: u16 = 4;
const SRQ: u16 = 5;
const MR: u16 = 7;
const EX: u32 = 1 << 31;

/// A method's attributes in the order of their ids: an `i`nput, an `o`utput, a `h`andle, a handle
/// that is `N`ew or is `D`estroyed, a `f`ile, or a new `F`ile.
fn method(driver: u32, object: u16, method: u16) -> &'static [u8] {
    match (object, method) {
        (0, 0) => b"ioi",
        (0, 2 | 7) => b"io",
        (0, 3) => b"oo",
        (0, 5) => b"iioo",
        (0, 6) => b"iiio",
        (CQ, 0) => b"Niifiiof",
        (QP, 0) => b"Nhhhhhhiiiiifoo",
        (SRQ, 0) => b"Nhhhiiiiiifooo",
        (CQ | QP | SRQ, 1) => b"Do",
        (1 | 6 | 8, 0) | (MR, 1) => b"D",
        (16, 0) => b"F",
        (MR, 0x1000) if driver == EFA => b"hoooo",
        _ => panic!("the driver got method {method} of object {object}"),
    }
}

enum Effect {
    None,
    Create(u16),
    Destroy(u16),
    Open,
}

/// The size of a command's request, whether it starts with a response pointer, and what it does.
fn command(driver: u32, number: u32) -> (usize, bool, Effect) {
    use Effect::{Create, Destroy, None, Open};
    match (number & EX != 0, number & !EX) {
        (false, 0 | 17) => (8, true, Open),
        (false, 1) => (8, true, None),
        (false, 2 | 19 | 25 | 34) => (16, true, None),
        (false, 3) => (8, true, Create(1)),
        (false, 4) => (4, false, Destroy(1)),
        (false, 5) => (56, true, Create(6)),
        (false, 8) => (4, false, Destroy(6)),
        (false, 9) => (40, true, Create(MR)),
        (false, 11) => (48, true, None),
        (false, 13) => (4, false, Destroy(MR)),
        (false, 14) => (16, true, Create(8)),
        (false, 16) => (4, false, Destroy(8)),
        (false, 18) => (32, true, Create(CQ)),
        (false, 20) => (16, true, Destroy(CQ)),
        (false, 23) | (true, 1) => (8, false, None),
        (false, 24) => (56, true, Create(QP)),
        (false, 26) => (112, false, None),
        (false, 27) => (16, true, Destroy(QP)),
        (false, 28) if driver == RXE => (24, true, None),
        (false, 30 | 31) => (24, false, None),
        (false, 32) => (32, true, Create(SRQ)),
        (false, 33) => (16, false, None),
        (false, 35) => (16, true, Destroy(SRQ)),
        (false, 39) => (48, true, Create(SRQ)),
        (true, 18) => (32, false, Create(CQ)),
        (true, 24) => (64, false, Create(QP)),
        (true, 26) => (120, false, None),
        _ => panic!("the driver got command {number:#x}"),
    }
}

pub(super) fn ioctl(state: &mut State, file: &CardFile, request: &mut [u8]) -> Result<(), Errno> {
    let u16_at = |bytes: &[u8], offset| u16::from_ne_bytes([bytes[offset], bytes[offset + 1]]);
    let [length, object, id, count] = [0, 2, 4, 6].map(|offset| u16_at(request, offset));
    assert_eq!(usize::from(length), request.len());
    assert_eq!(24 + 16 * usize::from(count), request.len());
    assert_eq!((u64_at(request, 8), u32_at(request, 20)), (0, 0));
    assert_eq!(u32_at(request, 16), file.driver);
    let kinds = method(file.driver, object, id);

    state.last = Seen::default();
    let (mut number, mut response, mut subject) = (0, None, None);
    for (index, attribute) in request[24..].chunks_exact_mut(16).enumerate() {
        let [name, len, flags, reserved] = [0, 2, 4, 6].map(|offset| u16_at(attribute, offset));
        let (len, data) = (usize::from(len), u64_at(attribute, 8));
        assert!(flags <= 1 && reserved == 0 && !state.last.ids.contains(&name));
        state.last.ids.push(name);
        // A driver's own method numbers its attributes from its own id.
        let kind = match name.checked_sub(id & 0x1000).map(usize::from) {
            Some(0x1000) => b'i',
            Some(0x1001) => b'o',
            known => *known.and_then(|known| kinds.get(known)).unwrap(),
        };
        match kind {
            b'i' => {
                let bytes = match attribute[8..].get(..len) {
                    Some(inline) => inline.to_vec(),
                    None => copy_from_user(data, len),
                };
                match (object, id, name) {
                    (_, _, 0x1000) => state.last.driver_in = bytes,
                    (0, 0, 0) => state.last.core_in = bytes,
                    (0, 0, 2) => number = data.try_into().unwrap(),
                    _ => assert!(len <= 20, "the driver got an input of {len} bytes"),
                }
            }
            b'o' => {
                copy_to_user(data, &vec![FILLING; len]);
                attribute[4] |= 2;
                response = response.or((name == 1).then_some(data));
            }
            b'f' => state.use_event_file(data.cast_signed()),
            b'N' | b'D' | b'F' => subject = Some((24 + 16 * index + 8, data)),
            _ => {}
        }
    }
    check_driver_data(state, file.driver, (object, id), number);
    if (object, id) == (0, 0) {
        return invoke(state, file, number, response);
    }
    if kinds[0] != b'D' {
        state.work()?;
    }
    if kinds[0].is_ascii_lowercase() {
        return Ok(());
    }
    let (offset, handle) = subject.ok_or(Errno::EINVAL)?;
    let made = match kinds[0] {
        b'D' => return state.destroy(file.number, object, handle),
        b'N' => state.create(file.number, object, None).into(),
        _ => i64::from(state.new_event_file()),
    };
    request[offset..offset + 8].copy_from_slice(&made.to_ne_bytes());
    Ok(())
}

/// A newer kernel could take any byte that this one reserves for a pointer or a descriptor.
fn check_driver_data(state: &State, driver: u32, method: (u16, u16), number: u32) {
    let (size, meaningful) = match (driver, method, number & !EX) {
        (RXE, (0, 0), 33) => (8, 0..8),
        (EFA, (0, 3), _) | (EFA, (0, 0), 0) => (8, 0..4),
        (EFA, (CQ, 0), _) | (EFA, (0, 0), 18) => (16, 4..11),
        (EFA, (QP, 0), _) | (EFA, (0, 0), 24) => (24, 4..19),
        _ => (0, 0..0),
    };
    let data = &state.last.driver_in;
    assert!(
        data.len() <= size && (0..data.len()).all(|i| data[i] == 0 || meaningful.contains(&i)),
        "the driver got the private data {data:x?}"
    );
}

fn invoke(
    state: &mut State,
    file: &CardFile,
    number: u32,
    response: Option<u64>,
) -> Result<(), Errno> {
    let (size, has_pointer, effect) = command(file.driver, number);
    let input = state.last.core_in.clone();
    assert!(input.len() <= size, "the driver got {input:x?}");
    assert!(!has_pointer || u64_at(&input, 0) == 0);
    if !matches!(effect, Effect::Destroy(_)) {
        state.work()?;
    }

    let mut region = None;
    match (number & EX != 0, number & !EX) {
        (false, 9) => {
            let [address, len, iova] = [8, 16, 24].map(|offset| u64_at(&input, offset));
            assert_eq!(address % 4096, iova % 4096);
            let extent = Extent {
                address,
                len: len.max(1),
                writable: writable(u32_at(&input, 36)),
            };
            region = Some((extent, iova));
        }
        // It does not look at how the memory was pinned, like rxe before `ib_umem_check_rereg`.
        (false, 11) => {
            let flags = u32_at(&input, 12);
            assert!(flags & !6 == 0 && input[16..40] == [0; 24]);
            let object = state.find(file.number, MR, u32_at(&input, 8).into())?;
            if flags & 4 != 0 {
                object.region.as_mut().unwrap().0.writable = writable(u32_at(&input, 44));
            }
            state.check_pins();
        }
        (extended, 18) => match u32_at(&input, if extended { 16 } else { 24 }).cast_signed() {
            -1 => {}
            channel => state.use_event_file(channel.into()),
        },
        (false, 28) => {
            assert_eq!(input[12..20], [0; 8], "the driver got work requests");
            let size = u32_at(&input, 20);
            assert!(
                (56..=4096).contains(&size),
                "the driver got the size {size}"
            );
        }
        (false, 33) if file.driver == RXE => {
            let pointer = state.last.driver_in.first_chunk().ok_or(Errno::EINVAL)?;
            if u32_at(&input, 4) & 1 != 0 {
                copy_to_user(u64::from_ne_bytes(*pointer), &[FILLING; 16]);
            }
        }
        _ => {}
    }
    let made = match effect {
        Effect::None => return Ok(()),
        Effect::Destroy(kind) => {
            let handle = u32_at(&input, if has_pointer { 8 } else { 0 });
            return state.destroy(file.number, kind, handle.into());
        }
        Effect::Create(kind) => state.create(file.number, kind, region),
        Effect::Open => state.new_event_file().cast_unsigned(),
    };
    copy_to_user(response.unwrap(), &made.to_ne_bytes());
    Ok(())
}

/// As `ib_access_writable`.
fn writable(access: u32) -> bool {
    assert_eq!(access & 1 << 6, 0, "the driver was asked to page on demand");
    access & (1 | 1 << 1 | 1 << 3 | 1 << 4) != 0
}
