//! The ordered chain of pin sources, and the rules for falling back along it.

use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, mem};

use super::sources::{self, IoUring, LockedMemory, Verbs, Vmsplice};
use super::{
    DevicePin, Fallback, HostPin, Owner, PassedOver, PinError, PinSource, Property, Provenance,
    Span,
};
use crate::Access;

/// Where host pins come from: the first source in the chain that works on this host.
///
/// | Source | Pins with | Lacks |
/// |---|---|---|
/// | `io_uring_buffers2` | `IORING_REGISTER_BUFFERS2` | read-only pins |
/// | `io_uring_buffers` | `IORING_REGISTER_BUFFERS`, if the kernel does not know the newer call | those, and shared descriptors |
/// | `verbs` | `ibv_reg_mr` on a RoCE or InfiniBand device | |
/// | your own, by [`with`](Self::with) | | |
/// | `locked_memory`, only by [`or_locked_memory`](Self::or_locked_memory) | `mlock` | a hold on the frames |
///
/// A chain holds no descriptor while it has no pins. It belongs to the process that made it: a
/// forked child gets [`Inherited`](super::PinErrorKind::Inherited), and makes its own.
///
/// ```
/// use pinfork_mm::host::{PinSources, Property};
///
/// let sources = PinSources::default().only(["io_uring"])?.require(Property::SharedDescriptors);
/// assert!(sources.names().eq(["io_uring_buffers2", "io_uring_buffers"]));
/// # Ok::<(), pinfork_mm::host::UnknownSource>(())
/// ```
#[derive(Clone)]
pub struct PinSources {
    sources: Vec<Link>,
    required: Vec<Property>,
    warned: Arc<AtomicBool>,
    owner: Arc<Owner>,
}

/// A source in a chain, which only the chain's own process drops.
#[derive(Clone)]
struct Link {
    source: Arc<dyn PinSource>,
    owner: Arc<Owner>,
    /// Where its devices are, for one that takes milliseconds to find that there is none.
    devices: Option<&'static Path>,
}

impl Deref for Link {
    type Target = dyn PinSource;

    fn deref(&self) -> &Self::Target {
        &*self.source
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if !self.owner.is_here() {
            // An embedder's source may close its device through a descriptor that the parent shares.
            mem::forget(self.source.clone());
        }
    }
}

impl Default for PinSources {
    fn default() -> Self {
        let empty = Self {
            sources: Vec::new(),
            required: Vec::new(),
            warned: Arc::default(),
            owner: Arc::new(Owner::new()),
        };
        let mut verbs = empty.link(Verbs::default());
        verbs.devices = Some(Path::new("/dev/infiniband"));
        let mut chain = empty.with(IoUring::buffers2()).with(IoUring::buffers());
        chain.sources.push(verbs);
        chain
    }
}

impl PinSources {
    /// Adds `source` after the others, but ahead of any that lacks [`Property::HoldsFrames`].
    ///
    /// It takes the place of a source of the same name.
    #[must_use]
    pub fn with(mut self, source: impl PinSource + 'static) -> Self {
        let link = self.link(source);
        let same = |other: &Link| same_name(other.name(), link.name());
        match self.sources.iter().position(same) {
            Some(index) => self.sources[index] = link,
            None => self.sources.push(link),
        }
        self.sources.sort_by_key(|s| !s.has(Property::HoldsFrames));
        self
    }

    /// Opts in to locked memory as the last resort, for a device mirror on a host with no pins.
    ///
    /// The first such pin logs a warning, and [`Provenance::is_degraded`] tells of each. It is
    /// never evidence about the host.
    #[must_use]
    pub fn or_locked_memory(self) -> Self {
        self.with(LockedMemory)
    }

    /// Keeps the named sources, in the chain's order.
    ///
    /// Case, surrounding space and `-` for `_` do not matter, and `io_uring` names both of its
    /// calls. `vmsplice`, named alone, is the negative control: a reference to a page that is no
    /// pin, which the experiment must refute.
    pub fn only<N: AsRef<str>>(
        mut self,
        names: impl IntoIterator<Item = N>,
    ) -> Result<Self, UnknownSource> {
        let names: Vec<N> = names.into_iter().collect();
        let mut names: Vec<&str> = names.iter().map(|name| name.as_ref().trim()).collect();
        names.retain(|name| !name.is_empty());
        if matches!(names[..], [name] if same_name(name, sources::VMSPLICE)) {
            self.sources = vec![self.link(Vmsplice)];
            return Ok(self);
        }
        let selects = |name: &str, source: &str| {
            same_name(name, source)
                || same_name(name, "io_uring")
                    && [sources::BUFFERS2, sources::BUFFERS].contains(&source)
        };
        if let Some(name) = (names.iter()).find(|name| !self.names().any(|s| selects(name, s))) {
            return Err(UnknownSource {
                name: (*name).to_owned(),
                known: self.names().collect::<Vec<_>>().join(", "),
            });
        }
        (self.sources).retain(|source| names.iter().any(|name| selects(name, source.name())));
        Ok(self)
    }

