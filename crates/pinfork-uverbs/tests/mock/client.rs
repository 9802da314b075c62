//! Lays requests out in a guest's memory, as libibverbs does.

use pinfork_provider::Errno;
use pinfork_uverbs::{DeviceFile, PinMemory, Proxy};

use super::card::Card;
use super::guest::Descriptors;
use super::{u32_at, u64_at};

pub(crate) const VERBS_IOCTL: u32 = 0xc018_1b01;
pub(crate) const EXTENDED: u32 = 1 << 31;
pub(crate) const FILLING: u8 = super::linux::FILLING;

/// `ib_uverbs_attr`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Attribute {
    pub(crate) id: u16,
    pub(crate) len: u16,
    pub(crate) flags: u16,
    pub(crate) data: u64,
}

/// A mandatory attribute.
pub(crate) fn attribute(id: u16, len: usize, data: u64) -> Attribute {
    Attribute {
        id,
        len: len.try_into().unwrap(),
        flags: 1,
        data,
    }
}

/// A structure of 8-byte fields. [`pair`] makes one of two 4-byte fields.
pub(crate) fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

pub(crate) fn pair(first: u32, second: u32) -> u64 {
    u64_at(&[first.to_ne_bytes(), second.to_ne_bytes()].concat(), 0)
}

/// How a command reaches the device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum By {
    Ioctl,
    Write,
}

/// A command's number, its request and the driver's, and the room for both responses.
#[derive(Default)]
pub(crate) struct Command<'a> {
    pub(crate) number: u32,
    pub(crate) input: &'a [u8],
    pub(crate) driver_input: &'a [u8],
    pub(crate) output: usize,
    pub(crate) driver_output: usize,
}

pub(crate) fn command(number: u32, input: &[u8], output: usize) -> Command<'_> {
    Command {
        number,
        input,
        output,
        ..Command::default()
    }
}

/// One thread of a guest. It uses three pages: for attributes, for inputs and for outputs.
pub(crate) struct Client<'a, M> {
    pub(crate) memory: &'a M,
    pub(crate) process: Descriptors,
    pub(crate) file: DeviceFile,
    pub(crate) driver: u32,
    pub(crate) by: By,
    pub(crate) request: u64,
    pub(crate) input: u64,
    pub(crate) output: u64,
}

impl<'a, M: PinMemory> Client<'a, M> {
    pub(crate) fn open(proxy: &Proxy, card: &Card, driver: u32, memory: &'a M, pages: u64) -> Self {
        let (process, (host, node)) = (Descriptors::default(), card.open(driver));
        Self {
            memory,
            file: proxy.open_on(host, &node, &process).unwrap(),
            process,
            driver,
            by: By::Ioctl,
            request: pages,
            input: pages + 4096,
            output: pages + 8192,
        }
    }

    /// Another thread, with pages of its own.
    pub(crate) fn thread(&self, pages: u64) -> Self {
        Self {
            process: self.process.clone(),
            file: self.file.clone(),
            request: pages,
            input: pages + 4096,
            output: pages + 8192,
            ..*self
        }
    }

    pub(crate) fn load(&self, address: u64, len: usize) -> Result<Vec<u8>, Errno> {
        let mut bytes = vec![0; len];
        self.memory.read(address, &mut bytes).map(|()| bytes)
    }

    /// An input attribute, inline or at `offset` in the page of inputs.
    pub(crate) fn input(&self, id: u16, offset: u64, bytes: &[u8]) -> Attribute {
        if bytes.len() <= 8 {
            return attribute(id, bytes.len(), u64_at(&[bytes, &[0; 8]].concat(), 0));
        }
        self.memory.write(self.input + offset, bytes).unwrap();
        attribute(id, bytes.len(), self.input + offset)
    }

    /// Stores an ioctl's argument at [`request`](Self::request).
    pub(crate) fn lay_out(&self, (object, method): (u16, u16), attributes: &[Attribute]) {
        let count = u16::try_from(attributes.len()).unwrap();
        let shorts = |shorts: [u16; 4]| shorts.map(u16::to_ne_bytes).concat();
        let mut bytes = shorts([24 + 16 * count, object, method, count]);
        bytes.extend(words(&[0, pair(self.driver, 0)]));
        for attribute in attributes {
            bytes.extend(shorts([attribute.id, attribute.len, attribute.flags, 0]));
            bytes.extend(attribute.data.to_ne_bytes());
        }
        self.memory.write(self.request, &bytes).unwrap();
    }

