//! Builds the host's request from a guest's call, attribute by attribute.
//!
//! Nothing is forwarded: each byte of the request is one that the allowlist names, and the guest's
//! memory is read once, so another of its threads cannot change what was checked.

use std::os::fd::{AsFd, AsRawFd};

use pinfork_provider::Errno;
use zerocopy::IntoBytes;

use crate::abi::{self, Attribute, CORE_IN, INLINE, MANDATORY};
use crate::call::Call;
use crate::drivers::Driver;
use crate::limits::Budget;
use crate::registration::{Registration, reregister};
use crate::request::{Output, Request, Slot};
use crate::schema::{Field, Kind, Layout, Rule, Verb, up_to};
use crate::{Limit, PinMemory, Process};

pub(crate) fn translate(
    call: &Call,
    driver: &Driver,
    budget: &Budget,
    memory: &impl PinMemory,
    process: &impl Process,
) -> Result<Request, Errno> {
    let size = call.attributes.iter().map(|given| u64::from(given.len));
    budget.allow(Limit::RequestBytes, size.sum())?;

    let mut translator = Translator {
        request: Request::new(driver, call.rule),
        budget,
        memory,
        process,
    };
    for given in &call.attributes {
        match driver.attribute(call.rule, given.id) {
            Some(kind) => translator.attribute(given, kind)?,
            None if given.flags & MANDATORY != 0 => return Err(Errno::EPROTONOSUPPORT),
            None => {}
        }
    }

    let mut request = translator.request;
    if let (Rule::Method(_), Verb::Destroy(_)) = (call.rule, call.rule.verb()) {
        request.destroys = Some(request.attribute(0).ok_or(Errno::EINVAL)?.data);
    }
    Ok(request)
}

struct Translator<'a, M, P> {
    request: Request,
    budget: &'a Budget,
    memory: &'a M,
    process: &'a P,
}

impl<M: PinMemory, P: Process> Translator<'_, M, P> {
    /// With the checks of Linux's `uverbs_process_attr`.
    fn attribute(&mut self, given: &Attribute, kind: Kind) -> Result<(), Errno> {
        let longest = match kind {
            Kind::Handle | Kind::EventFile | Kind::NewEventFile => 0,
            Kind::Number => INLINE,
            Kind::Input(_) | Kind::Output(_) | Kind::OutputArray => usize::MAX,
        };
        if usize::from(given.len) > longest
            || given.reserved != 0
            || self.request.attribute(given.id).is_some()
        {
            return Err(Errno::EINVAL);
        }
        let (len, data) = match kind {
            Kind::Handle => (0, given.data),
            Kind::Number => {
                let mut number = given.data;
                number.as_mut_bytes()[given.len.into()..].fill(0);
                (given.len, number)
            }
            Kind::EventFile => {
                let descriptor = i32::try_from(given.data.cast_signed()).or(Err(Errno::EINVAL))?;
                (0, i64::from(self.event_file(descriptor)?).cast_unsigned())
            }
            Kind::NewEventFile => {
                self.request.new_event_file = Some(Slot::Attribute(given.id));
                (0, u64::MAX)
            }
            Kind::Input(layout) => self.input(given, layout)?,
            Kind::Output(layout) => self.output(given, layout),
            Kind::OutputArray => self.output(given, up_to(given.len.into())),
        };
        self.request.attributes.push(Attribute {
            id: given.id,
            len,
            flags: given.flags & MANDATORY,
            reserved: 0,
            data,
        });
        Ok(())
    }

    /// This process's descriptor for one of the guest's. Linux checks its kind and its device.
    fn event_file(&mut self, descriptor: i32) -> Result<i32, Errno> {
        let file = self.process.event_file(descriptor).ok_or(Errno::EBADF)?;
        let ours = file.as_fd().as_raw_fd();
        self.request.event_files.push(file);
        Ok(ours)
    }

    fn input(&mut self, given: &Attribute, layout: Layout) -> Result<(u16, u64), Errno> {
        let len = usize::from(given.len);
        let mut bytes = vec![0; len.max(layout.known)];
        match given.data.as_bytes().get(..len) {
            Some(inline) => bytes[..len].copy_from_slice(inline),
            None => self.memory.read(given.data, &mut bytes[..len])?,
        }
        // The zeros are cut off too: to a newer kernel they could be descriptor 0.
        must_be_zero(&bytes[layout.known..])?;
        bytes.truncate(layout.known);

        if let (Rule::Command(command), CORE_IN) = (self.request.rule, given.id) {
            if command.has_response_pointer() {
                abi::set(&mut bytes, 0, 0u64)?;
            }
            if let Verb::Destroy(_) = command.verb {
                let handle: u32 = abi::get(&bytes, command.handle_offset())?;
                self.request.destroys = Some(handle.into());
            }
        }
        for field in layout.fields {
            self.input_field(field, &mut bytes)?;
        }
        let len = known_len(given, layout);
        Ok((len, self.request.add_input(bytes, len)))
    }

    fn input_field(&mut self, field: &Field, bytes: &mut [u8]) -> Result<(), Errno> {
        match *field {
            Field::MustBeZero(ref range) => must_be_zero(&bytes[range.clone()])?,
            Field::Fixed { offset, value } => abi::set(bytes, offset, value)?,
            Field::Channel(offset) => {
                let ours = match abi::get(bytes, offset)? {
                    ..0 => -1,
                    descriptor => self.event_file(descriptor)?,
                };
                abi::set(bytes, offset, ours)?;
            }
            Field::OutputPointer { offset, len } => {
                let ours = self.request.add_output(Output {
                    attribute: None,
                    bytes: vec![0; len],
                    fields: &[],
                    guest_address: abi::get(bytes, offset)?,
                    guest_len: len,
                });
                abi::set(bytes, offset, ours)?;
            }
            Field::Registration => {
                let registration = Registration::new(bytes, self.memory, self.budget)?;
                self.request.registration = Some(registration);
            }
            Field::Reregistration => self.request.makes_writable = reregister(bytes)?,
            Field::NewEventFile(_) | Field::Hidden(_) => {}
        }
        Ok(())
    }

    fn output(&mut self, given: &Attribute, layout: Layout) -> (u16, u64) {
        for field in layout.fields {
            if let Field::NewEventFile(offset) = *field {
                self.request.new_event_file = Some(Slot::Response(offset));
            }
        }
        let ours = self.request.add_output(Output {
            attribute: Some(given.id),
            // The whole structure fits, even if a driver forgets to look at the length.
            bytes: vec![0; layout.known.max(given.len.into())],
            fields: layout.fields,
            guest_address: given.data,
            guest_len: given.len.into(),
        });
        (known_len(given, layout), ours)
    }
}

fn known_len(given: &Attribute, layout: Layout) -> u16 {
    u16::try_from(layout.known).map_or(given.len, |known| known.min(given.len))
}

fn must_be_zero(bytes: &[u8]) -> Result<(), Errno> {
    if bytes.iter().any(|&byte| byte != 0) {
        return Err(Errno::EOPNOTSUPP);
    }
    Ok(())
}
