//! The list of every cache in the process.

use std::fmt;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::store::{Counts, Store};
use crate::plan::Plan;
use crate::sync::lock;

static STORES: Mutex<Vec<Weak<Store>>> = Mutex::new(Vec::new());

pub(super) fn register(name: String, capacity: usize) -> Arc<Store> {
    let store = Arc::new(Store::new(name, capacity));
    let mut stores = lock(&STORES);
    stores.retain(|other| other.strong_count() > 0);
    stores.push(Arc::downgrade(&store));
    store
}

/// One cache's figures when it was listed, and a handle to it. Clearing a cache keeps its counts.
#[derive(Clone)]
#[non_exhaustive]
pub struct CacheInfo {
    /// The function's path, such as `my_crate::Norm::forward`, or the name given to [`Cache::new`](super::Cache::new).
    pub name: String,
    /// The entries that it holds.
    pub len: usize,
    /// The most that it holds.
    pub capacity: usize,
    /// Lookups that found an entry, or waited for another thread to build it.
    pub hits: u64,
    /// Lookups that found none.
    pub misses: u64,
    /// Entries that were dropped to make room.
    pub evictions: u64,
    /// The time spent building, failed builds included.
    pub build_time: Duration,
    store: Weak<Store>,
}

impl CacheInfo {
    pub(super) fn of(store: &Arc<Store>) -> Self {
        let Counts { hits, misses, evictions, build_time } = store.counts();
        let (name, len, capacity) = (store.name.clone(), store.len(), store.capacity);
        Self { name, len, capacity, hits, misses, evictions, build_time, store: Arc::downgrade(store) }
    }

    /// Drops the cache's entries. Plans that are still held keep working.
    pub fn clear(&self) {
        self.store.upgrade().inspect(|store| store.clear());
    }

    /// The plans that a `#[gpu_jit]` function holds now, oldest first.
    pub fn plans(&self) -> Vec<Plan> {
        self.store.upgrade().map(|store| store.plans()).unwrap_or_default()
    }
}

impl fmt::Display for CacheInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, len, capacity, hits, misses, evictions, build_time, .. } = self;
        write!(f, "{name}: {len} of {capacity} kept, {hits} hits, {misses} misses, {evictions} evictions")?;
        write!(f, ", {build_time:.1?} building")
    }
}

impl fmt::Debug for CacheInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

fn stores() -> Vec<Arc<Store>> {
    lock(&STORES).iter().filter_map(Weak::upgrade).collect()
}

fn named(name: &str) -> impl Iterator<Item = Arc<Store>> {
    let is_whole = |before: &str| before.is_empty() || before.ends_with("::");
    stores().into_iter().filter(move |store| store.name.strip_suffix(name).is_some_and(is_whole))
}

/// Every cache, in the order of first use. A function's appears with its first call.
pub fn list() -> Vec<CacheInfo> {
    stores().iter().map(CacheInfo::of).collect()
}

/// The first cache whose path ends in `name`: `forward`, `Norm::forward`, or the whole of it.
pub fn find(name: &str) -> Option<CacheInfo> {
    named(name).next().as_ref().map(CacheInfo::of)
}

/// Clears each cache whose path ends in `name`, and gives their number.
pub fn clear(name: &str) -> usize {
    named(name).map(|store| store.clear()).count()
}

/// Clears every cache.
pub fn clear_all() {
    stores().iter().for_each(|store| store.clear());
}
