//! The iWARP port mapper's messages (`drivers/infiniband/core/iwpm_msg.c`), which Linux takes from
//! any process and runs as dumps.
//!
//! Departure: there is no port mapping here, so a well-formed message changes nothing.

use pinfork_nldev::{AttributeId, MessageView};

use crate::Errno;
use crate::nldev::Dump;

/// The dump that answers `operation`, which holds only its end.
pub(super) fn dump(operation: u16, message: &MessageView<'_>) -> Result<Dump, Errno> {
    // The least lengths of attributes 1, 2 and so on, all of which must be there.
    let lengths: &[usize] = match operation {
        // HANDLE_ERR, MAPINFO_NUM and HELLO.
        5 => &[4, 2],
        7 => &[4, 4, 4],
        8 => &[2],
        // The others answer a request of the kernel's, or register a mapper.
        0..=2 | 4 | 6 => return Ok(Dump::empty(Err(Errno::EINVAL))),
        _ => return Err(Errno::EINVAL),
    };
    let is_well_formed = (1..).map(AttributeId::new).zip(lengths).all(|(id, &len)| {
        let mut given = message
            .attributes()
            .filter(|each| each.id() == id)
            .peekable();
        given.peek().is_some() && given.all(|each| each.payload().len() >= len)
    });
    Ok(Dump::empty(if is_well_formed {
        Ok(())
    } else {
        Err(Errno::EINVAL)
    }))
}
