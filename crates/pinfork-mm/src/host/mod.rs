//! The kernel that runs this process: long-term pins on it, and the experiment on its fork.
//!
//! ```
//! use pinfork_mm::host::{self, PinSources};
//!
//! let found = host::confirm(&PinSources::default());
//! for passed_over in found.provenance().passed_over() {
//!     println!("{passed_over}");
//! }
//! match found.verdict().evidence() {
//!     Some(evidence) => assert_eq!(evidence.subject(), &pinfork_mm::Identity::HOST),
//!     None => println!("{}", found.verdict()),
//! }
//! ```

mod chain;
mod claims;
mod confirm;
mod error;
mod fallback;
mod kernel;
mod pin;
mod source;
mod sources;
mod subject;
mod sys;
#[cfg(test)]
mod tests;

pub use chain::{PinSources, UnknownSource};
pub use confirm::{HostReport, confirm, confirm_thoroughly};
pub use error::{PinError, PinErrorKind};
pub use fallback::Fallback;
pub use pin::{HostPin, PassedOver, Provenance};
pub use source::{DevicePin, PinSource, Property};
pub use sys::owner::Owner;
pub use sys::span::{Mapped, Span};
