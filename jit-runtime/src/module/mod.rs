//! Compiled code and its manifest, in memory and on disk.

mod call;

pub(crate) use call::*;
