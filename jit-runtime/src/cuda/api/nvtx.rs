//! Named ranges for Nsight.

use std::ffi::{CStr, c_char};
use std::sync::LazyLock;

use super::library::{Wanted, functions};

functions! {
    /// The library that hands ranges to a profiler.
    Nvtx {
        nvtxRangePushA(*const c_char) -> i32;
        nvtxRangePop() -> i32;
    }
}

/// A profiler makes itself known by this variable. Without one, nothing is loaded.
static NVTX: LazyLock<Option<Nvtx>> = LazyLock::new(|| {
    std::env::var_os("NVTX_INJECTION64_PATH")?;
    let bind = |stem| Nvtx::bind(&Wanted { title: "NVTX", stem, majors: &[1], remedy: "" }).ok();
    bind("nvtx3interop").or_else(|| bind("nvToolsExt"))
});

/// A range on this thread, which ends when it is dropped.
pub(in crate::cuda) struct Range(&'static Nvtx);

impl Range {
    pub fn start(name: &CStr) -> Option<Self> {
        let nvtx = NVTX.as_ref()?;
        // SAFETY: NVTX copies the string.
        unsafe { (nvtx.nvtxRangePushA)(name.as_ptr()) };
        Some(Self(nvtx))
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        // SAFETY: it takes nothing.
        unsafe { (self.0.nvtxRangePop)() };
    }
}
