//! A GPU, and the chain of sources that its buffers come from.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use pinfork_mm::host::Fallback;

use crate::sys::{Context, Gdr, Memory, PinCall};
use crate::{Buffer, Property, Result};

/// One GPU. Its buffers come from the first of these sources that works.
///
/// | Source | Is used | Lacks |
/// |---|---|---|
/// | `gdr_pin_buffer_v2` | first | [`Property::ForcePcie`], unless the driver vouches for it |
/// | `gdr_pin_buffer` | if the newer call is absent, or gives `EINVAL` or `ENOTTY` to a plain request | that |
/// | `host_memory` | after [`or_host_memory`](Self::or_host_memory), if GDRCopy does not open or cannot map this GPU | that, and [`Property::DeviceMemory`] |
///
/// Any other error is the caller's answer. A `Gpu` and its buffers belong to the process that
/// made them: a forked child gets [`Inherited`](crate::PinErrorKind::Inherited), and dropping them there releases
/// nothing of the parent's.
#[derive(Debug)]
pub struct Gpu {
    pub(crate) context: Arc<Context>,
    gdr: OnceLock<Result<Arc<Gdr>>>,
    required: Vec<Property>,
    allows_host_memory: bool,
    has_warned: AtomicBool,
}

impl Gpu {
    /// Loads CUDA and takes the primary context of the GPU with this ordinal, which is the one
    /// that CUDA's runtime uses. Every call leaves the thread's current context as it was.
    ///
    /// # Errors
    ///
    /// [`Unavailable`](crate::PinErrorKind::Unavailable), with the reason, if there is no such GPU to use.
    pub fn open(ordinal: u32) -> Result<Self> {
        Ok(Self {
            context: Context::open(ordinal)?,
            gdr: OnceLock::new(),
            required: Vec::new(),
            allows_host_memory: false,
            has_warned: AtomicBool::new(false),
        })
    }

    /// Opts in to page-locked host memory, mapped for the GPU, where GDRCopy does not open or
    /// cannot map this GPU's memory.
    ///
    /// The first such buffer logs a warning, and [`is_degraded`](crate::Provenance::is_degraded)
    /// tells of each.
    #[must_use]
    pub fn or_host_memory(mut self) -> Self {
        self.allows_host_memory = true;
        self
    }

    /// Refuses every source that lacks `property`, sooner than fall back to it.
    /// [`Property::ForcePcie`] also asks for `GDR_PIN_FLAG_FORCE_PCIE`.
    #[must_use]
    pub fn require(mut self, property: Property) -> Self {
        self.required.push(property);
        self
    }

    /// What the driver calls this GPU.
    pub fn name(&self) -> &str {
        self.context.name()
    }

    /// A buffer of `len` zero bytes, from the first source that works.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        self.context.check_owner()?;
        let mut chain = Fallback::new(&self.required);
        let force_pcie = self.required.contains(&Property::ForcePcie);
        let mut memory = self.map_device_memory(&mut chain, len, force_pcie)?;
        if memory.is_none() && self.allows_host_memory {
            let lacks = [Property::DeviceMemory, Property::ForcePcie];
            memory = chain.attempt("host_memory", &lacks, || {
                Memory::host_allocated(&self.context, len)
            })?;
        }
        let memory = memory.ok_or_else(|| chain.exhausted())?;
        if chain.provenance().is_degraded() && !self.has_warned.swap(true, Ordering::Relaxed) {
            let last_try = chain.provenance().passed_over().last();
            tracing::warn!(
                cause = last_try.map(|source| source.reason().to_string()),
                "GDRCopy is unavailable, so buffers are in host memory, which the GPU reaches \
                 more slowly than its own"
            );
        }
        Buffer::zeroed(memory, chain.provenance().clone())
    }

    /// Tries GDRCopy's two calls.
    pub(crate) fn map_device_memory(
        &self,
        chain: &mut Fallback<'_>,
        len: usize,
        force_pcie: bool,
    ) -> Result<Option<Memory>> {
        let map = |call| Memory::gdr_mapped(&self.gdr()?, len, call);
        // A library may drop the flag in silence on an old driver, so the driver is asked first.
        let lacks = match self
            .gdr()
            .is_ok_and(|gdr| !gdr.vouches_for_force_pcie(force_pcie))
        {
            true => &[Property::ForcePcie][..],
            false => &[],
        };
        let newer = chain.attempt("gdr_pin_buffer_v2", lacks, || {
            map(PinCall::Newer { force_pcie })
        })?;
        match newer {
            Some(memory) => Ok(Some(memory)),
            None => chain.attempt("gdr_pin_buffer", &[Property::ForcePcie], || {
                map(PinCall::Older)
            }),
        }
    }

    pub(crate) fn gdr(&self) -> Result<Arc<Gdr>> {
        self.gdr.get_or_init(|| Gdr::open(&self.context)).clone()
    }
}
