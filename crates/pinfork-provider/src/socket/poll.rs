//! The events of `poll`.

const POLLIN: i16 = 0x1;
pub(super) const POLLPRI: i16 = 0x2;
pub(super) const POLLOUT: i16 = 0x4;
pub(super) const POLLERR: i16 = 0x8;
const POLLRDNORM: i16 = 0x40;
pub(super) const POLLWRNORM: i16 = 0x100;
pub(super) const POLLWRBAND: i16 = 0x200;
pub(super) const READABLE: i16 = POLLIN | POLLRDNORM;
