//! Lays requests out in a guest's memory, as libibverbs does.

use pinfork_provider::Errno;
use pinfork_uverbs::{DeviceFile, PinMemory, Proxy};
use zerocopy::{Immutable, IntoBytes};

use crate::card::Card;
use crate::guest::Descriptors;
use crate::names::invoke_write::{CORE_IN, CORE_OUT, WRITE_CMD};
use crate::names::*;
use crate::structures::{Attribute, Header, RegMr, parse, zeros};

/// A mandatory attribute.
pub fn attribute(id: u16, len: usize, data: u64) -> Attribute {
    Attribute {
        id,
        len: len.try_into().unwrap(),
        flags: MANDATORY,
        reserved: 0,
        data,
    }
}

/// An attribute whose value lies in it.
pub fn number(id: u16, value: impl IntoBytes + Immutable) -> Attribute {
    attribute(id, value.as_bytes().len(), parse(value.as_bytes()))
}

/// An attribute with an object's handle, or with a descriptor.
pub fn handle(id: u16, value: impl Into<i64>) -> Attribute {
    attribute(id, 0, value.into().cast_unsigned())
}

/// How a command reaches the device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum By {
    Ioctl,
    Write,
}

/// A command's number, its request and the driver's, and the room for both responses.
#[derive(Default)]
pub struct Command<'a> {
    pub number: u32,
    pub input: &'a [u8],
    pub driver_input: &'a [u8],
    pub output: usize,
    pub driver_output: usize,
}

/// With room for the whole response.
pub fn command(number: u32, input: &[u8]) -> Command<'_> {
    Command {
        number,
        input,
        output: cmd::sizes(number).map_or(0, |(_, response)| response),
        ..Command::default()
    }
}

/// One thread of a guest. It uses three pages: for attributes, for inputs and for outputs.
pub struct Client<'a, M> {
    pub memory: &'a M,
    pub process: Descriptors,
    pub file: DeviceFile,
    pub driver: u32,
    pub by: By,
    pub request: u64,
    pub input: u64,
    pub output: u64,
}

impl<'a, M: PinMemory> Client<'a, M> {
    pub fn open(proxy: &Proxy, card: &Card, driver: u32, memory: &'a M, pages: u64) -> Self {
        let (host, node) = card.open(driver);
        let file = proxy.open_on(host, &node, &Descriptors::default());
        Self::on(file.unwrap(), driver, memory, pages)
    }

    /// On a device that is open already, which may be a real one.
    pub fn on(file: DeviceFile, driver: u32, memory: &'a M, pages: u64) -> Self {
        Self {
            memory,
            file,
            process: Descriptors::default(),
            driver,
            by: By::Ioctl,
            request: pages,
            input: pages + 4096,
            output: pages + 8192,
        }
    }

    /// An output that Linux demands, and that the test does not read.
    pub fn unread(&self, id: u16, len: usize) -> Attribute {
        attribute(id, len, self.output.wrapping_add(2048))
    }

    /// Another thread, with pages of its own.
    pub fn thread(&self, pages: u64) -> Self {
        Self {
            process: self.process.clone(),
            file: self.file.clone(),
            request: pages,
            input: pages + 4096,
            output: pages + 8192,
            ..*self
        }
    }

    pub fn load(&self, address: u64, len: usize) -> Result<Vec<u8>, Errno> {
        let mut bytes = vec![0; len];
        self.memory.read(address, &mut bytes).map(|()| bytes)
    }

    /// An input attribute, inline or at `offset` in the page of inputs.
    pub fn input(&self, id: u16, offset: u64, bytes: &[u8]) -> Attribute {
        if bytes.len() <= 8 {
            return attribute(id, bytes.len(), parse(bytes));
        }
        self.memory.write(self.input + offset, bytes).unwrap();
        attribute(id, bytes.len(), self.input + offset)
    }

    /// Stores an ioctl's argument at [`request`](Self::request).
    pub fn lay_out(&self, (object, method): MethodId, attributes: &[Attribute]) {
        let header = Header {
            length: (HEADER + size_of_val(attributes)).try_into().unwrap(),
            object,
            method,
            count: attributes.len().try_into().unwrap(),
            driver: self.driver,
            ..zeros()
        };
        let bytes = [header.as_bytes(), attributes.as_bytes()].concat();
        self.memory.write(self.request, &bytes).unwrap();
    }

