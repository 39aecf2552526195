//! Device memory.

use std::sync::Arc;

use super::context::Context;
use super::release::Retired;
use crate::backend::Memory;
use crate::cuda::api::driver::{Driver, fetch};
use crate::error::{ErrorKind, Result};
use crate::sync::lock;

pub(super) struct Allocation {
    context: &'static Context,
    address: usize,
    bytes: usize,
    pooled: bool,
}

impl Context {
    /// Takes from the device's pool in stream order, if there is a pool. Within a capture that would
    /// give memory that exists only while the graph runs, so there it allocates at once.
    pub(super) fn allocate(&'static self, bytes: usize, stream: usize, has_pool: bool) -> Result<Arc<Allocation>> {
        let bytes = bytes.max(1);
        let attempt = || {
            self.enqueue(stream, |capturing| {
                let (pooled, _relaxed) = (has_pool && !capturing, self.relax());
                if !has_pool && !capturing {
                    // To allocate there may wait as well.
                    self.sweep();
                }
                // SAFETY: the pointer is to a local, and the stream is live.
                let address = unsafe {
                    match pooled {
                        true => fetch!(self.driver, cuMemAllocAsync(bytes, stream)),
                        false => fetch!(self.driver, cuMemAlloc_v2(bytes)),
                    }
                }?;
                Ok(Arc::new(Allocation { context: self, address, bytes, pooled }))
            })
        };
        let allocation = attempt()
            .or_else(|error| match error.kind() {
                // What has been dropped may come free only when the work that uses it ends.
                ErrorKind::OutOfMemory if self.synchronize(self.stream).is_ok() => attempt(),
                _ => Err(error),
            })
            .map_err(|error| self.suspects.blame(error).context(format_args!("allocating {bytes} bytes on the GPU")))?;
        lock(&self.allocations).insert(allocation.address, Arc::downgrade(&allocation));
        Ok(allocation)
    }

    /// The allocation of ours that holds `address`.
    pub(super) fn allocation_at(&self, address: usize) -> Option<Arc<Allocation>> {
        let nearest = lock(&self.allocations).range(..=address).next_back()?.1.upgrade();
        nearest.filter(|allocation| address - allocation.address < allocation.bytes)
    }
}

impl Memory for Arc<Allocation> {
    fn address(&self) -> usize {
        self.address
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        lock(&self.context.allocations).remove(&self.address);
        self.context.retire(match self.pooled {
            true => Retired::Pooled(self.address),
            false => Retired::Slow(Box::new(Unpooled(self.context.driver, self.address))),
        });
    }
}

struct Unpooled(&'static Driver, usize);

impl Drop for Unpooled {
    fn drop(&mut self) {
        // SAFETY: the device has finished with it, and it is freed once.
        unsafe { (self.0.cuMemFree_v2)(self.1) };
    }
}
