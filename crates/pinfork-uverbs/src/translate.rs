//! Builds the host's request from a guest's call, attribute by attribute.
//!
//! Nothing is forwarded: each byte of the request is one that the allowlist names, and the guest's
//! memory is read once, so another of its threads cannot change what was checked.
//!
//! It takes three steps. Each attribute is copied and checked by itself. Then the verb is judged as
//! a whole, which pins memory and replaces addresses in the copies. Only then do the copies of the
//! structures become part of the request.

use pinfork_provider::Errno;
use zerocopy::IntoBytes;

use crate::abi::structures::Membership;
use crate::abi::{self, Attribute, DRIVER_IN, DRIVER_OUT, INLINE, MANDATORY};
use crate::context::Context;
use crate::guest_request::GuestRequest;
use crate::queue::Queue;
use crate::registration::{register, reregister};
use crate::request::{Change, Output, Request, Slot};
use crate::schema::{Field, Kind, Layout, Object, Rule, Verb, up_to};
use crate::{Caller, Limit, PinMemory};

/// What the driver gets for a descriptor that the guest does not have.
const CLOSED: i32 = -1;

pub(crate) fn translate(
    asked: &GuestRequest,
    context: &Context,
    memory: &impl PinMemory,
    caller: &impl Caller,
) -> Result<Request, Errno> {
    let size = asked.attributes.iter().map(|given| u64::from(given.len));
    context.budget.allow(Limit::RequestBytes, size.sum())?;

    let mut translator = Translator {
        request: Request::new(context.driver, asked.rule),
        structure: Input::default(),
        private: Input::default(),
        address: None,
        context,
        memory,
        caller,
    };
    for given in &asked.attributes {
        match context.driver.attribute(asked.rule, given.id) {
            Some(kind) => translator.attribute(given, kind)?,
            None if given.flags & MANDATORY != 0 => return Err(Errno::EPROTONOSUPPORT),
            None => {}
        }
    }
    translator.verb()?;
    Ok(translator.finish())
}

/// The copy of an input structure, filled up with zeros to the size that the proxy knows.
#[derive(Default)]
struct Input {
    /// Its attribute, if the guest gave it.
    id: Option<u16>,
    bytes: Vec<u8>,
}

struct Translator<'a, M, P> {
    request: Request,
    /// A command's request, or a method's input. No method has more than one.
    structure: Input,
    /// The driver's private input.
    private: Input,
    /// The guest's [`Kind::Address`].
    address: Option<u64>,
    context: &'a Context,
    memory: &'a M,
    caller: &'a P,
}

