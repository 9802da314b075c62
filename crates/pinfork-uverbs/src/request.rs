//! What the driver gets, and how its answer goes back to the guest.

use pinfork_provider::{Errno, GuestMemory};
use zerocopy::{FromBytes, IntoBytes};

use crate::EventFile;
use crate::abi::{
    self, Attribute, CORE_IN, CORE_OUT, Header, INLINE, INVOKE_WRITE, VALID_OUTPUT, WRITE_CMD,
};
use crate::call::Call;
use crate::drivers::Driver;
use crate::registration::Registration;
use crate::schema::{Field, Object, Rule, Verb};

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

/// An ioctl for the host, built anew from a [`Call`], and all that it points at.
pub(crate) struct Request {
    driver_id: u32,
    pub(crate) rule: Rule,
    pub(crate) attributes: Vec<Attribute>,
    inputs: Vec<Vec<u8>>,
    outputs: Vec<Output>,
    /// Held so that a guest's `close` cannot free their numbers for other files of this process.
    pub(crate) event_files: Vec<EventFile>,
    pub(crate) new_event_file: Option<Slot>,
    pub(crate) registration: Option<Registration>,
    /// The handle that it would destroy.
    pub(crate) destroys: Option<u64>,
    /// The handle of the region that it would let the device write.
    pub(crate) makes_writable: Option<u32>,
}

impl Request {
    pub(crate) fn new(driver: &Driver, rule: Rule) -> Self {
        Self {
            driver_id: driver.id,
            rule,
            attributes: Vec::new(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            event_files: Vec::new(),
            new_event_file: None,
            registration: None,
            destroys: None,
            makes_writable: None,
        }
    }

    /// The proxy's own request to destroy an object.
    pub(crate) fn destroy(driver: &Driver, object: Object, handle: u32) -> Result<Self, Errno> {
        let command = driver.command_for(Verb::Destroy(object))?;
        let mut input = vec![0; command.request.known];
        abi::set(&mut input, command.handle_offset(), handle)?;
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
        request.destroys = Some(handle.into());
        Ok(request)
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
        let (object, method) = match self.rule {
            Rule::Method(method) => method.id,
            Rule::Command(_) => INVOKE_WRITE,
        };
        let attributes = self.attributes.as_bytes();
        let header = Header {
            length: (size_of::<Header>() + attributes.len()) as u16,
            object,
            method,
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

    /// Where the handle is, if the request creates an object.
    pub(crate) fn new_handle(&self) -> Option<Slot> {
        match (self.rule.verb(), self.rule) {
            (Verb::Create(_), Rule::Method(_)) => Some(Slot::Attribute(0)),
            (Verb::Create(_), Rule::Command(_)) => Some(Slot::Response(0)),
            _ => None,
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
            Some(Slot::Attribute(id)) => {
                for attribute in self.attributes.iter_mut().filter(|found| found.id == id) {
                    attribute.data = i64::from(descriptor).cast_unsigned();
                }
            }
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

    /// Copies the results of a request that succeeded to where `call` wants them.
    pub(crate) fn deliver(
        mut self,
        mut call: Call,
        memory: &impl GuestMemory,
    ) -> Result<(), Errno> {
        for mut output in std::mem::take(&mut self.outputs) {
            let filled = match output.attribute {
                Some(id) => self.is_filled(id),
                None => output.bytes.iter().any(|&byte| byte != 0),
            };
            for field in output.fields {
                if let Field::Hidden(range) = field {
                    output.bytes[range.clone()].fill(0);
                }
            }
            if filled {
                memory.write(output.guest_address, &output.bytes[..output.guest_len])?;
            }
        }

        let Some(address) = call.address else {
            return Ok(());
        };
        let new = [self.new_handle(), self.new_event_file];
        let mut changed = false;
        for attribute in &mut call.attributes {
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
            memory.write(address, call.attributes.as_bytes())?;
        }
        Ok(())
    }
}