    pub fn ioctl(&mut self) -> Result<(), Errno> {
        (self.file).ioctl(self.memory, &mut self.process, VERBS_IOCTL, self.request)
    }

    /// Returns the attributes as the call left them.
    pub fn method(
        &mut self,
        id: MethodId,
        attributes: &[Attribute],
    ) -> Result<Vec<Attribute>, Errno> {
        self.lay_out(id, attributes);
        self.ioctl()?;
        let bytes = self.load(self.request + HEADER as u64, size_of_val(attributes))?;
        Ok(bytes.chunks(ATTRIBUTE).map(parse).collect())
    }

    /// The attributes of the INVOKE_WRITE that carries `command`.
    pub fn invocation(&self, command: &Command<'_>) -> Vec<Attribute> {
        let driver_output = self.output.wrapping_add(command.output as u64);
        let mut attributes = vec![
            number(WRITE_CMD, u64::from(command.number)),
            self.input(CORE_IN, 0, command.input),
            attribute(CORE_OUT, command.output, self.output),
            self.input(UHW_IN, 2048, command.driver_input),
            attribute(UHW_OUT, command.driver_output, driver_output),
        ];
        attributes.retain(|attribute| attribute.len > 0);
        attributes
    }

    /// Returns the response, with the driver's after it.
    pub fn command(&mut self, command: &Command<'_>) -> Result<Vec<u8>, Errno> {
        match self.by {
            By::Ioctl => drop(self.method(invoke_write::METHOD, &self.invocation(command))?),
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
        if command.number & cmd::EXTENDED == 0 {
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
    pub fn create(&mut self, number: u32, input: &[u8]) -> Result<u32, Errno> {
        Ok(parse(&self.command(&command(number, input))?))
    }

    /// The same, with a request of zeros.
    pub fn create_plain(&mut self, number: u32) -> Result<u32, Errno> {
        let (size, _) = cmd::sizes(number).unwrap();
        self.create(number, &vec![0; size])
    }

    pub fn register(&mut self, start: u64, len: u64, access: u32) -> Result<u32, Errno> {
        self.create(cmd::REG_MR, region(start, len, access).as_bytes())
    }

    pub fn register_by_method(&mut self, region: RegMr) -> Result<u32, Errno> {
        let attributes = [
            handle(reg_mr::HANDLE, 0),
            handle(reg_mr::PD, region.pd),
            self.unread(reg_mr::LKEY, 4),
            self.unread(reg_mr::RKEY, 4),
            number(reg_mr::ADDR, region.start),
            number(reg_mr::LENGTH, region.length),
            number(reg_mr::IOVA, region.iova),
            number(reg_mr::ACCESS_FLAGS, region.access),
        ];
        Ok(parse(
            self.method(reg_mr::METHOD, &attributes)?[0].data.as_bytes(),
        ))
    }

    /// `method` is REG_DMABUF_MR or REG_MR.
    pub fn register_dma_buf(
        &mut self,
        method: MethodId,
        descriptor: i32,
        len: u64,
    ) -> Result<u32, Errno> {
        let attributes = match method {
            reg_mr::METHOD => [
                handle(reg_mr::HANDLE, 0),
                handle(reg_mr::FD, descriptor),
                number(reg_mr::FD_OFFSET, 0_u64),
                number(reg_mr::LENGTH, len),
            ],
            _ => [
                handle(reg_dmabuf_mr::HANDLE, 0),
                number(reg_dmabuf_mr::FD, descriptor),
                number(reg_dmabuf_mr::OFFSET, 0_u64),
                number(reg_dmabuf_mr::LENGTH, len),
            ],
        };
        Ok(parse(self.method(method, &attributes)?[0].data.as_bytes()))
    }

    /// With the method, or with the command if it goes by `write`.
    pub fn deregister(&mut self, mr: u32) -> Result<(), Errno> {
        match self.by {
            By::Ioctl => drop(self.method(destroy_mr::METHOD, &[handle(destroy_mr::HANDLE, mr)])?),
            By::Write => drop(self.command(&command(cmd::DEREG_MR, mr.as_bytes()))?),
        }
        Ok(())
    }
}

/// A region whose iova is its start.
pub fn region(start: u64, length: u64, access: u32) -> RegMr {
    RegMr {
        start,
        length,
        iova: start,
        access,
        ..zeros()
    }
}