    /// Passes over every source that lacks `property`, sooner than fall back to it.
    #[must_use]
    pub fn require(mut self, property: Property) -> Self {
        self.required.push(property);
        self
    }

    /// The sources' names, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.sources.iter().map(|source| source.name())
    }

    /// Pins `span` with the first source that works.
    ///
    /// This is how a memory manager of your own holds a guest's frames on the host.
    pub fn pin(&self, span: Span, access: Access) -> Result<HostPin, PinError> {
        self.pin_traced(span, access, &mut Provenance::default())
    }

    /// As [`pin`](Self::pin), but `provenance` says how far the chain got even if it failed.
    pub(super) fn pin_traced(
        &self,
        span: Span,
        access: Access,
        provenance: &mut Provenance,
    ) -> Result<HostPin, PinError> {
        let mut chain = Fallback::new(&self.required);
        let device = self.first_pin(&mut chain, &span, access);
        provenance.clone_from(chain.provenance());
        let device = device?;
        self.warn_once(provenance);
        let (provenance, owner) = (provenance.clone(), self.owner.clone());
        Ok(HostPin::new(device, span, access, provenance, owner))
    }

    fn first_pin(
        &self,
        chain: &mut Fallback<'_>,
        span: &Span,
        access: Access,
    ) -> Result<Box<dyn DevicePin>, PinError> {
        if !self.owner.is_here() {
            return Err(PinError::inherited());
        }
        for source in &self.sources {
            let mut lacks = Property::ALL.to_vec();
            lacks.extend(self.required.iter().filter(|p| !Property::ALL.contains(p)));
            lacks.retain(|&property| !source.has(property));
            let admitted = admit(source.name(), chain.provenance().passed_over());
            let pin = || admitted.and_then(|()| source.pin(span.clone(), access));
            if let Some(device) = chain.attempt(source.name(), &lacks, pin)? {
                return Ok(device);
            }
        }
        Err(chain.exhausted())
    }

    /// The chain of the one source that `provenance` names.
    pub(super) fn narrowed_to(mut self, provenance: &Provenance) -> Self {
        (self.sources).retain(|source| Some(source.name()) == provenance.source());
        self
    }

    /// A chain of one for each later source that might do what that of `provenance` cannot.
    pub(super) fn after(&self, provenance: &Provenance) -> Vec<Self> {
        let from_it = (self.sources.iter()).skip_while(|s| Some(s.name()) != provenance.source());
        let worth_trying =
            |link: &&Link| link.name() != sources::BUFFERS && link.devices.is_none_or(Path::exists);
        let alone = |link: &Link| Self {
            sources: vec![link.clone()],
            ..self.clone()
        };
        from_it.skip(1).filter(worth_trying).map(alone).collect()
    }

    fn link(&self, source: impl PinSource + 'static) -> Link {
        Link {
            source: Arc::new(source),
            owner: self.owner.clone(),
            devices: None,
        }
    }

    fn warn_once(&self, provenance: &Provenance) {
        if provenance.is_degraded() && !self.warned.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                source = provenance.source(),
                "no real host pin is available, so memory is only locked: the kernel may still \
                 move it under a device"
            );
        }
    }
}

/// Whether `source` may be tried at all, after those in `earlier`.
fn admit(source: &str, earlier: &[PassedOver]) -> Result<(), PinError> {
    // A newer call that is forbidden, not unknown, is someone's decision about io_uring pins.
    let forbidden = |newer: &PassedOver| {
        newer.source == sources::BUFFERS2
            && !matches!(
                newer.reason.raw_os_error(),
                Some(libc::EINVAL | libc::ENOTTY)
            )
    };
    if source == sources::BUFFERS && earlier.iter().any(forbidden) {
        let why = "it stands in only for a newer call that the kernel does not know";
        return Err(PinError::unavailable(why));
    }
    Ok(())
}

fn same_name(a: &str, b: &str) -> bool {
    let plain = |c: u8| {
        if c == b'-' {
            b'_'
        } else {
            c.to_ascii_lowercase()
        }
    };
    a.bytes().map(plain).eq(b.bytes().map(plain))
}

impl fmt::Debug for PinSources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PinSources")
            .field("sources", &self.names().collect::<Vec<_>>())
            .field("required", &self.required)
            .finish_non_exhaustive()
    }
}

/// A name given to [`PinSources::only`] is not in the chain.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name:?} is not a pin source here; choose among {known}, or vmsplice alone")]
pub struct UnknownSource {
    name: String,
    known: String,
}
