//! A guest's `ioctl` or `write`, copied once and matched to its row of the allowlist.

use pinfork_provider::{Errno, GuestMemory};
use zerocopy::IntoBytes;

use crate::abi::methods::MethodId;
use crate::abi::methods::invoke_write::{self, CORE_IN, CORE_OUT, WRITE_CMD};
use crate::abi::{
    self, Attribute, CommandHeader, DRIVER_IN, DRIVER_OUT, EXTENDED, ExtendedHeader, Header,
    INLINE, PAGE_SIZE,
};
use crate::drivers::Driver;
use crate::schema::{Command, Rule};

/// What a guest asks. The attributes still have its pointers and descriptors.
pub(crate) struct GuestRequest {
    pub(crate) rule: Rule,
    pub(crate) attributes: Vec<Attribute>,
    /// Where the guest has the attributes, if the call is an ioctl.
    pub(crate) address: Option<u64>,
}

impl GuestRequest {
    /// With the checks of Linux's `ib_uverbs_ioctl`.
    pub(crate) fn from_ioctl(
        driver: &Driver,
        memory: &impl GuestMemory,
        argument: u64,
    ) -> Result<Self, Errno> {
        let header: Header = abi::read(memory, argument)?;
        let count = usize::from(header.attributes);
        if u64::from(header.length) > PAGE_SIZE
            || usize::from(header.length) != size_of::<Header>() + count * size_of::<Attribute>()
        {
            return Err(Errno::EINVAL);
        }
        if header.reserved1 != 0 || header.reserved2 != 0 {
            return Err(Errno::EPROTONOSUPPORT);
        }
        if header.driver_id != driver.id {
            return Err(Errno::EINVAL);
        }
        let id = MethodId {
            object: header.object,
            method: header.method,
        };
        let method = match id {
            invoke_write::METHOD => None,
            id => Some(driver.method(id)?),
        };

        let address = after::<Header>(argument)?;
        let mut attributes = vec![Attribute::default(); count];
        memory.read(address, attributes.as_mut_bytes())?;
        let rule = match method {
            Some(method) => Rule::Method(method),
            None => Rule::Command(invoked(driver, &attributes)?),
        };
        Ok(Self {
            rule,
            attributes,
            address: Some(address),
        })
    }

    /// The ioctl that does what a `write` does, with the checks of Linux's `ib_uverbs_write`.
    ///
    /// The host only gets ioctls. Linux would refuse a `write` once this process changed its
    /// credentials, and an ioctl says which outputs were filled.
    pub(crate) fn from_write(
        driver: &Driver,
        memory: &impl GuestMemory,
        address: u64,
        len: u64,
    ) -> Result<Self, Errno> {
        if len < size_of::<CommandHeader>() as u64 {
            return Err(Errno::EINVAL);
        }
        let header: CommandHeader = abi::read(memory, address)?;
        let command = driver.command(header.command)?;
        let body = after::<CommandHeader>(address)?;
        let (input, output) = match header.command & EXTENDED {
            0 => split_plain(command, &header, memory, body, len)?,
            _ => split_extended(&header, memory, body, len)?,
        };

        let mut attributes = Vec::with_capacity(5);
        attributes.push(Attribute::mandatory(WRITE_CMD, 8, command.number.into()));
        for (id, address, len) in input.parts(CORE_IN, DRIVER_IN) {
            let mut attribute = buffer(id, address, len)?;
            if len <= INLINE {
                attribute.data = 0;
                memory.read(address, &mut attribute.data.as_mut_bytes()[..len])?;
            }
            attributes.push(attribute);
        }
        for (id, address, len) in output.parts(CORE_OUT, DRIVER_OUT) {
            attributes.push(buffer(id, address, len)?);
        }
        Ok(Self {
            rule: Rule::Command(invoked(driver, &attributes)?),
            attributes,
            address: None,
        })
    }

