//! A build in progress, which other threads wait for unless that would be a deadlock.

use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, ThreadId};

use once_cell::sync::Lazy;
use rustc_hash::FxHashMap;

use crate::sync::lock;

pub(super) struct Flight {
    builder: ThreadId,
    done: OnceLock<()>,
}

/// What each blocked thread waits for. It holds no cycle.
static WAITING: Lazy<Mutex<FxHashMap<ThreadId, Arc<Flight>>>> = Lazy::new(Mutex::default);

impl Flight {
    /// A build on this thread.
    pub fn new() -> Arc<Self> {
        Arc::new(Self { builder: thread::current().id(), done: OnceLock::new() })
    }

    pub fn land(&self) {
        self.done.get_or_init(|| ());
    }

    /// Waits for the build to end. It is false, at once, if the build waits for this thread, directly or through others.
    pub fn wait(self: Arc<Self>) -> bool {
        let this = thread::current().id();
        let mut waiting = lock(&WAITING);
        let chain = std::iter::successors(Some(&self), |flight| waiting.get(&flight.builder));
        if chain.take_while(|flight| flight.done.get().is_none()).any(|flight| flight.builder == this) {
            return false;
        }
        waiting.insert(this, self.clone());
        drop(waiting);
        self.done.wait();
        lock(&WAITING).remove(&this);
        true
    }
}
