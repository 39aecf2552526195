//! The graph IR: an arena of typed values over a closed set of operations.

mod ir;
mod op;
mod pointwise;

pub(crate) use ir::*;
pub(crate) use op::*;
pub(crate) use pointwise::*;