impl<M: PinMemory, P: Caller> Translator<'_, M, P> {
    /// With the checks of Linux's `uverbs_process_attr`.
    fn attribute(&mut self, given: &Attribute, kind: Kind) -> Result<(), Errno> {
        let lengths = match kind {
            Kind::Handle | Kind::Subject | Kind::EventFile | Kind::NewEventFile | Kind::DmaBuf => {
                0..=0
            }
            Kind::Number => 0..=INLINE,
            Kind::Address => size_of::<u64>()..=size_of::<u64>(),
            Kind::DmaBufNumber => size_of::<i32>()..=size_of::<i32>(),
            // With less, a driver could get half of an address of ours.
            Kind::Input(layout) | Kind::Output(layout) => layout.least..=usize::MAX,
            Kind::OutputArray => 0..=usize::MAX,
        };
        if !lengths.contains(&given.len.into())
            || given.reserved != 0
            || self.request.attribute(given.id).is_some()
        {
            return Err(Errno::EINVAL);
        }
        let descriptor = || i32::try_from(given.data.cast_signed()).or(Err(Errno::EINVAL));
        let (len, data) = match kind {
            Kind::Handle | Kind::Subject => (0, given.data),
            Kind::Number => {
                let mut number = given.data;
                number.as_mut_bytes()[given.len.into()..].fill(0);
                (given.len, number)
            }
            Kind::Address => {
                self.address = Some(given.data);
                (given.len, 0)
            }
            Kind::EventFile => (
                0,
                i64::from(self.event_file(descriptor()?)?).cast_unsigned(),
            ),
            Kind::NewEventFile => {
                self.request.new_event_file = Some(Slot::Attribute(given.id));
                (0, u64::MAX)
            }
            Kind::DmaBuf => (0, i64::from(self.dma_buf(descriptor()?)).cast_unsigned()),
            Kind::DmaBufNumber => {
                let ours = self.dma_buf(abi::get(given.data.as_bytes(), 0)?);
                let mut number = 0_u64;
                abi::set(number.as_mut_bytes(), 0, ours)?;
                (given.len, number)
            }
            Kind::Input(layout) => {
                self.input(given, layout)?;
                (known_len(given, layout), 0)
            }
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
        let file = self.caller.event_file(descriptor).ok_or(Errno::EBADF)?;
        Ok(self.request.add_file(file))
    }

    /// The driver judges even a closed descriptor, since its errno says whether it takes dma-bufs.
    fn dma_buf(&mut self, descriptor: i32) -> i32 {
        let file = self.caller.dma_buf(descriptor);
        file.map_or(CLOSED, |file| self.request.add_file(file))
    }

    fn input(&mut self, given: &Attribute, layout: Layout) -> Result<(), Errno> {
        let len = usize::from(given.len);
        let mut bytes = vec![0; len.max(layout.known)];
        match given.data.as_bytes().get(..len) {
            Some(inline) => bytes[..len].copy_from_slice(inline),
            None => self.memory.read(given.data, &mut bytes[..len])?,
        }
        // The zeros are cut off too: to a newer kernel they could be descriptor 0.
        must_be_zero(&bytes[layout.known..])?;
        bytes.truncate(layout.known);

        for field in layout.fields {
            self.input_field(field, &mut bytes)?;
        }
        let input = Input {
            id: Some(given.id),
            bytes,
        };
        if given.id == DRIVER_IN {
            self.private = input;
        } else {
            self.structure = input;
        }
        Ok(())
    }

    fn input_field(&mut self, field: &Field, bytes: &mut [u8]) -> Result<(), Errno> {
        match *field {
            Field::MustBeZero(ref range) => must_be_zero(&bytes[range.clone()]),
            Field::Fixed { offset, value } => abi::set(bytes, offset, value),
            Field::Channel(offset) => {
                let ours = match abi::get(bytes, offset)? {
                    ..0 => CLOSED,
                    descriptor => self.event_file(descriptor)?,
                };
                abi::set(bytes, offset, ours)
            }
            Field::OutputPointer { offset, layout } => {
                let ours = self.request.add_output(Output {
                    attribute: None,
                    bytes: vec![0; layout.known],
                    fields: layout.fields,
                    guest_address: abi::get(bytes, offset)?,
                    guest_len: layout.known,
                });
                abi::set(bytes, offset, ours)
            }
            Field::NewEventFile(_)
            | Field::Hidden(_)
            | Field::Capabilities { .. }
            | Field::MappingKey(_) => Ok(()),
        }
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

    /// Does what depends on more than one attribute.
    fn verb(&mut self) -> Result<(), Errno> {
        let (request, structure) = (&mut self.request, &mut self.structure.bytes);
        let (driver, budget) = (self.context.driver, &self.context.budget);
        if let Some((input, output)) = driver.private_data(request.rule) {
            for (id, layout) in [(DRIVER_IN, input), (DRIVER_OUT, output)] {
                if layout.least > 0 && request.attribute(id).is_none() {
                    return Err(Errno::EINVAL);
                }
            }
            self.private.bytes.resize(input.known, 0);
        }
        if matches!(request.rule, Rule::Command(command) if command.has_response_pointer()) {
            abi::set(structure, 0, 0_u64)?;
        }

        if let Some(queue) = Queue::of(request, structure)? {
            let private = &mut self.private.bytes;
            let storage = (driver.storage)(queue, private)?;
            request.backing = storage.reserve(private, self.memory, budget)?;
            request.change = queue.resized().map(Change::Resize);
        }
        match request.rule.verb() {
            Verb::Create(Object::Mr) => {
                register(request, structure, self.address, self.memory, budget)?
            }
            Verb::Reregister => request.change = reregister(structure)?,
            Verb::Destroy(_) => {
                request.change = Some(Change::Destroy(destroyed(request, structure)?))
            }
            Verb::ModifyQp => self
                .context
                .privileges
                .check_change(&abi::get(structure, 0)?)?,
            Verb::AttachMulticast => request.change = Some(Change::Attach(membership(structure)?)),
            Verb::DetachMulticast => request.change = Some(Change::Detach(membership(structure)?)),
            _ => {}
        }
        Ok(())
    }

    fn finish(mut self) -> Request {
        for Input { id, bytes } in [self.structure, self.private] {
            if let Some(&Attribute { id, len, .. }) = id.and_then(|id| self.request.attribute(id)) {
                let data = self.request.add_input(bytes, len);
                self.request.replace(id, data);
            }
        }
        self.request
    }
}

/// The handle that `request` would destroy.
fn destroyed(request: &Request, structure: &[u8]) -> Result<u64, Errno> {
    match request.rule {
        Rule::Method(method) => request.number(method.subject().ok_or(Errno::EINVAL)?),
        Rule::Command(command) => {
            abi::get::<u32>(structure, command.handle_offset()).map(u64::from)
        }
    }
}

fn membership(structure: &[u8]) -> Result<Membership, Errno> {
    // Linux ignores the reserved bytes, so they do not make it another group.
    Ok(Membership {
        reserved: 0,
        ..abi::get(structure, 0)?
    })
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
