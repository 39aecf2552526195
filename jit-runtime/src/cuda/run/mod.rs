//! The device's side: contexts, memory, loaded code, and the routines of libraries.

mod code;
mod context;
mod cublaslt;
mod cudnn;
mod cudnn_graph;
mod gpu;
mod guards;
mod memory;
mod release;
mod replay;
mod suspects;

pub(super) use context::Context;
pub(super) use gpu::Gpu;
pub(super) use replay::Runner;
