//! What the driver gets, and how its answer goes back to the guest.

use std::os::fd::{AsFd, AsRawFd, RawFd};

use pinfork_provider::{Errno, GuestMemory};
use zerocopy::{FromBytes, IntoBytes};

use crate::abi::methods::invoke_write::{self, CORE_IN, CORE_OUT, WRITE_CMD};
use crate::abi::structures::Membership;
use crate::abi::{self, Attribute, Header, INLINE, VALID_OUTPUT};
use crate::drivers::Driver;
use crate::guest_request::GuestRequest;
use crate::pin::Backing;
use crate::schema::{Command, Field, Object, Rule, Verb};

/// Where the driver puts a new handle or descriptor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Slot {
    /// The attribute with this id.
    Attribute(u16),
    /// This offset in a command's response.
    Response(usize),
}

/// A buffer that the driver fills in place of the guest's.
pub(crate) struct Output {
    /// The attribute that points at it, or `None` if a field of an input does.
    pub(crate) attribute: Option<u16>,
    /// At least as long as the guest's buffer.
    pub(crate) bytes: Vec<u8>,
    pub(crate) fields: &'static [Field],
    pub(crate) guest_address: u64,
    pub(crate) guest_len: usize,
}

impl Output {
    fn hide_what_is_not_served(&mut self) -> Result<(), Errno> {
        for field in self.fields {
            match *field {
                Field::Hidden(ref range) => self.bytes[range.clone()].fill(0),
                Field::Capabilities { offset, served } => {
                    let offered: u32 = abi::get(&self.bytes, offset)?;
                    abi::set(&mut self.bytes, offset, offered & served)?;
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// What a request does to an object that exists, as far as the proxy keeps track of it.
#[derive(Clone, Copy)]
pub(crate) enum Change {
    /// Destroys the object with this handle, which may be too wide to be one.
    Destroy(u64),
    /// Moves this queue to the request's [`Backing`].
    Resize(u32),
    /// Lets the device write this region.
    MakeWritable(u32),
    Attach(Membership),
    Detach(Membership),
}

/// An ioctl for the host, built anew from a [`GuestRequest`], and all that it points at.
pub(crate) struct Request {
    driver_id: u32,
    pub(crate) rule: Rule,
    pub(crate) attributes: Vec<Attribute>,
    inputs: Vec<Vec<u8>>,
    outputs: Vec<Output>,
    /// Held so that a guest's `close` cannot free their numbers for other files of this process.
    files: Vec<Box<dyn AsFd>>,
    pub(crate) new_event_file: Option<Slot>,
    /// The memory for the object that it creates or resizes.
    pub(crate) backing: Backing,
    pub(crate) change: Option<Change>,
}

impl Request {
    pub(crate) fn new(driver: &Driver, rule: Rule) -> Self {
        Self {
            driver_id: driver.id,
            rule,
            attributes: Vec::new(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            files: Vec::new(),
            new_event_file: None,
            backing: Backing::default(),
            change: None,
        }
    }

    /// A command of the proxy's own, whose `input` has neither pointers nor descriptors.
    pub(crate) fn command(
        driver: &Driver,
        command: &'static Command,
        input: Vec<u8>,
    ) -> Result<Self, Errno> {
        let output = Output {
            attribute: Some(CORE_OUT),
            bytes: vec![0; command.response.known],
            fields: &[],
            guest_address: 0,
            guest_len: 0,
        };
        let size = |len: usize| u16::try_from(len).or(Err(Errno::E2BIG));
        let (input_len, output_len) = (size(input.len())?, size(output.bytes.len())?);

        let mut request = Self::new(driver, Rule::Command(command));
        request.attributes = vec![
            Attribute::mandatory(WRITE_CMD, 8, command.number.into()),
            Attribute::mandatory(CORE_IN, input_len, request.add_input(input, input_len)),
            Attribute::mandatory(CORE_OUT, output_len, request.add_output(output)),
        ];
        Ok(request)
    }

    /// The proxy's own request to destroy an object.
    pub(crate) fn destroy(driver: &Driver, object: Object, handle: u32) -> Result<Self, Errno> {
        match driver.destroyer(object).ok_or(Errno::EOPNOTSUPP)? {
            Rule::Command(command) => {
                let mut input = vec![0; command.request.known];
                abi::set(&mut input, command.handle_offset(), handle)?;
                Self::command(driver, command, input)
            }
            Rule::Method(method) => {
                let subject = method.subject().ok_or(Errno::EINVAL)?;
                let mut request = Self::new(driver, Rule::Method(method));
                request.attributes = vec![Attribute::mandatory(subject, 0, handle.into())];
                Ok(request)
            }
        }
    }

    /// Keeps `file` open while the request lives, and returns its number for the driver.
    pub(crate) fn add_file(&mut self, file: impl AsFd + 'static) -> RawFd {
        let descriptor = file.as_fd().as_raw_fd();
        self.files.push(Box::new(file));
        descriptor
    }

    /// Returns the data of the attribute that gives the driver the first `len` of `bytes`.
    pub(crate) fn add_input(&mut self, mut bytes: Vec<u8>, len: u16) -> u64 {
        if usize::from(len) <= INLINE {
            bytes.resize(INLINE, 0);
            return u64::read_from_bytes(&bytes).unwrap_or_default();
        }
        let address = bytes.as_ptr().expose_provenance();
        self.inputs.push(bytes);
        address as u64
    }

    /// Returns the address at which the driver fills it.
    pub(crate) fn add_output(&mut self, mut output: Output) -> u64 {
        let address = output.bytes.as_mut_ptr().expose_provenance();
        self.outputs.push(output);
        address as u64
    }

    /// The argument of the host's ioctl.
    #[expect(
        clippy::cast_possible_truncation,
        reason = "there are no more attributes than a row of the allowlist has"
    )]
    pub(crate) fn encode(&self) -> Vec<u8> {
        let id = match self.rule {
            Rule::Method(method) => method.id,
            Rule::Command(_) => invoke_write::METHOD,
        };
        let attributes = self.attributes.as_bytes();
        let header = Header {
            length: (size_of::<Header>() + attributes.len()) as u16,
            object: id.object,
            method: id.method,
            attributes: self.attributes.len() as u16,
            driver_id: self.driver_id,
            ..Header::default()
        };
        [header.as_bytes(), attributes].concat()
    }

    /// Takes the flags, handles and descriptors that the driver wrote into what
    /// [`encode`](Self::encode) gave.
    pub(crate) fn take_results(&mut self, wire: &[u8]) {
        (self.attributes.as_mut_bytes()).copy_from_slice(&wire[size_of::<Header>()..]);
    }

    pub(crate) fn attribute(&self, id: u16) -> Option<&Attribute> {
        self.attributes.iter().find(|attribute| attribute.id == id)
    }

    /// The number in the attribute `id`, which the kernel demands.
    pub(crate) fn number<T: FromBytes>(&self, id: u16) -> Result<T, Errno> {
        let attribute = self.attribute(id).ok_or(Errno::EINVAL)?;
        abi::get(attribute.data.as_bytes(), 0)
    }

    /// Gives the driver `data` in the attribute `id`, if the request has that.
    pub(crate) fn replace(&mut self, id: u16, data: u64) {
        if let Some(attribute) = self.attributes.iter_mut().find(|found| found.id == id) {
            attribute.data = data;
        }
    }

    /// The keys by which the guest can map the queues that the request made.
    pub(crate) fn mapping_keys(&self) -> Vec<u64> {
        let mut keys = Vec::new();
        for output in &self.outputs {
            for field in output.fields {
                if let Field::MappingKey(offset) = *field {
                    keys.extend(abi::get::<u64>(&output.bytes, offset));
                }
            }
        }
        keys
    }

    /// Where the handle is, if the request creates an object.
    pub(crate) fn new_handle(&self) -> Option<Slot> {
        match (self.rule.verb(), self.rule) {
            (Verb::Create(_), Rule::Method(method)) => method.subject().map(Slot::Attribute),
            (Verb::Create(_), Rule::Command(_)) => Some(Slot::Response(0)),
            _ => None,
        }
    }

    /// Empties `slot`, whose contents Linux ignores, or gives its errno for a request without one.
    /// An object whose handle could not be read back would be one that the proxy does not track.
    pub(crate) fn make_room(&mut self, slot: Slot) -> Result<(), Errno> {
        match slot {
            Slot::Attribute(id) => {
                self.attribute(id).ok_or(Errno::EINVAL)?;
                self.replace(id, 0);
                Ok(())
            }
            Slot::Response(offset) => abi::set(self.response(), offset, 0_u32),
        }
    }

    /// The new handle or descriptor in `slot`.
    pub(crate) fn get(&mut self, slot: Slot) -> Result<u32, Errno> {
        match slot {
            Slot::Attribute(id) => (self.attribute(id))
                .and_then(|attribute| u32::try_from(attribute.data).ok())
                .ok_or(Errno::EIO),
            Slot::Response(offset) => abi::get(self.response(), offset),
        }
    }

    /// Puts the guest's descriptor in place of the new one of this process.
    pub(crate) fn set_descriptor(&mut self, descriptor: i32) -> Result<(), Errno> {
        match self.new_event_file {
            Some(Slot::Response(offset)) => abi::set(self.response(), offset, descriptor)?,
            Some(Slot::Attribute(id)) => self.replace(id, i64::from(descriptor).cast_unsigned()),
            None => {}
        }
        Ok(())
    }

    fn response(&mut self) -> &mut [u8] {
        let mut outputs = self.outputs.iter_mut();
        let response = outputs.find(|output| output.attribute == Some(CORE_OUT));
        response.map_or(&mut [], |response| &mut response.bytes)
    }

    fn is_filled(&self, id: u16) -> bool {
        (self.attribute(id)).is_some_and(|attribute| attribute.flags & VALID_OUTPUT != 0)
    }

    /// Copies the results of a request that succeeded to where `asked` wants them.
    pub(crate) fn deliver(
        mut self,
        mut asked: GuestRequest,
        memory: &impl GuestMemory,
    ) -> Result<(), Errno> {
        for mut output in std::mem::take(&mut self.outputs) {
            let filled = match output.attribute {
                Some(id) => self.is_filled(id),
                None => output.bytes.iter().any(|&byte| byte != 0),
            };
            output.hide_what_is_not_served()?;
            if filled {
                memory.write(output.guest_address, &output.bytes[..output.guest_len])?;
            }
        }

        let Some(address) = asked.address else {
            return Ok(());
        };
        let new = [self.new_handle(), self.new_event_file];
        let mut changed = false;
        for attribute in &mut asked.attributes {
            let slot = Slot::Attribute(attribute.id);
            if new.contains(&Some(slot)) {
                attribute.data = self.get(slot)?.into();
                changed = true;
            } else if self.is_filled(attribute.id) {
                attribute.flags |= VALID_OUTPUT;
                changed = true;
            }
        }
        if changed {
            memory.write(address, asked.attributes.as_bytes())?;
        }
        Ok(())
    }
}
