//! The memory behind tensors, and what has been derived from its contents.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::backend::Memory;
use crate::device::Device;

/// One allocation. Every `Arc` of it is a user's handle; work in flight holds none.
pub(crate) struct Storage {
    pub device: Device,
    /// Never 0, and never used again.
    pub id: u64,
    /// Counts the times that it was lent for writing.
    pub version: u64,
    pub bytes: usize,
    pub memory: Box<dyn Memory>,
    /// Whether it is mapped from a file, and so must be copied before a write.
    pub read_only: bool,
    shelf: OnceLock<Arc<Shelf>>,
}

/// What was computed from one version of a storage, by a hash of how, and from what else.
pub(crate) type Shelf = Mutex<FxHashMap<[u8; 32], Derived>>;

pub(crate) struct Derived {
    pub memory: Arc<dyn Memory>,
    /// The shelves of its sources. It is of no more use once one of them has gone.
    pub sources: Vec<Weak<Shelf>>,
    /// The ids of the plans that have used it. It goes with the last of them.
    pub users: FxHashSet<u64>,
}

impl Storage {
    #[inline]
    pub fn new(device: &Device, memory: Box<dyn Memory>, bytes: usize) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        Self { device: device.clone(), id, version: 0, bytes, memory, read_only: false, shelf: OnceLock::new() }
    }

    pub fn shelf(&self) -> &Arc<Shelf> {
        self.shelf.get_or_init(Arc::default)
    }

    /// Starts the next version, and drops what was derived from this one.
    #[inline]
    pub fn begin_write(&mut self) {
        self.version += 1;
        self.shelf.take();
    }
}
