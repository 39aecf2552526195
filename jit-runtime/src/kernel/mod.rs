//! One fused kernel: parallel axes, reduced axes and an SSA body. Views are load indices.

mod analysis;
mod axes;
mod builder;
mod contraction;
mod ir;
mod split;

pub(crate) use analysis::*;
pub(crate) use builder::*;
pub(crate) use contraction::*;
pub(crate) use ir::*;
