//! The rules for falling back from one source to the next.

use super::{PassedOver, PinError, PinErrorKind, Property, Provenance};

/// One request's way down a chain of sources.
///
/// [`PinSources`](super::PinSources) follows these rules. Use them for a chain of another kind of
/// memory, so that it falls back for the same reasons and reports in the same words.
///
/// ```
/// use pinfork_mm::host::{Fallback, PinError, Property};
///
/// let mut chain = Fallback::new(&[]);
/// let new = chain.attempt::<()>("new", &[], || Err(PinError::unavailable("no such call")))?;
/// let old = chain.attempt("old", &[Property::ReadOnly], || Ok("pinned"))?;
/// assert_eq!((new, old), (None, Some("pinned")));
/// assert_eq!(chain.provenance().lost(), [Property::ReadOnly]);
/// # Ok::<(), PinError>(())
/// ```
#[derive(Debug)]
pub struct Fallback<'a> {
    required: &'a [Property],
    provenance: Provenance,
}

impl<'a> Fallback<'a> {
    /// Starts a request that only a source with all of the `required` properties may serve.
    pub fn new(required: &'a [Property]) -> Self {
        Self {
            required,
            provenance: Provenance::default(),
        }
    }

    /// Tries the next source, unless it `lacks` something required. `None` means that it was
    /// passed over.
    ///
    /// # Errors
    ///
    /// [`PinErrorKind::Failed`] from `pin` ends the chain: a source that works has said no.
    pub fn attempt<T>(
        &mut self,
        source: &str,
        lacks: &[Property],
        pin: impl FnOnce() -> Result<T, PinError>,
    ) -> Result<Option<T>, PinError> {
        let pinned = match self.required.iter().find(|p| lacks.contains(p)) {
            Some(property) => Err(PinError::new(
                PinErrorKind::Refused,
                format!("it lacks {property}, which the caller requires"),
            )),
            None => pin(),
        };
        match pinned {
            Err(reason) if reason.kind() != PinErrorKind::Failed => {
                tracing::debug!(source, %reason, "passed over a pin source");
                let source = source.to_owned();
                (self.provenance.passed_over).push(PassedOver { source, reason });
                Ok(None)
            }
            pinned => {
                self.provenance.source = Some(source.to_owned());
                self.provenance.lost = lacks.to_vec();
                let named = |error: PinError| error.map(|why| format!("{source}: {why}"));
                pinned.map(Some).map_err(named)
            }
        }
    }

    /// How far the request has got.
    pub fn provenance(&self) -> &Provenance {
        &self.provenance
    }

    /// The error for a request that every source was passed over for.
    pub fn exhausted(&self) -> PinError {
        let passed_over = self.provenance.passed_over();
        if passed_over.is_empty() {
            return PinError::unavailable("the chain of pin sources is empty");
        }
        let refused = (passed_over.iter()).any(|p| p.reason.kind() == PinErrorKind::Refused);
        let reasons = passed_over.iter().map(ToString::to_string);
        let reasons = reasons.collect::<Vec<_>>().join("; ");
        let kind = match refused {
            true => PinErrorKind::Refused,
            false => PinErrorKind::Unavailable,
        };
        PinError::new(kind, format!("no pin source works here ({reasons})"))
    }
}
