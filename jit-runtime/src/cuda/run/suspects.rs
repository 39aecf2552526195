//! The plans that a fault may have come from. It shows at whatever call of the driver comes after it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::error::{Error, ErrorKind};
use crate::sync::lock;

const MAX_NAMES: usize = 32;

/// The plans that ran since the last synchronisation that ended well.
#[derive(Default)]
pub(super) struct Suspects {
    /// The number of synchronisations begun.
    epoch: AtomicU64,
    names: Mutex<Vec<(u64, Arc<str>)>>,
}

/// A plan's name, and one more than the epoch in which it was last noted.
pub(super) struct Suspect(pub Arc<str>, AtomicU64);

impl Suspect {
    pub fn new(name: &str) -> Self {
        Self(name.into(), AtomicU64::new(0))
    }
}

impl Suspects {
    /// To call once the plan's work is enqueued. Most launches take no lock.
    #[inline]
    pub fn note(&self, Suspect(name, noted): &Suspect) {
        let epoch = self.epoch.load(Relaxed);
        if noted.load(Relaxed) != epoch + 1 {
            noted.store(epoch + 1, Relaxed);
            let mut names = lock(&self.names);
            names.retain(|(_, other)| other != name);
            if names.len() == MAX_NAMES {
                names.remove(0);
            }
            names.push((epoch, name.clone()));
        }
    }

    /// Starts a wait, and gives what [`Self::clear`] takes if it ends well.
    pub fn begin_wait(&self) -> u64 {
        self.epoch.fetch_add(1, Relaxed)
    }

    pub fn clear(&self, epoch: u64) {
        lock(&self.names).retain(|(noted, _)| *noted > epoch);
    }

    #[cold]
    pub fn blame(&self, error: Error) -> Error {
        let names: Vec<_> = lock(&self.names).iter().map(|(_, name)| format!("`{name}`")).collect();
        if names.is_empty() || error.kind() != ErrorKind::Device {
            return error;
        }
        error.context(format_args!("the GPU failed while or after it ran {}", names.join(", ")))
    }
}
