//! The guests' sysfs, kept in step with their devices.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use pinfork_devices::{SysfsOptions, SysfsTree};
use pinfork_provider::Inventory;

/// Network interfaces come and go without any change to the inventory.
const MAX_AGE: Duration = Duration::from_secs(1);

pub(crate) struct Sysfs {
    options: SysfsOptions,
    latest: Mutex<Option<Built>>,
}

struct Built {
    tree: Arc<SysfsTree>,
    inventory: Inventory,
    at: Instant,
}

impl Sysfs {
    pub(crate) fn new(options: SysfsOptions) -> Self {
        Self {
            options,
            latest: Mutex::default(),
        }
    }

    pub(crate) fn tree_of(&self, inventory: Inventory) -> Arc<SysfsTree> {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        latest.take_if(|built| built.inventory != inventory || built.at.elapsed() > MAX_AGE);
        let built = latest.get_or_insert_with(|| Built {
            tree: Arc::new(SysfsTree::new(&inventory, &self.options)),
            inventory,
            at: Instant::now(),
        });
        Arc::clone(&built.tree)
    }
}
