//! Host memory. Large blocks are pooled, because faulting in fresh pages costs more than most kernels.

use std::alloc::{Layout, alloc, dealloc};
use std::sync::{Mutex, PoisonError};

use memmap2::MmapMut;

use crate::backend::Memory;
use crate::error::{Result, err};

/// Blocks of at least this size are mapped, and pooled when freed.
const LARGE: usize = 128 << 10;
const POOL_BYTES: usize = 512 << 20;
const POOL_BLOCKS: usize = 32;

/// Freed mappings, oldest first.
static POOL: Mutex<Vec<MmapMut>> = Mutex::new(Vec::new());

pub(super) enum Block {
    Small(usize, Layout),
    /// The mapping is taken only on drop.
    Large(usize, Option<MmapMut>),
}

impl Block {
    pub fn new(bytes: usize) -> Result<Self> {
        let block = if bytes < LARGE { Self::small(bytes) } else { Self::large(bytes) };
        block.ok_or_else(|| err!(OutOfMemory, "the host is out of memory: it cannot give {bytes} bytes"))
    }

    fn small(bytes: usize) -> Option<Self> {
        let layout = Layout::from_size_align(bytes.max(1), 256).ok()?;
        // SAFETY: the size is not 0.
        let start = std::ptr::NonNull::new(unsafe { alloc(layout) })?;
        // SAFETY: the block was just allocated with room for `bytes`.
        unsafe { start.write_bytes(0, bytes) };
        Some(Self::Small(start.as_ptr() as usize, layout))
    }

    fn large(bytes: usize) -> Option<Self> {
        let mut pool = POOL.lock().unwrap_or_else(PoisonError::into_inner);
        let mut map = match pool.iter().rposition(|map| map.len() >= bytes && map.len() - bytes <= bytes / 4) {
            Some(place) => pool.remove(place),
            None => {
                let again = |_| {
                    pool.clear();
                    MmapMut::map_anon(bytes)
                };
                let map = MmapMut::map_anon(bytes).or_else(again).ok()?;
                #[cfg(target_os = "linux")]
                let _ = map.advise(memmap2::Advice::HugePage); // Only a hint.
                map
            }
        };
        Some(Self::Large(map.as_mut_ptr() as usize, Some(map)))
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Small(_, layout) => layout.size(),
            Self::Large(_, map) => map.as_ref().map_or(0, |map| map.len()),
        }
    }
}

impl Memory for Block {
    fn address(&self) -> usize {
        let (Self::Small(address, _) | Self::Large(address, _)) = self;
        *address
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        match self {
            // SAFETY: `small` allocated this address with this layout.
            Self::Small(address, layout) => unsafe { dealloc(*address as *mut u8, *layout) },
            Self::Large(_, map) => {
                let mut pool = POOL.lock().unwrap_or_else(PoisonError::into_inner);
                pool.extend(map.take().filter(|map| map.len() <= POOL_BYTES));
                while pool.len() > POOL_BLOCKS || pool.iter().map(|map| map.len()).sum::<usize>() > POOL_BYTES {
                    pool.remove(0);
                }
            }
        }
    }
}
