//! Plans: choosing engines, binding tensors, and executing.

mod uid;

pub use uid::Uid;
