//! What pinfork's tests share: real clients, the VM and the rule for tests that cannot run.
//!
//! A test names what it needs, and `tests/install` provides it:
//!
//! ```
//! use pinfork_testkit::{Need, require};
//!
//! require!(Need::Program("sh"));
//! ```

mod cases;
mod deny;
mod gpu;
mod need;
mod output;
mod tools;

pub use cases::recorded_cases;
pub use deny::{Deny, deny_in};
pub use gpu::{cuda_toolkit, stand_in_for_cuda, stand_in_for_gdrcopy};
pub use need::{Need, available, cannot_run};
pub use output::{Ran, run};
pub use tempfile::TempDir;
pub use tools::{compile, compile_with_conda, conda, copy_program, fixture, scratch, unpack, vm};
