//! The guest's mappings of a device file.
//!
//! The kernel frees a queue's memory only once the queue is destroyed and also unmapped, so the
//! guest stays charged for it until then.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pinfork_provider::Errno;

use crate::Limit;
use crate::context::Context;
use crate::limits::Charge;

/// What is mapped of one file, by offset.
#[derive(Default)]
pub(crate) struct Mappings(Mutex<BTreeMap<u64, Mapped>>);

#[derive(Default)]
struct Mapped {
    count: usize,
    /// For the queues at this offset that the driver has let go of.
    charges: Vec<Arc<Charge>>,
}

impl Mappings {
    /// Keeps the charge for a destroyed queue for as long as any of its `offsets` is mapped.
    pub(crate) fn keep_while_mapped(&self, charge: Charge, offsets: &[u64]) {
        let charge = Arc::new(charge);
        let mut table = self.lock();
        for offset in offsets {
            if let Some(mapped) = table.get_mut(offset) {
                mapped.charges.push(Arc::clone(&charge));
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<u64, Mapped>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One mapping, which keeps its file open and counts as an object.
pub(crate) struct Mapping {
    context: Arc<Context>,
    offset: u64,
    _charge: Charge,
}

impl Mapping {
    pub(crate) fn new(context: &Arc<Context>, offset: u64) -> Result<Self, Errno> {
        let charge = context.budget.charge(Limit::Objects, 1)?;
        context.mappings.lock().entry(offset).or_default().count += 1;
        Ok(Self {
            context: Arc::clone(context),
            offset,
            _charge: charge,
        })
    }
}

impl AsFd for Mapping {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.context.as_fd()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if let Entry::Occupied(mut mapped) = self.context.mappings.lock().entry(self.offset) {
            mapped.get_mut().count -= 1;
            if mapped.get().count == 0 {
                mapped.remove();
            }
        }
    }
}
