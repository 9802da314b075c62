//! Scenarios of pins, forks and mapping calls, and two things that play them: the manager, and a
//! model too simple to be wrong in the same way. The fuzz target uses this too.

#![allow(dead_code, reason = "each program that includes this uses a part")]
#![allow(clippy::cast_possible_truncation, reason = "lengths here are small")]

pub(crate) mod cpu;
pub(crate) mod machine;
pub(crate) mod model;
pub(crate) mod op;
pub(crate) mod random;
pub(crate) mod recording;
