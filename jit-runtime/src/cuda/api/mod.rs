//! NVIDIA's libraries, found and loaded at run time.
//!
//! cudarc gives the constants and structures. The calls go through tables of our own, because its
//! loader panics where a library or a symbol is missing, and its status types cannot hold a new code.

pub(super) mod cublaslt;
pub(super) mod cudnn;
pub(super) mod driver;
mod library;
pub(super) mod nvrtc;
pub(super) mod nvtx;
