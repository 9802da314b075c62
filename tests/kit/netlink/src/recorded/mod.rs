//! Replays what Linux answered. See `tests/recordings/linux-nldev/README.md`.

pub mod process;
pub mod raw;
pub mod replay;
pub mod step;