    pub(crate) fn ioctl(&mut self) -> Result<(), Errno> {
        (self.file).ioctl(self.memory, &mut self.process, VERBS_IOCTL, self.request)
    }

    /// Returns the attributes as the call left them.
    pub(crate) fn method(
        &mut self,
        id: (u16, u16),
        attributes: &[Attribute],
    ) -> Result<Vec<Attribute>, Errno> {
        self.lay_out(id, attributes);
        self.ioctl()?;
        let bytes = self.load(self.request + 24, 16 * attributes.len())?;
        let after = attributes.iter().zip(bytes.chunks(16));
        let after = after.map(|(before, after)| Attribute {
            flags: u16::from_ne_bytes([after[4], after[5]]),
            data: u64_at(after, 8),
            ..*before
        });
        Ok(after.collect())
    }

    /// The attributes of the INVOKE_WRITE that carries `command`.
    pub(crate) fn invocation(&self, command: &Command<'_>) -> Vec<Attribute> {
        let driver_output = self.output.wrapping_add(command.output as u64);
        let mut attributes = vec![
            attribute(2, 8, command.number.into()),
            self.input(0, 0, command.input),
            attribute(1, command.output, self.output),
            self.input(0x1000, 2048, command.driver_input),
            attribute(0x1001, command.driver_output, driver_output),
        ];
        attributes.retain(|attribute| attribute.len > 0);
        attributes
    }

    /// Returns the response, with the driver's after it.
    pub(crate) fn command(&mut self, command: &Command<'_>) -> Result<Vec<u8>, Errno> {
        match self.by {
            By::Ioctl => drop(self.method((0, 0), &self.invocation(command))?),
            By::Write => self.write(command)?,
        }
        self.load(self.output, command.output + command.driver_output)
    }

    fn write(&mut self, command: &Command<'_>) -> Result<(), Errno> {
        let counts = |first: usize, second: usize, unit: usize| {
            [first, second].map(|len| u16::try_from(len / unit).unwrap().to_ne_bytes())
        };
        let mut body = [command.input, command.driver_input].concat();
        let room = command.output + command.driver_output;
        let response = if room > 0 { self.output } else { 0 }.to_ne_bytes();
        let mut bytes = command.number.to_ne_bytes().to_vec();
        if command.number & EXTENDED == 0 {
            if let Some(pointer) = body.first_chunk_mut().filter(|_| command.output > 0) {
                *pointer = response;
            }
            bytes.extend(counts(8 + body.len(), room, 4).concat());
        } else {
            bytes.extend(counts(command.input.len(), command.output, 8).concat());
            bytes.extend(response);
            bytes.extend(counts(command.driver_input.len(), command.driver_output, 8).concat());
            bytes.extend([0; 4]);
        }
        bytes.extend(body);
        self.memory.write(self.request, &bytes).unwrap();
        let len = bytes.len() as u64;
        let written = (self.file).write(self.memory, &mut self.process, self.request, len)?;
        assert_eq!(written, len);
        Ok(())
    }

    /// Runs a command whose response starts with a handle or a descriptor, and returns that.
    pub(crate) fn create(
        &mut self,
        number: u32,
        input: &[u8],
        output: usize,
    ) -> Result<u32, Errno> {
        Ok(u32_at(&self.command(&command(number, input, output))?, 0))
    }

    pub(crate) fn register(&mut self, start: u64, len: u64, access: u32) -> Result<u32, Errno> {
        self.create(9, &reg_mr(start, len, access), 12)
    }

    /// With the method, or with the command if it goes by `write`.
    pub(crate) fn deregister(&mut self, handle: u32) -> Result<(), Errno> {
        match self.by {
            By::Ioctl => drop(self.method((7, 1), &[attribute(0, 0, handle.into())])?),
            By::Write => drop(self.command(&command(13, &handle.to_ne_bytes(), 0))?),
        }
        Ok(())
    }
}

/// `ib_uverbs_reg_mr`, with the start as the iova.
pub(crate) fn reg_mr(start: u64, len: u64, access: u32) -> Vec<u8> {
    words(&[0, start, len, start, pair(0, access)])
}
