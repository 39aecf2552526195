//! Compiled code and its manifest, in memory and on disk.

mod build;
mod call;
mod digest;

pub(crate) use build::Build;
pub use build::{Candidate, Step};
pub(crate) use call::*;
pub(crate) use digest::*;