    pub(crate) fn attribute(&self, id: u16) -> Option<&Attribute> {
        self.attributes.iter().find(|attribute| attribute.id == id)
    }
}

/// The command that INVOKE_WRITE carries. libibverbs probes for this method with a command that
/// has no request, and takes `ENOSPC` for a yes.
fn invoked(driver: &Driver, attributes: &[Attribute]) -> Result<&'static Command, Errno> {
    let find = |id| attributes.iter().find(|attribute| attribute.id == id);
    let number = find(WRITE_CMD).filter(|number| usize::from(number.len) == INLINE);
    let number = number.and_then(|number| u32::try_from(number.data).ok());
    let command = driver.command(number.ok_or(Errno::EINVAL)?)?;
    let len = |id| find(id).map_or(0, |attribute| usize::from(attribute.len));
    if len(CORE_IN) < command.request.least || len(CORE_OUT) < command.response.least {
        return Err(Errno::ENOSPC);
    }
    Ok(command)
}

/// The request or the response of a `write`: the command's own bytes, and then the driver's.
#[derive(Default)]
struct Body {
    address: u64,
    core: usize,
    driver: usize,
}

impl Body {
    fn split(address: u64, len: usize, core: usize) -> Result<Self, Errno> {
        let driver = len.checked_sub(core).ok_or(Errno::ENOSPC)?;
        Ok(Self {
            address,
            core,
            driver,
        })
    }

    /// The attribute's id, address and length for each part that is not empty.
    fn parts(&self, core_id: u16, driver_id: u16) -> impl Iterator<Item = (u16, u64, usize)> {
        let driver_address = self.address.saturating_add(self.core as u64);
        let parts = [
            (core_id, self.address, self.core),
            (driver_id, driver_address, self.driver),
        ];
        parts.into_iter().filter(|&(_, _, len)| len > 0)
    }
}

fn split_plain(
    command: &Command,
    header: &CommandHeader,
    memory: &impl GuestMemory,
    address: u64,
    len: u64,
) -> Result<(Body, Body), Errno> {
    let size = usize::from(header.in_words) * 4;
    if size as u64 != len {
        return Err(Errno::EINVAL);
    }
    let size = size - size_of::<CommandHeader>();
    let input = Body::split(address, size, command.request.known)?;
    if !command.has_response_pointer() {
        return Ok((input, Body::default()));
    }
    let (response, room) = (abi::read(memory, address)?, header.out_words);
    let output = Body::split(response, usize::from(room) * 4, command.response.known)?;
    Ok((input, output))
}

fn split_extended(
    header: &CommandHeader,
    memory: &impl GuestMemory,
    address: u64,
    len: u64,
) -> Result<(Body, Body), Errno> {
    let headers = size_of::<CommandHeader>() + size_of::<ExtendedHeader>();
    if len < headers as u64 {
        return Err(Errno::EINVAL);
    }
    let extended: ExtendedHeader = abi::read(memory, address)?;
    let body = |address, core: u16, driver: u16| Body {
        address,
        core: usize::from(core) * 8,
        driver: usize::from(driver) * 8,
    };
    let request = after::<ExtendedHeader>(address)?;
    let input = body(request, header.in_words, extended.driver_in_words);
    let response = extended.response;
    let output = body(response, header.out_words, extended.driver_out_words);
    if (headers + input.core + input.driver) as u64 != len
        || extended.reserved != 0
        || (response == 0) != (output.core + output.driver == 0)
    {
        return Err(Errno::EINVAL);
    }
    Ok((input, output))
}

fn buffer(id: u16, address: u64, len: usize) -> Result<Attribute, Errno> {
    let len = u16::try_from(len).or(Err(Errno::E2BIG))?;
    Ok(Attribute::mandatory(id, len, address))
}

/// The address that follows a `T` at `address`.
fn after<T>(address: u64) -> Result<u64, Errno> {
    (address.checked_add(size_of::<T>() as u64)).ok_or(Errno::EFAULT)
}
